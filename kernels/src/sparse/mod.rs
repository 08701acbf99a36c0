//! Block-sparse attention. A pass lists the blocks of each of its tiles, and then runs as a variant.

mod blocks;
mod selection;

use std::sync::LazyLock;

pub use blocks::Blocks;
pub use selection::Selection;
use tlx_runtime::{Arg, Device, Kernel, Result, Tensor};

use crate::checks::refuse;
use crate::problem::{MAX_COUNT, Problem, Side};
use crate::scratch::Parts;
use crate::selection::{Build, Role, Wanted, small_kernel};
use crate::shipped::KERNELS;
use crate::{Attention, Scheduler, Variant, own};

/// The rows of the smallest block.
const BLOCK: usize = 128;
/// An entry of a list has 8 bits for its query head.
const MAX_GROUP: usize = 256;

// The parts of the scratch. The mask starts as zeros.
const MASK: usize = 0;
const LISTS: usize = 1;
const PIPELINE: usize = 2;

// SAFETY: it reads only its mask, and the lists that `Sparse::run` sizes for it.
static LISTED: LazyLock<Option<Variant>> =
    LazyLock::new(|| unsafe { Variant::new("sparse", KERNELS) }.ok());

/// One pass of a problem that has [`Blocks`].
pub(crate) struct Sparse<'a> {
    device: &'a Device,
    problem: &'a Problem<'a>,
    blocks: Blocks<'a>,
    variant: &'static Variant,
    kernel: Build<'static>,
    is_backward: bool,
}

impl<'a> Sparse<'a> {
    /// `None` without blocks, or if a side is empty, where the plain pass gives the same.
    pub fn of(device: &'a Device, problem: &'a Problem<'a>, role: Role) -> Result<Option<Self>> {
        let options = problem.options();
        let Some(blocks) = options.blocks else { return Ok(None) };
        let rivals = [
            options.scores.option(),
            options.scores.variant.map(|_| "variant"),
            options.forward_kernel.map(|_| "forward_kernel"),
            options.backward_kernel.map(|_| "backward_kernel"),
        ];
        if let Some(rival) = rivals.into_iter().flatten().next() {
            return Err(refuse(rival, "it does not combine with `blocks`"));
        }
        if has_no_scores(problem) {
            return Ok(None);
        }
        blocks.check(problem)?;
        if problem.q.heads > MAX_GROUP * problem.k.heads {
            return Err(refuse(
                "k",
                format!("with `blocks`, a head serves at most {MAX_GROUP} query heads"),
            ));
        }
        let wanted = Wanted::of_inputs(device, problem);
        let found = LISTED.as_ref().and_then(|it| Some((it, it.find(role, wanted)?)));
        let (variant, kernel) = found.ok_or_else(|| wanted.lack("q", "sparse attention", role))?;
        let is_backward = role == Role::Backward;
        Ok(Some(Self { device, problem, blocks, variant, kernel, is_backward }))
    }

    pub fn scratch_bytes(&self) -> Result<usize> {
        Ok(self.parts()?.bytes())
    }

    /// Writes the lists, and gives `pass` the problem that visits them.
    pub fn run(&self, pass: impl FnOnce(&Problem) -> Result<()>) -> Result<()> {
        let Self { device, problem, blocks, kernel, .. } = *self;
        let role = if self.is_backward { "backward" } else { "forward" };
        let list = helper(&format!("list_{role}_{}x{}", kernel.tile_rows, self.block_rows()))?;
        let ([slots, heads, width], side) = (self.lists_shape(), self.tiled_side());
        let sequence_slots = side.batch.map_or(1, |_| side.rows.div_ceil(kernel.tile_rows));
        self.parts()?.provide(device, problem.options().scratch, |scratch| {
            let given = [
                ("mask", blocks.as_mask(device, scratch.part(MASK)?)?.into()),
                ("query_shift", (blocks.size[0].ilog2() as i32).into()),
                ("key_shift", (blocks.size[1].ilog2() as i32).into()),
                ("lists", scratch.part::<i32>(LISTS)?.into()),
                ("list_heads", count(heads)),
                ("width", count(width)),
                ("sequence_slots", count(sequence_slots)),
            ];
            let own = own::bind(kernel.bundle, &given, &[])?;
            let args = [&problem.arguments()[..], &own].concat();
            // SAFETY: the lists have a row for each CTA, and it writes no more than a row holds.
            unsafe { list.launch(device, [(slots * heads) as u32, 1, 1], &args) }?;
            let mut attention = self.pipeline(&given);
            attention.options.scratch = scratch.part::<u8>(PIPELINE)?.map(Tensor::untyped);
            pass(&Problem::of(&attention)?)
        })
    }

    /// Lists differ in length, so tiles are claimed from a counter by default.
    fn pipeline<'b>(&'b self, arguments: &'b [(&'b str, Arg<'b>)]) -> Attention<'b> {
        let mut attention = self.problem.inputs.variant(self.variant, arguments);
        let options = &mut attention.options;
        options.blocks = None;
        if options.plan.is_none() || self.is_backward {
            options.scheduler.get_or_insert(Scheduler::Counter);
        }
        attention
    }

    fn parts(&self) -> Result<Parts<3>> {
        let pipeline = match self.is_backward {
            true => self.pipeline(&[]).backward_scratch_bytes(self.device)?,
            false => self.pipeline(&[]).forward_scratch_bytes(self.device)?,
        };
        let lists = elements("blocks", &self.lists_shape())?;
        let words = [self.blocks.scratch_bytes()?.div_ceil(4), lists, pipeline / 4];
        Ok(Parts { words, zeroed: LISTS })
    }

    fn tiled_side(&self) -> Side {
        if self.is_backward { self.problem.k } else { self.problem.out }
    }

    fn block_rows(&self) -> usize {
        self.kernel.bundle.constants["block_rows"] as usize
    }

    /// A row for each head of each tile, with a count and room for all that the tile could visit.
    fn lists_shape(&self) -> [usize; 3] {
        let (Problem { out, k, .. }, side) = (self.problem, self.tiled_side());
        let [queries, keys] = self.blocks.covered_rows();
        let entries = match self.is_backward {
            true => queries.min(out.rows).div_ceil(self.block_rows()) * (out.heads / k.heads),
            false => keys.min(k.rows).div_ceil(self.block_rows()),
        };
        [slots(self.problem, side, self.kernel.tile_rows), side.heads, 1 + entries]
    }
}

fn has_no_scores(problem: &Problem) -> bool {
    problem.batch == 0 || problem.out.all_rows() == 0 || problem.k.all_rows() == 0
}

/// The tiles of `rows` in one head of a side, but for one that holds only rows after all sequences.
fn slots(problem: &Problem, side: Side, rows: usize) -> usize {
    side.tile_numbers(problem.batch, rows) - usize::from(side.batch.is_none())
}

/// Those of an array that the argument `name` makes the kernels index, in `i32`.
fn elements(name: &str, shape: &[usize]) -> Result<usize> {
    let all = shape.iter().try_fold(1, |all: usize, &extent| all.checked_mul(extent));
    let reason = || format!("it needs {shape:?} elements, which exceed {MAX_COUNT}; split it");
    all.filter(|&all| all <= MAX_COUNT).ok_or_else(|| refuse(name, reason()))
}

fn count(number: usize) -> Arg<'static> {
    (number as i32).into()
}

/// One of the small kernels.
fn helper(kind: &str) -> Result<&'static Kernel> {
    small_kernel(&format!("sparse_{kind}"))
}
