//! Calls that are checked and planned once.

use std::fmt;

use tlx_runtime::{Device, Error, Operand, Recording, Result, Tensor};

use crate::checks::may_meet;

/// No check of this crate depends on more of an address than its remainder by this.
const ALIGNMENT: u64 = 16;

/// Calls of this crate that have been checked and planned. Each run costs the host only the
/// launches, with new addresses in their arguments.
///
/// It runs on any stream of the GPU that it was prepared on, from any thread, and within the capture
/// of a CUDA graph.
///
/// ```no_run
/// use tlx_kernels::runtime::{Buffer, Device, bf16};
/// use tlx_kernels::{Attention, Prepared};
///
/// let device = Device::cuda(0)?;
/// let shape @ [batch, length, heads, _] = [2, 1000, 8, 128];
/// let zeros = || Buffer::<bf16>::zeros(&device, shape.iter().product());
/// let (x, y, lse) = (zeros()?, zeros()?, Buffer::<f32>::zeros(&device, batch * heads * length)?);
/// let (x, y) = (x.view(&shape)?.untyped(), y.view(&shape)?.untyped());
/// let lse = lse.view(&[batch, heads, length])?.untyped();
///
/// let prepared = Prepared::new(&device, [x, x, x, y, lse], |[q, k, v, out, lse]| {
///     Attention::new(q, k, v).causal(true).forward(&device, out, lse)
/// })?;
/// prepared.run(&device, &[x, x, x, y, lse])?;
/// prepared.run(&device, &[y, y, y, x, lse])?;
/// # Ok::<(), tlx_kernels::runtime::Error>(())
/// ```
pub struct Prepared(Recording);

impl Prepared {
    /// Checks and plans what `call` does with `tensors`, an array or a vector. It enqueues nothing.
    ///
    /// `call` may make several calls on `device`, with any views of the tensors that it is handed, and
    /// with buffers that it allocates. It may use no other tensor, no [`Plan`](crate::Plan) and no
    /// [`check_offsets`](crate::Attention::check_offsets).
    pub fn new<'a, Tensors: AsMut<[Tensor<'a>]>>(
        device: &Device,
        mut tensors: Tensors,
        call: impl FnOnce(Tensors) -> Result<()>,
    ) -> Result<Self> {
        let recording = Recording::of(device, || {
            tensors.as_mut().iter_mut().for_each(|it| *it = Recording::operand(*it));
            call(tensors)
        })?;
        match recording.obstacle() {
            Some(reason) => Err(Error::argument("Prepared", "call", reason)),
            None => Ok(Self(recording)),
        }
    }

    /// Enqueues the calls on `device`, with `tensors` in the places of those that were prepared.
    ///
    /// Each has the type, shape and strides of its forerunner, and the same address modulo 16. One that
    /// is written overlaps no other, unless they lie towards each other as they did then.
    pub fn run(&self, device: &Device, tensors: &[Tensor]) -> Result<()> {
        let operands = self.0.operands();
        if tensors.len() != operands.len() {
            return Err(refuse(format!("expected {}, found {}", operands.len(), tensors.len())));
        }
        for (index, (tensor, operand)) in tensors.iter().zip(operands).enumerate() {
            if let Some(reason) = misfit(device, tensor, &operand.tensor) {
                return Err(refuse(format!("number {index} {reason}")));
            }
            let mut earlier = tensors.iter().zip(operands).take(index);
            if let Some(other) = earlier.position(|other| clash((tensor, operand), other)) {
                return Err(refuse(format!(
                    "numbers {other} and {index} overlap, and one is written"
                )));
            }
        }
        // SAFETY: the loop has checked the tensors, and `new` that there is no obstacle.
        unsafe { self.0.replay(device, tensors, None) }
    }
}

impl fmt::Debug for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Prepared")?;
        f.debug_list().entries(self.0.operands().iter().map(|operand| operand.tensor)).finish()
    }
}

/// Why `tensor` cannot take the place of the `prepared` one.
fn misfit(device: &Device, tensor: &Tensor, prepared: &Tensor) -> Option<String> {
    let [found, expected] = [tensor, prepared].map(|it| (it.dtype(), it.shape(), it.strides()));
    let [rest, expected_rest] = [tensor, prepared].map(|it| it.address() % ALIGNMENT);
    if !tensor.is_on(device) {
        Some(format!("is not on {device}"))
    } else if found != expected {
        Some(format!("is {tensor:?}, and not {prepared:?}"))
    } else if rest != expected_rest {
        Some(format!("has an address of {rest} modulo {ALIGNMENT}, and not of {expected_rest}"))
    } else {
        None
    }
}

/// Whether two tensors meet in a way that the call's own checks have not seen.
fn clash((a, was_a): (&Tensor, &Operand), (b, was_b): (&Tensor, &Operand)) -> bool {
    let distance = |a: &Tensor, b: &Tensor| a.address().wrapping_sub(b.address());
    (was_a.is_written || was_b.is_written)
        && distance(a, b) != distance(&was_a.tensor, &was_b.tensor)
        && !a.is_empty()
        && may_meet(a, b)
}

fn refuse(reason: String) -> Error {
    Error::argument("Prepared", "tensors", reason)
}
