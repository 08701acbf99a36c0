//! What attention does about its inputs' notes: it refuses those that do not fit each other, and puts
//! the centres back into its results.

use tlx_catalogue::{Role, Scaling};
use tlx_runtime::{Arg, Complaint, Device, Dtype, Result, Tensor};

use crate::built::Build;
use crate::checks::{Named, refuse};
use crate::library::Wanted;
use crate::notes::{self, Kind, Notes};
use crate::problem::{Problem, heads_first};
use crate::{Attention, Gradients};

/// The arguments that the kernel complains about, in the order of its numbers.
const SCALES: [&str; 3] = ["q_scales", "k_scales", "v_scales"];

/// The tensors that centred keys need.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Centring<'a> {
    unrounded_q: Option<Tensor<'a>>,
    centred_lse: Option<Tensor<'a>>,
}

impl<'a> Attention<'a> {
    /// Gives `q` in `bf16` as well, which the forward pass needs if the keys are
    /// [centred](crate::Quantiser::keys). Its score with their centre is part of the LSE.
    pub fn unrounded_q<T>(mut self, q: Tensor<'a, T>) -> Self {
        self.options.centring.unrounded_q = Some(q.untyped());
        self
    }

    /// Makes the forward pass keep the LSE of the [centred](crate::Quantiser::keys) keys here, which
    /// their backward pass needs. It is laid out as the LSE is.
    pub fn centred_lse<L>(mut self, lse: Tensor<'a, L>) -> Self {
        self.options.centring.centred_lse = Some(lse.untyped());
        self
    }
}

/// Refuses notes on `q`, `k` and `v` under which their products would not be those of the tensors.
pub(crate) fn check_notes([q, k, v]: [Kind; 3], shared_q: bool) -> Result<()> {
    // The kinds are read from the scales' shapes, which a slice of the data can mislead.
    let refuse = |name, reason: &str| {
        refuse(
            name,
            format!("{reason}. If you have cut rows off quantised data, quantise it again"),
        )
    };
    let advice = "quantise `q` with `for_keys` in Rust, or pass it in bfloat16 in Python";
    if q.is_centred() {
        Err(refuse("q_scales", "`q` is centred, which only keys and FP8 values may be"))
    } else if v.is_rotated() {
        Err(refuse("v_scales", "`v` is rotated, which only queries and keys may be"))
    } else if q.is_rotated() && !k.is_rotated() {
        Err(refuse("k_scales", "`q` is rotated, and `k` is not"))
    } else if k.is_rotated() && !q.is_rotated() {
        Err(refuse("q_scales", &format!("`k` is rotated, and `q` is not; {advice}")))
    } else if k == Kind::CentredAndRotated && q != Kind::RotatedForKeys {
        Err(refuse("q_scales", &format!("centred keys have a rotation of their own; {advice}")))
    } else if k.is_centred() && shared_q {
        Err(refuse("k_scales", "a shared query has no kernel for centred keys"))
    } else {
        Ok(())
    }
}

/// Refuses centres that cannot be put back after `pass`. The keys' moves all scores of a query alike,
/// which only a softmax of those scores alone ignores. The values' needs weights that add up to 1.
pub(crate) fn check_centres(problem: &Problem, pass: &Build) -> Result<()> {
    let Some(scales) = problem.options().scales else { return Ok(()) };
    let ([_, k, v], has_sink) = (scales.notes(problem), pass.exports("has_sink"));
    let advice = "quantise it with `Quantiser::new` in Rust, or with `centre=False` in Python";
    let owner = problem.options().scores.option().unwrap_or("variant");
    if k.kind.is_centred() && (has_sink || pass.exports("changes_scores")) {
        let reason = format!("`k` is centred, but `{owner}` needs the true scores; {advice}");
        Err(refuse("k_scales", reason))
    } else if v.kind.is_centred() && has_sink {
        Err(refuse("v_scales", format!("`v` is centred, but the variant has a sink; {advice}")))
    } else {
        Ok(())
    }
}

/// The kernel that follows a pass whose inputs are centred or rotated.
pub(crate) struct Restoration<'a> {
    device: &'a Device,
    problem: &'a Problem<'a>,
    notes: [Notes<'a>; 3],
    kernel: Build<'static>,
}

impl<'a> Restoration<'a> {
    /// `None` if the forward pass needs none.
    pub fn of_outputs(
        device: &'a Device,
        problem: &'a Problem<'a>,
        outputs: [Named; 2],
    ) -> Result<Option<Self>> {
        let Centring { unrounded_q, centred_lse } = &problem.options().centring;
        let Some(notes) = problem.options().scales.map(|scales| scales.notes(problem)) else {
            return Ok(None);
        };
        if !notes.iter().any(|it| it.kind.is_centred() || it.kind.is_rotated()) {
            return Ok(None);
        }
        let q = unrounded_q.as_ref().map(|q| ("unrounded_q", q));
        match q {
            Some(q) => problem.q.expect(q, Dtype::Bf16)?,
            None if notes[1].kind.is_centred() => {
                return Err(refuse("unrounded_q", "the LSE of centred keys needs it"));
            }
            None => {}
        }
        let kept = centred_lse.as_ref().map(|lse| ("centred_lse", lse));
        kept.map_or(Ok(()), |lse| problem.out.expect_statistic(lse))?;
        problem.check_places(device, &[q], &Vec::from_iter(outputs.into_iter().chain(kept)))?;
        Self::new(device, problem, notes, (Scaling::Fp8, Role::Restore)).map(Some)
    }

    /// `None` if the backward pass needs none.
    pub fn of_gradients(device: &'a Device, problem: &'a Problem<'a>) -> Result<Option<Self>> {
        let notes = problem.options().scales.map(|scales| scales.notes(problem));
        let centred = notes.filter(|[_, k, _]| k.kind == Kind::MxCentred);
        centred
            .map(|notes| Self::new(device, problem, notes, (Scaling::Mxfp8, Role::RestoreDq)))
            .transpose()
    }

    fn new(
        device: &'a Device,
        problem: &'a Problem<'a>,
        notes: [Notes<'a>; 3],
        (scaling, role): (Scaling, Role),
    ) -> Result<Self> {
        let wanted =
            Wanted { scaling, ..Wanted::plain(device.arch(), Dtype::Bf16, problem.q.head_dim) };
        Ok(Self { device, problem, notes, kernel: wanted.shipped(role)? })
    }

    /// The LSE that the backward pipeline takes.
    pub fn centred_lse(&self) -> Result<Tensor<'a>> {
        let lack = || refuse("centred_lse", "the backward pass of centred keys needs it");
        self.problem.options().centring.centred_lse.ok_or_else(lack)
    }

    pub fn outputs(&self, out: Tensor, lse: Tensor) -> Result<()> {
        let Centring { unrounded_q, centred_lse } = self.problem.options().centring;
        // Without keys, there is no rotation for that of the queries to undo.
        let [q, k, v] = self.notes;
        let q = if k.has_vectors() { q } else { q.ignored() };
        let own = [
            ("q", heads_first(unrounded_q.unwrap_or(out))?.into()),
            ("out", heads_first(out)?.into()),
            ("centred_lse", centred_lse.into()),
            ("alarm_word", self.device.alarm("attention", &SCALES, explain)?.into()),
        ];
        let others = [q.arguments(notes::INPUTS[0])?, v.arguments(notes::INPUTS[2])?];
        self.launch(lse, &[&own[..], others.as_flattened()].concat())
    }

    pub fn dq(&self, lse: Tensor, gradients: &Gradients) -> Result<()> {
        match gradients.dlse {
            Some(dlse) if !dlse.is_empty() => self
                .launch(lse, &[("dq", heads_first(gradients.dq)?.into()), ("dlse", dlse.into())]),
            _ => Ok(()),
        }
    }

    fn launch(&self, lse: Tensor, own: &[(&str, Arg)]) -> Result<()> {
        let Problem { out, k, batch, .. } = *self.problem;
        let pass = [
            ("group", ((out.heads / k.heads) as i32).into()),
            ("head_dim", (out.head_dim as i32).into()),
            ("scale", self.problem.signed_scale().into()),
            ("lse", lse.into()),
        ];
        let blocks = out.block_arguments(batch, self.problem.options().q_offsets);
        let args = [own, &pass, &blocks, &self.notes[1].arguments(notes::INPUTS[1])?].concat();
        let ctas = out.blocks(batch).iter().product::<usize>() as u32;
        // SAFETY: the statistics have an element for each row, the notes a record for each head of
        // each sequence, and the kernel clamps the offsets to the rows.
        unsafe { self.kernel.launch(self.device, ctas, &args) }
    }
}

fn explain(Complaint { kind, .. }: Complaint) -> String {
    let fault = match kind {
        0 => "they are not what the quantiser wrote for this shape and these offsets",
        _ => "`q` is rotated with another seed than `k`",
    };
    format!("{fault}, so the rows concerned are NaN")
}
