//! How many tiles a pass has, and how they reach its CTAs.

use serde::Deserialize;
use tlx_runtime::{Arg, Device, Result, Tensor};

use crate::Plan;
use crate::built::Build;
use crate::checks::{self, refuse};
use crate::division::Division;
use crate::interleaving::{Interleaving, Sections};
use crate::problem::{NO_BOUND, Problem, Side};

/// The kernels count tiles in `i32`, and step past the last.
const MAX_TILES: usize = (1 << 30) - 1;

/// Refuses more tiles than the kernels can count.
pub(crate) fn countable(tiles: usize) -> Result<u32> {
    if tiles > MAX_TILES {
        return Err(refuse("q", format!("{tiles} tiles of work exceed {MAX_TILES}; split it")));
    }
    Ok(tiles as u32)
}

/// How tiles of work reach CTAs. None needs the offsets on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Scheduler {
    /// Tiles are dealt in rounds of alternating direction. It is the default for dense tensors.
    Zigzag,
    /// Each CTA claims its next tile from an atomic counter. A deterministic backward pass needs it.
    Counter,
    /// Each CTA takes over the tile of one that has not started, by Blackwell's cluster launch
    /// control. It uses every multiprocessor.
    LaunchControl,
}

/// What a pass cuts into tiles, and what it asks of their order.
#[derive(Clone, Copy)]
pub(crate) struct Work<'a> {
    pub side: Side,
    pub division: Division,
    pub is_backward: bool,
    pub plan: Option<&'a Plan>,
    /// Tiles wait for earlier ones, so they must start in order.
    pub takes_turns: bool,
}

/// The schedule of one launch.
pub(crate) struct Schedule<'a> {
    pub scheduler: Scheduler,
    pub ctas: u32,
    pub tiles: usize,
    pub sections: Sections,
    plan: Option<&'a Plan>,
}

impl<'a> Schedule<'a> {
    pub fn new(device: &Device, problem: &Problem, build: &Build, work: Work<'a>) -> Result<Self> {
        let clusters =
            (checks::multiprocessors(device, problem.options().sm_margin)? / build.cluster).max(1);
        let batch = work.side.batch;
        let numbers = work.division.tile_numbers(work.side, problem.batch, build.tile_rows);
        let tiles = countable(work.plan.map_or(numbers, Plan::tiles))?;
        let scheduler = choose(device, problem, build, (work, tiles.div_ceil(clusters)))?;
        let launched = match scheduler {
            Scheduler::LaunchControl => tiles,
            _ => clusters.min(tiles),
        };
        let uneven = problem.is_masked() || batch.is_none();
        let sections = if work.is_backward {
            let interleaving = Interleaving::new(problem, build, work.division.splits);
            interleaving.sections(
                problem,
                build,
                scheduler,
                [tiles, clusters].map(|it| it as usize),
            )
        } else if uneven {
            let tiles = work.division.section_tiles(problem, build, clusters as usize);
            Sections { tiles: tiles.min(MAX_TILES), last_tiles: 0 }
        } else {
            Sections::default()
        };
        Ok(Self {
            scheduler,
            ctas: launched.saturating_mul(build.cluster),
            tiles: tiles as usize,
            sections,
            plan: work.plan,
        })
    }

    /// The words that must be zeroed for the counter.
    pub fn counter_words(&self) -> usize {
        (self.scheduler == Scheduler::Counter).into()
    }

    pub fn arguments(&self, counter: Option<Tensor<'a, i32>>) -> [(&'static str, Arg<'a>); 4] {
        [
            ("counter", counter.into()),
            ("launch_control", (self.scheduler == Scheduler::LaunchControl).into()),
            ("plan", self.plan.map(Plan::list).into()),
            ("section_tiles", (self.sections.tiles as i32).into()),
        ]
    }
}

/// The caller's scheduler if it can run this work, or else the best that can.
fn choose(
    device: &Device,
    problem: &Problem,
    build: &Build,
    (work, waves): (Work, u32),
) -> Result<Scheduler> {
    use Scheduler::{Counter, LaunchControl, Zigzag};

    let options = problem.options();
    let obstacle = |scheduler| match scheduler {
        Zigzag | LaunchControl if work.takes_turns => {
            Some("a deterministic pass needs the counter")
        }
        Counter | LaunchControl if work.plan.is_some() => Some("a plan is dealt in zigzag order"),
        Counter if build.cluster > 1 => Some("a pair of CTAs cannot use the counter"),
        LaunchControl if !build.exports("launch_control") => {
            Some("this kernel has no launch control")
        }
        LaunchControl if options.sm_margin > 0 => Some("launch control cannot keep `sm_margin`"),
        _ => None,
    };
    if let Some(asked) = options.scheduler {
        return obstacle(asked).map_or(Ok(asked), |reason| Err(refuse("scheduler", reason)));
    }
    let lengths_vary = options.q_offsets.or(options.k_offsets).or(options.k_used).is_some();
    // Under a mask, backward tiles that start in order find their queries in L2. A kernel that splits
    // also claims late enough for that, which two rounds of the zigzag need not.
    let (left, right) = (problem.window.0 != NO_BOUND, problem.window.1 != NO_BOUND);
    let claims_late = build.exports("splits") && waves > 2;
    let slides = work.is_backward && (left && right || (left || right) && claims_late);
    // A backward tile of wide heads has few keys for the queries that it reads, so it gains without a mask too.
    let rereads = work.is_backward && claims_late && build.value_dim > 192;
    // Lists differ in length.
    let ranking = if build.takes_lists() {
        [Counter, Zigzag, LaunchControl]
    } else if lengths_vary || slides || rereads {
        [LaunchControl, Counter, Zigzag]
    } else {
        [Zigzag, Counter, LaunchControl]
    };
    let measured = problem.tuned(device, build)?.scheduler;
    let best = measured.into_iter().chain(ranking).find(|&scheduler| obstacle(scheduler).is_none());
    best.ok_or_else(|| refuse("deterministic", "it needs a backward kernel of one CTA"))
}
