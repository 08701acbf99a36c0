//! The timing model's constants, each with its source, and what each instruction costs.
//!
//! - *Luo*: Luo et al., "Dissecting the NVIDIA Hopper Architecture through Microbenchmarking and
//!   Multiple Level Analysis" (arXiv 2501.12084), measured on an H800.
//! - *FA4*: Zadouri et al., "FlashAttention-4" (2026), on the B200's units.
//! - *Assumed*: we have no source, and no card has checked it.
//!
//! We took both papers' figures from public summaries of them. Only one constant is fitted.
//! Latencies are Hopper's on both targets.

use crate::program::{Instruction, Mbarrier, Op, Space, Tcgen05, ThreadCopy, Transfer};

/// Warp schedulers, each of which issues one instruction in a cycle. Assumed, as is that warp `i`
/// belongs to scheduler `i % 4`.
pub const QUARTERS: usize = 4;

/// 16-bit products and sums in a cycle. Luo: an `m64n256k16` takes 128 cycles, as does its 8-bit twin.
pub const HOPPER_FLOPS: u64 = 4096;
/// FA4.
pub const BLACKWELL_FLOPS: u64 = 8192;
/// From one `wgmma` to the next. Fitted to our GEMM, whose 8 in a step take 1,125 cycles on an H200.
pub const WGMMA_GAP: u64 = 13;
/// From the end of a product's work until a wait sees it. Assumed.
pub const PRODUCT_LATENCY: u64 = 32;

/// FA4; Luo measures 124 through the L1 cache.
pub const SHARED_BYTES_PER_CYCLE: u64 = 128;
/// Luo. Assumed for shuffles, barriers, fences and tensor memory too.
pub const SHARED_LATENCY: u64 = 29;
/// Luo. Global memory is taken always to hit in L2.
pub const L2_LATENCY: u64 = 263;
/// Luo: TMA takes about 170 cycles more than a load.
pub const TMA_LATENCY: u64 = L2_LATENCY + 170;
/// Assumed. Our GEMM sustains over 40 on an H200, which is a lower bound.
pub const TMA_BYTES_PER_CYCLE: u64 = 64;

/// The cycles for which a warp's instruction holds its pipe.
/// 128 `f32` lanes in a multiprocessor (Luo), so 32 in a quarter.
const FLOAT_CYCLES: u64 = 1;
/// Integers, comparisons, minima and conversions at half that rate. Assumed.
const INTEGER_CYCLES: u64 = 2;
/// FA4: 16 exponentials in a cycle, on both targets.
const SPECIAL_CYCLES: u64 = 8;
/// For each register that goes to or from tensor memory. Assumed.
const TENSOR_MEMORY_CYCLES: u64 = 2;

/// For an `mma.sync`, at two thirds of the rate of `wgmma`, and until its result can be used. Assumed.
const MMA_CYCLES: u64 = 6;
const MMA_LATENCY: u64 = 25;

/// Until the result of plain arithmetic, or of a special function, can be used. Assumed.
const ARITHMETIC_LATENCY: u64 = 4;
const SPECIAL_LATENCY: u64 = 16;

/// Each quarter has its own of these, but for the last.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pipe {
    Float,
    Integer,
    Special,
    TensorMemory,
    Mma,
    Shared,
}

#[derive(Clone, Copy)]
pub enum Cost {
    /// ptxas folds it into its users.
    Free,
    /// It issues once its operands and its pipe are free, wherever it stands between two
    /// [`Cost::InOrder`] instructions. That stands in for ptxas's scheduling.
    Piped { pipe: Pipe, cycles: u64, latency: u64 },
    /// It issues after all that is before it, and `stall` cycles before all that follows.
    InOrder { stall: u64, awaits: Option<&'static str> },
}

impl Cost {
    pub fn of(Instruction { op, mnemonic, .. }: &Instruction) -> Self {
        let piped = |pipe, cycles, latency| Self::Piped { pipe, cycles, latency };
        let words = |count: usize| piped(Pipe::Shared, count as u64, SHARED_LATENCY);
        let wait = |stall, what| Self::InOrder { stall, awaits: Some(what) };
        match op {
            Op::Compute(compute) if compute.is_move => Self::Free,
            Op::Compute(_) | Op::ComputeEach(_) => arithmetic(mnemonic),
            Op::Load(transfer) | Op::Store(transfer) => access(transfer),
            Op::Atomic(_) => piped(Pipe::Shared, 1, L2_LATENCY),
            Op::LoadMatrix(it) | Op::StoreMatrix(it) => words(it.registers.len()),
            Op::Mma(_) => piped(Pipe::Mma, MMA_CYCLES, MMA_LATENCY),
            Op::Collective(_) if mnemonic.starts_with("shfl") => words(1),
            Op::Collective(_) => arithmetic(mnemonic),
            Op::Tcgen05(operation) => match &**operation {
                Tcgen05::Load(it) | Tcgen05::Store(it) => {
                    let cycles = it.registers.len() as u64 * TENSOR_MEMORY_CYCLES;
                    piped(Pipe::TensorMemory, cycles, SHARED_LATENCY)
                }
                _ => Self::InOrder { stall: 1, awaits: None },
            },
            Op::Mbarrier(_, Mbarrier::Wait { .. }) => wait(SHARED_LATENCY, "an mbarrier"),
            Op::NamedBarrier(barrier) if barrier.waits => wait(SHARED_LATENCY, "a task barrier"),
            Op::ClusterWait => wait(SHARED_LATENCY, "the cluster"),
            Op::WgmmaWait { .. } => wait(1, "dots"),
            Op::TensorWait { .. } => wait(1, "tensor memory"),
            Op::BulkWait { .. } => wait(1, "stores"),
            Op::ThreadCopy(copy)
                if matches!(**copy, ThreadCopy::Groups { pending: Some(_), .. }) =>
            {
                wait(1, "loads")
            }
            Op::Fence(_) | Op::AcquireTensorMap(_)
                if mnemonic.starts_with("fence") || mnemonic.starts_with("membar") =>
            {
                Self::InOrder { stall: SHARED_LATENCY, awaits: None }
            }
            _ => Self::InOrder { stall: 1, awaits: None },
        }
    }
}

fn arithmetic(mnemonic: &str) -> Cost {
    let opcode = mnemonic.split('.').next().unwrap_or_default();
    let is_float = mnemonic.contains(".f") || mnemonic.contains(".bf");
    let (pipe, cycles) = match opcode {
        "cvta" => return Cost::Free,
        "neg" | "abs" if is_float => return Cost::Free,
        _ if ["not.pred", "cvt.u64.u32", "cvt.u32.u64"].contains(&mnemonic) => return Cost::Free,
        "ex2" | "lg2" | "rcp" | "sqrt" | "rsqrt" | "tanh" | "sin" | "cos" | "div" | "rem" => {
            (Pipe::Special, SPECIAL_CYCLES)
        }
        "add" | "sub" | "mul" | "mad" | "fma" if is_float => {
            (Pipe::Float, FLOAT_CYCLES << u8::from(mnemonic.contains(".f32x2")))
        }
        _ => (Pipe::Integer, INTEGER_CYCLES),
    };
    let latency = if pipe == Pipe::Special { SPECIAL_LATENCY } else { ARITHMETIC_LATENCY };
    Cost::Piped { pipe, cycles, latency }
}

/// Without bank conflicts, and as if every lane took part.
fn access(Transfer { address, element, registers }: &Transfer) -> Cost {
    let latency = match address.space {
        Space::Param => return Cost::Free,
        Space::Shared | Space::Local => SHARED_LATENCY,
        Space::Global | Space::Generic => L2_LATENCY,
    };
    let bytes = (32 * element.bytes() * registers.len()) as u64;
    Cost::Piped { pipe: Pipe::Shared, cycles: bytes.div_ceil(SHARED_BYTES_PER_CYCLE), latency }
}
