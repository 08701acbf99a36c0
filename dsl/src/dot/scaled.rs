//! Block-scaled products, and copies into tensor memory (sm_100a).

use tlx_ir::{self as ir, Op, Placement, Space};

use crate::trace::{record, with};
use crate::{Buffers, Element, Factor, LeftOperand, Narrow, Smem, Tmem, UseAcc};

/// Starts a copy from shared to tensor memory. It takes effect before the task's later dots, and
/// [`tcgen05_commit`](crate::tcgen05_commit) covers it.
///
/// `from` is a tile of the shape of `to`, with 128 rows. If `to` holds the scales of an
/// [`async_dot_scaled`], `from` holds them packed, as described there.
///
/// TLX: `tmem_copy`. PTX: `tcgen05.cp`.
///
/// ```
/// use tlx::*;
///
/// #[tlx::kernel]
/// fn through_tensor_memory(from: Desc<f32>, to: Desc<f32>) {
///     let (staged, copy) = (local_alloc::<f32>([128, 32], 1), tmem_alloc::<f32>([128, 32], 1)[0]);
///     let (staged, copied) = (Ring::new(staged, 1), alloc_barriers(1, 1)[0]);
///     staged.producer().claim().load(from, (0, 0));
///     tmem_copy(*staged.consumer().wait(), copy);
///     tcgen05_commit(copied);
///     barrier_wait(copied, 0);
///     to.store((0, 0), local_load(copy));
/// }
/// # through_tensor_memory().unwrap();
/// ```
#[track_caller]
pub fn tmem_copy<T: Element>(from: Smem<T>, to: Tmem<T>) {
    record(Op::TensorCopy { from: from.get(), to: to.get() });
}

/// Starts `acc += a * b`, where each block of values along `k` is first multiplied by its scale.
///
/// | Format | Operands | Scales | Values in a block |
/// |---|---|---|---|
/// | MXFP8 | `e4m3` or `e5m2` | `e8m0` | 32 |
/// | MXFP4 | `e2m1x2` | `e8m0` | 32 |
/// | NVFP4 | `e2m1x2` | `e4m3` | 16 |
///
/// `a` has 128 rows. The scales are `[128, blocks]` for `a` and `[n, blocks]` for `b`, with `n`
/// rounded up to 128 or 256 and `blocks` a multiple of 4. In shared and global memory they are
/// packed into the shape `[rows / 128, blocks / 4, 2, 256]`: each 128 rows of 4 scales make 512
/// bytes, with row `r`, scale `s` at byte `(r % 32) * 16 + r / 32 * 4 + s`.
///
/// Scales in shared memory are copied to a hidden buffer in tensor memory, one for each call. To
/// place that buffer yourself, fill it with [`tmem_copy`] and pass it instead.
///
/// TLX: `async_dot_scaled`. PTX: `tcgen05.mma.kind::mxf8f6f4`, `mxf4` or `mxf4nvf4`.
///
/// ```
/// use tlx::*;
///
/// /// A 128 x 128 x 128 product in MXFP8.
/// #[tlx::kernel]
/// fn product(a: Desc<e4m3>, b: Desc<e4m3>, of_a: Desc<e8m0>, of_b: Desc<e8m0>, c: Desc<f32>) {
///     let (tiles, scales) = (|| local_alloc([128, 128], 1), || local_alloc([1, 1, 2, 256], 1));
///     let inputs = Ring::new((tiles(), tiles(), scales(), scales()), 1);
///     let (sum, done) = (tmem_alloc::<f32>([128, 128], 1)[0], alloc_barriers(1, 1)[0]);
///     inputs.producer().claim().load((a, b, of_a, of_b), ((0, 0), (0, 0), (0, 0, 0, 0), (0, 0, 0, 0)));
///     let (a, b, of_a, of_b) = *inputs.consumer().wait();
///     async_dot_scaled(a, of_a, local_trans(b), of_b, sum.use_acc(false));
///     tcgen05_commit(done);
///     barrier_wait(done, 0);
///     c.store((0, 0), local_load(sum));
/// }
/// # product().unwrap();
/// ```
#[track_caller]
pub fn async_dot_scaled<T: Factor, S: Narrow>(
    a: impl LeftOperand<T, ()>,
    a_scales: impl Scales<S>,
    b: Smem<T>,
    b_scales: impl Scales<S>,
    acc: impl Into<UseAcc<Tmem<f32>>>,
) {
    let ir::DotOperand::Shared(a) = a.operand() else {
        unreachable!("`LeftOperand<_, ()>` is a view")
    };
    let scales = Some([a_scales.in_tensor_memory().get(), b_scales.in_tensor_memory().get()]);
    let (acc, use_acc) = acc.into().parts();
    record(Op::TensorDot { a, b: b.get(), acc: acc.get(), scales, use_acc });
}

/// The scales of an [`async_dot_scaled`]: a [`Tmem`], or an [`Smem`] that holds them packed.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a view of scales of the type `{S}`")]
pub trait Scales<S> {
    #[doc(hidden)]
    #[track_caller]
    fn in_tensor_memory(self) -> Tmem<S>;
}

impl<S: Narrow> Scales<S> for Tmem<S> {
    fn in_tensor_memory(self) -> Self {
        self
    }
}

impl<S: Narrow> Scales<S> for Smem<S> {
    fn in_tensor_memory(self) -> Tmem<S> {
        let [rows, blocks, 2, 256] = *self.shape() else {
            let error = ir::Error::new(format!("scales of shape {} are not packed", self.shape()));
            crate::trace::refuse(
                error.help("in shared memory they are [rows / 128, blocks / 4, 2, 256]"),
            );
        };
        let (name, shape) = (with(|trace| trace.names.unique("scales")), [rows * 128, blocks * 4]);
        let copy = Buffers::declare(name, Space::Tensor, shape.into(), 1, Placement::Own)[0];
        tmem_copy(self, copy);
        copy
    }
}
