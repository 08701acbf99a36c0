use std::cell::RefCell;
use std::rc::Rc;

use super::Launch;
use super::bus::Bus;
use super::cluster::Cluster;
use super::livelock::Livelock;
use super::lull::Lull;
use super::timing::Clock;
use super::warp::{Warp, WarpId};
use crate::check::{Card, Rules};
use crate::error::{Result, bail};
use crate::{Memory, Options, Stats, Stop};

/// A seed picks one of these as the most instructions in a warp's turn.
const LONGEST_TURNS: [usize; 3] = [512, 32, 4096];
/// And one of these: while warps could run, one in this many choices goes to an event.
const EVENT_ODDS: [usize; 4] = [4, 1, 16, 1024];

struct Resident {
    cluster: Cluster,
    /// The warps of each CTA in turn.
    warps: Vec<Warp>,
    /// If the timing model is on.
    clock: Option<Clock>,
}

impl Resident {
    fn new(
        launch: &Launch,
        index: u64,
        rules: Rules,
        card: &Rc<RefCell<Card>>,
        now: Option<u64>,
    ) -> Self {
        let cluster = Cluster::new(launch, index, rules, card);
        let ids = (0..launch.ranks())
            .flat_map(|rank| (0..launch.warps()).map(move |index| WarpId { rank, index }));
        let clock = now.map(|now| Clock::new(launch, &cluster, now));
        Self { warps: ids.map(|id| Warp::new(launch, &cluster, id)).collect(), cluster, clock }
    }

    fn is_done(&self) -> bool {
        self.cluster.events.is_empty() && self.cluster.ctas.iter().all(|cta| cta.live_warps == 0)
    }
}

pub enum Choice {
    Warp(usize),
    Event(usize),
}

pub fn run(launch: &Launch, global: &mut Memory, options: &Options) -> Result<Stats> {
    schedule(launch, global, options).map_err(|error| {
        error
            .with(&format!("note: in kernel `{}`, under seed {}", launch.kernel.name, options.seed))
    })
}

fn schedule(launch: &Launch, global: &mut Memory, options: &Options) -> Result<Stats> {
    let (rules, card) = (Rules::all_but(&options.allowed), Rc::default());
    let longest_turn = LONGEST_TURNS[(options.seed % 3) as usize];
    let event_odds = EVENT_ODDS[(options.seed % 4) as usize];
    let capacity = (options.resident_ctas as usize / launch.ranks()).max(1);
    let start = |now| Some(Resident::new(launch, launch.take_cluster()?, rules, &card, now));
    let mut residents =
        Vec::from_iter((0..capacity).map_while(|_| start(options.timing.then_some(0))));
    let mut end = None;
    let mut random = Random(options.seed);
    let (mut stats, mut lull) = (Stats::default(), Lull::default());
    let mut livelock = Livelock::default();
    while !residents.is_empty() {
        if options.stop.as_ref().is_some_and(Stop::is_requested) {
            bail!(Stopped, "the launch was stopped");
        }
        let choice = match options.timing {
            true => choose_by_time(launch, &mut residents),
            false => choose(&residents, &mut random, event_odds),
        };
        let Some((slot, choice)) = choice.filter(|_| !lull.is_time_out_due()) else {
            if lull.is_hopeless(residents.iter().flat_map(|resident| &resident.warps)) {
                let Resident { cluster, warps, .. } = &mut residents[0];
                return Err(Bus { launch, global, cluster }.deadlock(warps));
            }
            residents.iter_mut().flat_map(|resident| &mut resident.warps).for_each(Warp::time_out);
            continue;
        };
        let Resident { cluster, warps, clock } = &mut residents[slot];
        let changes = cluster.changes;
        let mut bus = Bus { launch, global, cluster };
        match choice {
            Choice::Event(index) => bus.fire(index, warps)?,
            Choice::Warp(index) => {
                let before = warps[index].executed;
                let turn = if options.timing { 1 } else { 1 + random.below(longest_turn) as u64 };
                warps[index].take_turn(&mut bus, turn)?;
                if let Some(clock) = clock.as_mut().filter(|_| warps[index].executed > before) {
                    clock.count(launch, index, &mut warps[index]);
                }
                stats.instructions += warps[index].executed - before;
                lull.instructions += warps[index].executed - before;
                if warps[index].executed > options.instruction_limit {
                    let limit = options.instruction_limit;
                    return Err(bus.livelock(
                        warps,
                        &format!("a warp has passed the limit of {limit} instructions"),
                    ));
                }
            }
        }
        if let Some(clock) = clock {
            clock.book_events(launch, cluster);
        }
        if cluster.changes != changes {
            lull = Lull::default();
        }
        if residents[slot].is_done() {
            let Resident { cluster, clock, .. } = residents.remove(slot);
            let now = clock.as_ref().map(|clock| clock.now);
            if cluster.id == [0; 3] {
                stats.timeline = clock.map(|clock| clock.timeline(launch));
            }
            end = end.max(now);
            residents.extend(start(now));
        } else if livelock
            .is_found(stats.instructions, residents.iter_mut().flat_map(|it| &mut it.warps))
        {
            let Resident { cluster, warps, .. } = &mut residents[slot];
            return Err(Bus { launch, global, cluster }
                .livelock(warps, "its threads only repeat themselves"));
        }
    }
    if let Some(timeline) = &mut stats.timeline {
        timeline.launch_cycles = end;
    }
    Ok(stats)
}

/// What is due next in the cluster whose clock lags most, among those in which anything can happen.
fn choose_by_time(launch: &Launch, residents: &mut [Resident]) -> Option<(usize, Choice)> {
    let now = |resident: &Resident| resident.clock.as_ref().map(|clock| clock.now);
    let first = (0..residents.len()).min_by_key(|&slot| now(&residents[slot]))?;
    (first..residents.len()).chain(0..first).find_map(|slot| {
        let Resident { cluster, warps, clock } = &mut residents[slot];
        Some((slot, clock.as_mut()?.choose(launch, cluster, warps)?))
    })
}

/// A resident cluster, and something in it that can happen next.
fn choose(
    residents: &[Resident],
    random: &mut Random,
    event_odds: usize,
) -> Option<(usize, Choice)> {
    random.rotation(residents.len()).find_map(|slot| {
        let Resident { cluster, warps, .. } = &residents[slot];
        let warp = random.rotation(warps.len()).find(|&index| warps[index].may_run(cluster));
        let events = cluster.events.len();
        if events > 0 && (warp.is_none() || random.below(event_odds) == 0) {
            return Some((slot, Choice::Event(random.below(events))));
        }
        warp.map(|index| (slot, Choice::Warp(index)))
    })
}

/// SplitMix64. It is spelt out so that no dependency's update changes what a seed replays.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % bound as u64) as usize
    }

    /// All indices below `len`, from a random one on.
    fn rotation(&mut self, len: usize) -> impl Iterator<Item = usize> + use<> {
        let start = self.below(len);
        (start..len).chain(0..start)
    }
}
