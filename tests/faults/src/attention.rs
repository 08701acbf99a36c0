//! The attention kernels, as subjects.

use tlx_kernels::{Attention, Gradients, KERNELS, Scheduler};
use tlx_reference::{Attention as Problem, Precision, Sizes};
use tlx_runtime::{Arch, Buffer, Bundle, Device, Kernel, Result, bf16};

/// The head dim of all subjects, which work in bf16.
pub const HEAD_DIM: usize = 128;

/// The shipped kernel whose name starts with `kind`, such as `attention_forward`.
pub fn shipped(kind: &str, arch: Arch) -> Bundle {
    let dims = if kind.starts_with("latent") { "64_v512".into() } else { HEAD_DIM.to_string() };
    named(&format!("{kind}_bf16_d{dims}"), arch)
}

/// The shipped kernel of this name.
pub fn named(wanted: &str, arch: Arch) -> Bundle {
    let (_, kernel) = KERNELS.iter().find(|(name, _)| *name == wanted).expect("it is shipped");
    kernel.bundle(arch).unwrap().clone()
}

/// A problem in device types, and the way to launch it.
pub struct Case {
    /// Without its tensors.
    problem: Problem,
    /// `q`, `k`, `v` and `dout`.
    tensors: [Vec<bf16>; 4],
    /// How tiles reach CTAs, or `None` for the default.
    pub scheduler: Option<Scheduler>,
    /// Whether the backward pass takes turns.
    pub deterministic: bool,
    /// The CTAs that share each tile of the backward pass.
    pub backward_splits: u32,
}

/// The output and the LSE.
pub type Outputs = (Vec<bf16>, Vec<f32>);

impl Case {
    /// `problem`, launched in the default way.
    pub fn new(mut problem: Problem) -> Self {
        let [q, k, v] = [&mut problem.q, &mut problem.k, &mut problem.v].map(std::mem::take);
        let tensors = [q, k, v, problem.dout.take().unwrap_or_default()];
        let tensors = tensors.map(|tensor| tensor.into_iter().map(bf16::from_f64).collect());
        Self { problem, tensors, scheduler: None, deterministic: false, backward_splits: 1 }
    }

    /// One unmasked sequence of random numbers.
    pub fn dense(heads: usize, tokens: usize) -> Self {
        let (kv_heads, q_len, k_len) = (heads, tokens, tokens);
        let sizes = Sizes { batch: 1, heads, kv_heads, q_len, k_len, head_dim: HEAD_DIM };
        Self::new(Problem::random(sizes, Precision::Bf16))
    }

    /// Runs `kernel` as the forward pass, on the simulator.
    pub fn forward(&self, device: &Device, kernel: &Kernel) -> Result<Outputs> {
        let (out_shape, lse_shape) = (self.problem.out_shape(), self.problem.lse_shape());
        let out = Buffer::from_slice(device, &vec![bf16::NAN; out_shape.iter().product()])?;
        let lse = Buffer::from_slice(device, &vec![f32::NAN; lse_shape.iter().product()])?;
        self.with_attention(device, |attention| {
            // SAFETY: the simulator checks every access.
            let attention = unsafe { attention.with_forward_kernel(kernel) };
            attention.forward(device, out.view(&out_shape)?, lse.view(&lse_shape)?)
        })?;
        Ok((out.to_vec()?, lse.to_vec()?))
    }

    /// Runs `kernel` as the backward pass, on the simulator. Gives `dq`, `dk` and `dv`.
    pub fn backward(
        &self,
        device: &Device,
        kernel: &Kernel,
        (out, lse): &Outputs,
    ) -> Result<[Vec<bf16>; 3]> {
        let (problem, [q, k, v, dout]) = (&self.problem, &self.tensors);
        let (queries, keys, outputs) = (problem.q_shape(), problem.k_shape(), problem.out_shape());
        let (out, dout) = (Buffer::from_slice(device, out)?, Buffer::from_slice(device, dout)?);
        let lse = Buffer::from_slice(device, lse)?;
        let poisoned = |like: &[bf16]| Buffer::from_slice(device, &vec![bf16::NAN; like.len()]);
        let (dq, dk, dv) = (poisoned(q)?, poisoned(k)?, poisoned(v)?);
        let (dout, out, values) = (dout.view(&outputs)?, out.view(&outputs)?, problem.v_shape());
        let gradients =
            Gradients::new(dout, dq.view(&queries)?, dk.view(&keys)?, dv.view(&values)?);
        self.with_attention(device, |attention| {
            // SAFETY: the simulator checks every access.
            let attention = unsafe { attention.with_backward_kernel(kernel) };
            let attention = attention.splits(self.backward_splits);
            attention.backward(device, out, lse.view(&problem.lse_shape())?, gradients)
        })?;
        Ok([dq.to_vec()?, dk.to_vec()?, dv.to_vec()?])
    }

    fn with_attention(
        &self,
        device: &Device,
        pass: impl FnOnce(Attention) -> Result<()>,
    ) -> Result<()> {
        assert!(device.is_simulator());
        let Problem { ref layout, scale, causal, window: (left, right), .. } = self.problem;
        let upload = |index: usize| Buffer::from_slice(device, &self.tensors[index]);
        let (q, k, v) = (upload(0)?, upload(1)?, upload(2)?);
        let (keys, values) = (self.problem.k_shape(), self.problem.v_shape());
        let offsets = |at: &Option<Vec<i32>>| at.as_ref().map(|at| Buffer::from_slice(device, at));
        let (q_offsets, k_offsets) =
            (offsets(&layout.q_offsets).transpose()?, offsets(&layout.k_offsets).transpose()?);
        let mut attention =
            Attention::new(q.view(&self.problem.q_shape())?, k.view(&keys)?, v.view(&values)?)
                .scale(scale as f32)
                .causal(causal)
                .window(left, right)
                .deterministic(self.deterministic);
        attention = q_offsets.iter().fold(attention, |it, at| it.q_offsets(at.flat()));
        attention = k_offsets.iter().fold(attention, |it, at| it.k_offsets(at.flat()));
        pass(self.scheduler.into_iter().fold(attention, Attention::scheduler))
    }
}
