//! What MXFP8's backward pass does about the centres of its keys and values.
//!
//! Each score and each dP gets back its row's product with the centre that its key or value has lost.
//! dQ lacks each centre of the keys, times the *mass* of dS on the keys that chose it. A row's masses add
//! up to the gradient of its LSE, but as computed they also have an error, which large centres would
//! magnify. So the mass of one choice, that of the row's own key, is taken to be the rest. The pipeline
//! then sums nothing where all keys choose alike.

use tlx::*;

use super::blocks::{Extents, Place, Slot};
use super::frame::rows;
use super::notes::{BlockNotes, CENTRES, Choices, Notes, seal};
use super::{SCALED_ROWS, packed};
use crate::Problem;
use crate::problem::Span;
use crate::schedule::div_rem;
use crate::work::Work;

/// The columns that are taken at once: of a block of scores, and of dQ.
const SLICE: usize = 8;
const DQ_SLICE: usize = 64;

/// The mass of each choice of each row.
///
/// With more than one bin, a term is cut to 8 bits and goes to the bin of its exponent. The sums are
/// then exact for 4,096 terms, so their order does not matter.
#[derive(Clone, Copy, Parameter, State)]
struct Masses {
    sums: Ptr<f32>,
    /// 1 or 64.
    bins: I32,
}

#[tlx::device]
impl Masses {
    /// Rows count as they do for the LSE.
    fn at(self, rows: Tile<i32>, choice: I32, bin: Tile<i32>) -> PtrTile<f32> {
        let index = (rows.to::<i64>() * (CENTRES + 1) + choice.to::<i64>()) * self.bins.to::<i64>();
        self.sums + (index + bin.to::<i64>())
    }

    fn add(self, rows: Tile<i32>, choice: I32, terms: Tile<f32>, exists: Tile<bool>) {
        let terms = select(self.bins > 1, terms.to::<bf16>().to::<f32>(), terms);
        let bin = (terms.bitcast::<i32>() >> 25) & (self.bins - 1);
        let at = self.at(rows, choice, bin).ordered(MemoryOrder::Relaxed);
        let _ = atomic_add(at.masked(exists), terms);
    }
}

/// The launch arguments about centres.
#[derive(Clone, Copy, Parameter, State)]
pub(crate) struct Centres {
    k_notes: Notes,
    v_notes: Notes,
    q_shifts: Notes,
    dout_shifts: Notes,
    /// What the queries have been multiplied by since their shifts were taken.
    sign: F32,
    masses: Masses,
}

/// The centres of a tile of keys and values.
#[derive(Clone, Copy, State)]
pub(crate) struct TileCentres {
    all: Centres,
    problem: Problem,
    work: Work,
    choices: [Choices; 2],
    /// Whether any key of the head has one.
    has_centres: Bool,
}

#[tlx::device]
impl TileCentres {
    pub fn new(all: Centres, problem: Problem, work: Work) -> Self {
        let choices = [all.k_notes, all.v_notes].map(|of| choices(of, problem, work, work.first));
        let record = all.k_notes.record(work.sequence, problem.batch, work.k.head);
        Self { all, problem, work, choices, has_centres: (work.k.len > 0) & (record.centres() > 0) }
    }

    /// Completes the products of the keys with the `queries` from `first` on.
    pub fn scores(self, products: Tile<f32>, queries: Span, first: I32) -> Tile<f32> {
        let Centres { k_notes, q_shifts, sign, .. } = self.all;
        self.complete(products, (k_notes, self.choices[0]), (q_shifts, sign), (queries, first))
    }

    /// The same for the values and the output's gradient.
    pub fn dprobs(self, products: Tile<f32>, douts: Span, first: I32) -> Tile<f32> {
        let Centres { v_notes, dout_shifts, .. } = self.all;
        self.complete(products, (v_notes, self.choices[1]), (dout_shifts, val(1.0)), (douts, first))
    }

    fn complete(
        self,
        products: Tile<f32>,
        (notes, made): (Notes, Choices),
        (shifts, sign): (Notes, F32),
        (span, first): (Span, I32),
    ) -> Tile<f32> {
        let mut slices = Vec::<Tile<f32>>::new();
        // A branch for each slice keeps ptxas from loading more than the registers hold.
        for column in (0..products.shape()[1]).step_by(SLICE) {
            let mut slice = products.slice([0, column], [SCALED_ROWS, SLICE]);
            if made.has_centre() {
                let choices = self.own(notes).choices(rows(), val(true));
                let block = shifts.first(self.problem.q, self.work.sequence, span).at(first);
                let at = block.shifts(choices, full([1, 1], first % SCALED_ROWS));
                let at = at + (column + arange(SLICE).expand_dims(0));
                slice = at.load_masked(choices > 0, 0).bitcast::<f32>().mul_add(sign, slice);
            }
            slices.push(slice);
        }
        concat(&slices, 1)
    }

    /// Adds dSᵀ to the masses of the queries from `first` on, whose LSE starts at `statistics`.
    pub fn add_masses(self, dscores: Tile<f32>, first: I32, statistics: I32) {
        let (Self { all, problem, work, choices: [made, _], .. }, width) =
            (self, dscores.shape()[1]);
        if self.has_centres {
            let differs = |query: I32| {
                choices(all.k_notes, problem, work, own_key(problem, work, query)).0 != made.0
            };
            if made.is_mixed() | differs(first) | differs(first + (width - 1)) {
                let choices = self.own(all.k_notes).choices(rows(), val(true));
                let spread = &Layout::new().along(1, SLICE, 1).copies(SCALED_ROWS / SLICE);
                for choice in val(0)..=CENTRES {
                    for column in (0..width).step_by(SLICE) {
                        if made.has(choice) {
                            let slice = dscores.slice([0, column], [SCALED_ROWS, SLICE]);
                            let sums = select(choices.eq(choice), slice, 0.0).reduce_sum(0);
                            let sums = require_layout(release_layout(sums), spread);
                            let queries = opaque(val(column)) + arange(SLICE).expand_dims(0);
                            let exists = first + queries < work.out.len;
                            all.masses.add(statistics + queries, choice, sums, exists);
                        }
                    }
                }
            }
        }
    }

    fn own(self, notes: Notes) -> BlockNotes {
        notes.first(self.problem.k, self.work.sequence, self.work.k).at(self.work.first)
    }
}

/// Those made in the block that has `key`.
#[tlx::device]
fn choices(notes: Notes, problem: Problem, work: Work, key: I32) -> Choices {
    let block = notes.first(problem.k, work.sequence, work.k).at(key);
    block.summary(seal(work.k.with_len(work.allotted_keys), val(0)), key < work.k.len).choices
}

/// The key at which each of the `queries` stands, or the nearest.
fn own_key<K: Kind<With<Scalar> = K> + Kind<With<K> = K>>(
    problem: Problem,
    work: Work,
    queries: Value<i32, K>,
) -> Value<i32, K> {
    (queries + select(problem.top_left, 0, work.k.len - work.out.len)).min(work.k.len - 1).max(0)
}

/// The tensors of [`restore_dq`]. `dlse` may be null.
#[derive(Clone, Copy, Parameter, State)]
struct Tensors {
    dq: Desc<bf16>,
    lse: Ptr<f32>,
    dlse: Ptr<f32>,
    k_notes: Notes,
    masses: Masses,
}

/// Adds the keys' centres to `dq`. Its grid has a CTA for each of the `blocks` of each head, and one
/// whose keys have no centre reads nothing else.
#[tlx::kernel]
pub fn restore_dq(tensors: Tensors, blocks: I32, problem: Problem) {
    export_constant("head_dim", packed::HEAD_DIM);
    export_constant("tile_rows", SCALED_ROWS);
    let Tensors { dq, lse, dlse, k_notes, masses } = tensors;
    let extents = Extents { batch: problem.batch, heads: problem.heads, blocks };
    let Place { sequence, span, row } =
        Slot { side: problem.q, extents, index: program_id(0) }.locate();
    let head = div_rem(span.head, problem.queries_per_kv_head()).0;
    let record = k_notes.record(sequence, problem.batch, head);
    let (work, centres) = (Work::new(problem, sequence, span.head, head), record.centres());
    if (centres > 0) & (work.k.len > 0) {
        let (index, exists) = (work.statistics + row + rows(), row + rows() < span.len);
        let sees_keys = (lse + index).load_masked(exists, f32::NEG_INFINITY).ne(f32::NEG_INFINITY);
        let own = k_notes.first(problem.k, sequence, work.k);
        let own = own.choices(own_key(problem, work, row + rows()), val(true));
        let mut rest = (dlse + index).load_masked(sees_keys & !dlse.is_null(), 0.0);
        let mut shares = Vec::<Tile<f32>>::new();
        for choice in 0..=CENTRES {
            let mut mass = zeros::<f32>([SCALED_ROWS, 1]);
            for bin in 0..masses.bins {
                let at = masses.at(index, val(choice), full([1, 1], bin));
                mass += at.load_masked(exists & own.ne(choice), 0.0);
            }
            shares.push(mass);
            rest -= mass;
        }
        for column in (val(0)..packed::HEAD_DIM).step_by(DQ_SLICE) {
            let columns = column + arange(DQ_SLICE).expand_dims(0);
            let term = |choice: usize| {
                let share = select(own.eq(choice), rest, shares[choice]) * problem.scale;
                share * record.centre(val(choice), columns)
            };
            let terms = (1..=CENTRES).map(term).reduce(|a, b| a + b).expect("there are centres");
            dq.store_reduce(StoreReduce::Add).store(span.at(row, column), terms.to());
        }
    }
}
