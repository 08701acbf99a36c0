//! One call of attention, and its node in candle's graph.

use std::sync::{Mutex, PoisonError};

use candle_core::{
    CpuStorage, CudaStorage, CustomOp3, DType, Error, Layout, Result, Shape, Storage, Tensor, bail,
};
use tlx_kernels::{Attention, Cache, Gradients, runtime};

use crate::memory::{Input, Output, card, readable};

/// The bounds to the left and to the right of the key that a query stands at.
pub type Window = (Option<usize>, Option<usize>);

/// All that a call takes besides `q`, `k` and `v`.
#[derive(Default)]
pub struct Call {
    scale: f32,
    window: Window,
    soft_cap: f32,
    slopes: Option<Tensor>,
    q_offsets: Option<Tensor>,
    k_offsets: Option<Tensor>,
    longest_keys: usize,
    /// A cache's table of pages, and how many keys each sequence has.
    table: Option<Tensor>,
    k_used: Option<Tensor>,
}

impl Call {
    pub fn new(scale: f32, window: Window) -> Self {
        Self { scale, window, ..Self::default() }
    }

    /// A cap of 0 is none.
    pub fn scores(self, slopes: Option<&Tensor>, soft_cap: f32) -> Result<Self> {
        if slopes.is_some_and(Tensor::track_op) {
            bail!("`alibi_slopes` get no gradient; detach them");
        }
        Ok(Self { slopes: slopes.map(Tensor::contiguous).transpose()?, soft_cap, ..self })
    }

    pub fn jagged(self, [of_q, of_k]: [&Tensor; 2], longest_keys: usize) -> Result<Self> {
        let (q_offsets, k_offsets) = (Some(of_q.contiguous()?), Some(of_k.contiguous()?));
        Ok(Self { q_offsets, k_offsets, longest_keys, ..self })
    }

    /// The keys' offsets only tell their lengths.
    pub fn paged(self, [of_q, of_k]: [&Tensor; 2], table: &Tensor) -> Result<Self> {
        // candle can neither subtract nor convert `I32` on a GPU.
        if of_k.dtype() != DType::U32 {
            bail!("with a `block_table`, `seqlens_k` must be U32, not {:?}", of_k.dtype());
        }
        let batch = of_k.dims1()?.saturating_sub(1);
        let k_used = Some((of_k.narrow(0, 1, batch)? - of_k.narrow(0, 0, batch)?)?);
        let (q_offsets, table) = (Some(of_q.contiguous()?), Some(table.contiguous()?));
        Ok(Self { q_offsets, table, k_used, ..self })
    }

    pub fn attend(self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let (q, k, v) = (&readable(q)?, &readable(k)?, &readable(v)?);
        let ([batch @ .., rows, heads, _], Some(value_dim)) = (q.dims(), v.dims().last()) else {
            bail!("expected [..., heads, head_dim] for `q` and `v`, found {q:?} and {v:?}");
        };
        let mut out =
            Output::new(q.device(), q.dtype(), [batch, &[*rows, *heads, *value_dim]].concat())?;
        let mut lse = Output::new(q.device(), DType::F32, [batch, &[*heads, *rows]].concat())?;
        let (out_view, lse_view) = (out.view()?, lse.view()?);
        self.run([q, k, v], |card, attention| attention.forward(card, out_view, lse_view))?;
        let out = Mutex::new(Some(out.into_parts()));
        q.apply_op3(k, v, Node { call: self, out, lse: lse.into_tensor() })
    }

    /// Gives `pass` the attention that this describes.
    fn run(
        &self,
        [q, k, v]: [&Tensor; 3],
        pass: impl FnOnce(&runtime::Device, Attention) -> runtime::Result<()>,
    ) -> Result<()> {
        let device = q.device();
        let input = |name, tensor| Input::new(name, tensor, device);
        let optional = |name, tensor: Option<_>| tensor.map(|it| input(name, it)).transpose();
        let (q, k, v) = (input("q", q)?, input("k", k)?, input("v", v)?);
        let slopes = optional("alibi_slopes", self.slopes.as_ref())?;
        let q_offsets = optional("seqlens_q", self.q_offsets.as_ref())?;
        let k_offsets = optional("seqlens_k", self.k_offsets.as_ref())?;
        let k_used = optional("seqlens_k", self.k_used.as_ref())?;
        let table = optional("block_table", self.table.as_ref())?;
        let cache = table.as_ref().map(|table| Cache::paged(table.view));

        let bound = |side: Option<usize>| side.and_then(|keys| keys.try_into().ok());
        let mut attention = Attention::new(q.view, k.view, v.view)
            .scale(self.scale)
            .window(bound(self.window.0), bound(self.window.1));
        if self.soft_cap != 0.0 {
            attention = attention.soft_cap(self.soft_cap);
        }
        if let Some(slopes) = &slopes {
            attention = attention.alibi(slopes.view);
        }
        if let Some(offsets) = &q_offsets {
            attention = attention.q_offsets(offsets.view);
        }
        if let Some(offsets) = &k_offsets {
            attention = attention.k_offsets(offsets.view).longest_keys(self.longest_keys);
        }
        if let (Some(cache), Some(lengths)) = (&cache, &k_used) {
            attention = attention.cache(cache).k_used(lengths.view);
        }
        pass(&card(device)?, attention).map_err(Error::wrap)
    }
}

/// Gives gradients to an output that is already enqueued. An operation of candle's has just one
/// result, and sees the storage of just three tensors.
struct Node {
    call: Call,
    /// The forward function hands it over.
    out: Mutex<Option<(Storage, Shape)>>,
    lse: Tensor,
}

impl Node {
    fn take_output(&self) -> Option<(Storage, Shape)> {
        self.out.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl CustomOp3 for Node {
    fn name(&self) -> &'static str {
        "tlx-attention"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        match self.take_output() {
            Some((Storage::Cpu(storage), shape)) => Ok((storage, shape)),
            _ => unreachable!("a node is applied once, on the device of its output"),
        }
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        match self.take_output() {
            Some((Storage::Cuda(storage), shape)) => Ok((storage, shape)),
            _ => unreachable!("a node is applied once, on the device of its output"),
        }
    }

    fn bwd(
        &self,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        out: &Tensor,
        dout: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let (device, dout) = (q.device(), readable(dout)?);
        let input = |name, tensor| Input::new(name, tensor, device);
        let (out, lse, dout) =
            (input("out", out)?, input("lse", &self.lse)?, input("dout", &dout)?);
        let like = |tensor: &Tensor| Output::new(device, tensor.dtype(), tensor.shape());
        let (mut dq, mut dk, mut dv) = (like(q)?, like(k)?, like(v)?);
        let gradients = Gradients::new(dout.view, dq.view()?, dk.view()?, dv.view()?);
        self.call.run([q, k, v], |card, it| it.backward(card, out.view, lse.view, gradients))?;
        Ok([dq, dk, dv].map(|it| Some(it.into_tensor())).into())
    }
}
