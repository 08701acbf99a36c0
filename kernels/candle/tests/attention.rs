//! Outputs and gradients against candle's own operations in float64, on a GPU if there is one.

use candle_core::{D, DType, Device, Result, Tensor, Var};
use tlx_candle::*;

const SCALE: f32 = 0.1;

#[derive(Clone, Copy, Default)]
struct Scores<'a> {
    window: (Option<usize>, Option<usize>),
    slopes: Option<&'a Tensor>,
    cap: f32,
}

/// Of one sequence, as `[length, heads, head_dim]`.
fn plain(q: &Tensor, k: &Tensor, v: &Tensor, how: Scores) -> Result<Tensor> {
    let ((queries, heads, _), keys) = (q.dims3()?, k.dim(0)?);
    let heads_first = |x: &Tensor| {
        let x = x.transpose(0, 1)?;
        let owners = (0..heads).map(|head| x.get(head * x.dim(0)? / heads));
        Tensor::stack(&owners.collect::<Result<Vec<_>>>()?, 0)
    };
    let mut scores = (heads_first(q)?.matmul(&heads_first(k)?.t()?)? * f64::from(SCALE))?;
    if how.cap != 0.0 {
        scores = ((scores / f64::from(how.cap))?.tanh()? * f64::from(how.cap))?;
    }
    let table = |of: &dyn Fn(i64) -> f64| {
        let ahead = |at: usize| (at % keys + queries) as i64 - (at / keys + keys) as i64;
        let all = Vec::from_iter((0..queries * keys).map(|at| of(ahead(at))));
        Tensor::from_vec(all, (1, queries, keys), q.device())
    };
    if let Some(slopes) = how.slopes {
        let slopes = slopes.to_dtype(DType::F64)?.reshape((heads, 1, 1))?;
        scores = (scores - slopes.broadcast_mul(&table(&|ahead| ahead.abs() as f64)?)?)?;
    }
    let [left, right] = [how.window.0, how.window.1].map(|it| it.map_or(i64::MAX, |n| n as i64));
    let shown = table(&|ahead| (-left..=right).contains(&ahead).into())?;
    let weights = scores.exp()?.broadcast_mul(&shown)?;
    let weights = weights.broadcast_div(&weights.sum_keepdim(D::Minus1)?)?;
    weights.matmul(&heads_first(v)?)?.transpose(0, 1)
}

/// Holds `ours` on sequences at these offsets to `plain` on each.
fn check(
    [of_q, of_k]: [&[u32]; 2],
    how: Scores,
    ours: impl Fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>,
) -> Result<()> {
    let random = |offsets: &[u32], heads| {
        let shape = (offsets[offsets.len() - 1] as usize, heads, 64);
        Tensor::randn(0f32, 1.0, shape, &device())?.to_dtype(DType::BF16)?.to_dtype(DType::F64)
    };
    let leaf = |offsets, heads| Var::from_tensor(&random(offsets, heads)?);
    let ([q, k, v], dout) = (&[leaf(of_q, 4)?, leaf(of_k, 2)?, leaf(of_k, 2)?], random(of_q, 4)?);
    let rows = |x: &Var, at: &[u32]| x.narrow(0, at[0] as usize, (at[1] - at[0]) as usize);
    let each = of_q.windows(2).zip(of_k.windows(2));
    let each = each.map(|(own, keys)| plain(&rows(q, own)?, &rows(k, keys)?, &rows(v, keys)?, how));
    let exact = Tensor::cat(&each.collect::<Result<Vec<_>>>()?, 0)?;
    let narrow = |x: &Var| x.to_dtype(DType::BF16);
    let found = ours(&narrow(q)?, &narrow(k)?, &narrow(v)?)?.to_dtype(DType::F64)?;
    let results = |out: Tensor| -> Result<Vec<Tensor>> {
        let gradients = out.mul(&dout)?.sum_all()?.backward()?;
        Ok([q, k, v].iter().map(|x| gradients.get(x).unwrap().clone()).chain([out]).collect())
    };
    results(found)?.iter().zip(&results(exact)?).try_for_each(|(it, exact)| assert_close(it, exact))
}

fn assert_close(found: &Tensor, exact: &Tensor) -> Result<()> {
    let energy = |x: &Tensor| x.sqr()?.sum_all()?.to_scalar::<f64>();
    let error = (energy(&(found - exact)?)? / energy(exact)?).sqrt();
    assert!(error < 0.01, "an error of {error}");
    Ok(())
}

fn device() -> Device {
    static DEVICE: std::sync::OnceLock<Device> = std::sync::OnceLock::new();
    DEVICE.get_or_init(|| Device::cuda_if_available(0).unwrap()).clone()
}

fn slopes() -> Result<Tensor> {
    Tensor::new(&[0.3f32, 0.1, 0.05, 0.01], &device())
}

#[test]
fn dense_batches() -> Result<()> {
    type Attend<'a> = &'a dyn Fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;
    let (own, near) = (&slopes()?, (Some(9), Some(2)));
    let causal = Scores { window: (None, Some(0)), ..Scores::default() };
    let windowed = Scores { window: near, ..causal };
    let cases: [(Scores, Attend); 5] = [
        (causal, &|q, k, v| flash_attn(q, k, v, SCALE, true)),
        (windowed, &|q, k, v| flash_attn_windowed(q, k, v, SCALE, near.0, near.1)),
        (Scores { slopes: Some(own), ..Scores::default() }, &|q, k, v| {
            flash_attn_alibi(q, k, v, own, SCALE, false)
        }),
        (Scores { slopes: Some(own), ..windowed }, &|q, k, v| {
            flash_attn_alibi_windowed(q, k, v, own, SCALE, near.0, near.1)
        }),
        (Scores { cap: 1.5, ..windowed }, &|q, k, v| {
            flash_attn_alibi_windowed_softcap(q, k, v, None, SCALE, near.0, near.1, 1.5)
        }),
    ];
    let batched = |x: &Tensor| x.reshape((2, (), x.dim(1)?, 64));
    cases.into_iter().try_for_each(|(how, attend)| {
        check([&[0, 20, 40], &[0, 33, 66]], how, |q, k, v| {
            attend(&batched(q)?, &batched(k)?, &batched(v)?)?.flatten_to(1)
        })
    })
}

#[test]
fn sequences_end_to_end() -> Result<()> {
    let (offsets, own) = ([&[0, 7, 30][..], &[0, 40, 65]], &slopes()?);
    let [of_q, of_k] = &offsets.map(|it| Tensor::new(it, &device()).unwrap());
    let causal = Scores { window: (None, Some(0)), ..Scores::default() };
    check(offsets, causal, |q, k, v| flash_attn_varlen(q, k, v, of_q, of_k, 23, 40, SCALE, true))?;
    let (left, right) = (Some(9), None);
    check(offsets, Scores { window: (left, right), slopes: Some(own), cap: 2.0 }, |q, k, v| {
        let all = flash_attn_varlen_alibi_windowed_softcap;
        all(q, k, v, Some(own), of_q, of_k, 0, 0, SCALE, left, right, 2.0)
    })
}

#[test]
fn a_paged_cache() -> Result<()> {
    let random =
        |shape: &[usize]| Tensor::randn(0f32, 1.0, shape, &device())?.to_dtype(DType::BF16);
    let (q, k, v) = (&random(&[3, 4, 64])?, &random(&[4, 8, 2, 64])?, &random(&[4, 8, 2, 64])?);
    let [of_q, of_k] = &[[0u32, 1, 3], [0, 5, 18]].map(|it| Tensor::new(&it, &device()).unwrap());
    let (table, paged) =
        (&Tensor::new(&[[1u32, 0], [2, 3]], &device())?, flash_attn_varlen_paged_windowed);
    let found = paged(q, k, v, of_q, of_k, table, None, 2, 13, SCALE, None, Some(0), 8, None)?;
    let signed = &Tensor::new(&[0i32, 5, 18], &device())?;
    let refused = paged(q, k, v, of_q, signed, table, None, 2, 13, SCALE, None, Some(0), 8, None);
    assert!(refused.unwrap_err().to_string().contains("`seqlens_k` must be U32"));
    let rows = |x: &Tensor, first, count| {
        x.flatten_to(x.rank() - 3)?.narrow(0, first, count)?.to_dtype(DType::F64)
    };
    let causal = Scores { window: (None, Some(0)), ..Scores::default() };
    for (first, queries, cell, keys) in [(0, 1, 8, 5), (1, 2, 16, 13)] {
        let exact =
            plain(&rows(q, first, queries)?, &rows(k, cell, keys)?, &rows(v, cell, keys)?, causal)?;
        assert_close(&rows(&found, first, queries)?, &exact)?;
    }
    Ok(())
}

#[test]
fn any_layout() -> Result<()> {
    check([&[0, 20], &[0, 20]], Scores::default(), |q, k, v| {
        let strided = q.t()?.contiguous()?.t()?;
        let shifted = k.pad_with_zeros(2, 3, 5)?.narrow(2, 3, 64)?;
        let heads_first = v.transpose(0, 1)?.contiguous()?.transpose(0, 1)?;
        let [q, k, v] = &[strided, shifted, heads_first].map(|x| x.unsqueeze(0).unwrap());
        flash_attn(q, k, v, SCALE, false)?.squeeze(0)
    })
}

#[test]
fn refusals_name_the_argument() -> Result<()> {
    let x = &Tensor::zeros((1, 5, 4, 64), DType::BF16, &device())?;
    let (wide, learned) = (&x.to_dtype(DType::F32)?, Var::from_tensor(&slopes()?)?);
    for (outcome, words) in [
        (flash_attn(wide, wide, wide, SCALE, false), "`q`"),
        (flash_attn(x, &x.to_dtype(DType::F64)?, x, SCALE, false), "`k`"),
        (flash_attn(x, x, &x.narrow(1, 0, 4)?, SCALE, false), "`v`"),
        (flash_attn(&x.flatten_all()?, x, x, SCALE, false), "`q`"),
        (flash_attn_alibi(x, x, x, &learned, SCALE, false), "`alibi_slopes`"),
    ] {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
    Ok(())
}
