//! The mutation test of the attention kernels. `make mutants` runs all of it.

use std::collections::BTreeMap;

use tlx_faults::{Case, HEAD_DIM, Mutant, Verdict, mutants, named, run_block, shipped};
use tlx_kernels::Scheduler;
use tlx_reference::{Attention as Problem, Expected, Layout, Precision, Sizes};
use tlx_runtime::{Arch, Bundle, Device, Kernel, SimulatorOptions, bf16};

/// A jagged problem, and how it is launched.
struct Recipe {
    /// The lengths of each sequence's queries and keys.
    lengths: &'static [(i32, i32)],
    heads: usize,
    causal: bool,
    window: (Option<i32>, Option<i32>),
    scheduler: Scheduler,
    clusters: u32,
}

const ZIGZAG: Recipe = Recipe {
    lengths: &[],
    heads: 1,
    causal: false,
    window: (None, None),
    scheduler: Scheduler::Zigzag,
    clusters: 1,
};

/// A CTA meets no tile, empty ones, runs of short ones and long ones, masks at both ends, each scheduler,
/// and every slot of every ring; the end of 11 tiles takes the mailbox's last. The cheapest come
/// first, as they end most mutants.
const RECIPES: [Recipe; 6] = [
    Recipe { lengths: &[(9, 9), (0, 5), (140, 140), (5, 0), (9, 9)], ..ZIGZAG },
    Recipe { lengths: &[(3, 3); 11], scheduler: Scheduler::LaunchControl, ..ZIGZAG },
    Recipe {
        lengths: &[(390, 390), (9, 9)],
        causal: true,
        scheduler: Scheduler::Counter,
        clusters: 2,
        ..ZIGZAG
    },
    Recipe { lengths: &[(20, 520), (9, 9)], heads: 2, window: (Some(400), Some(4)), ..ZIGZAG },
    Recipe { lengths: &[(9, 9)], scheduler: Scheduler::Counter, clusters: 3, ..ZIGZAG },
    // The last tile has more steps than there are slots to report them.
    Recipe { lengths: &[(770, 9)], scheduler: Scheduler::Counter, ..ZIGZAG },
];

impl Recipe {
    /// For a kernel with clusters of `ctas`.
    fn device(&self, arch: Arch, ctas: u32, seed: u64) -> Device {
        let mut options = SimulatorOptions::default();
        (options.seed, options.resident_ctas) = (seed, self.clusters * ctas);
        Device::simulator_with(arch, options)
    }

    /// The nearest that such a kernel has.
    fn scheduler(&self, arch: Arch, ctas: u32) -> Scheduler {
        match self.scheduler {
            Scheduler::LaunchControl if arch == Arch::Sm90a => Scheduler::Counter,
            Scheduler::Counter if ctas > 1 => Scheduler::LaunchControl,
            scheduler => scheduler,
        }
    }

    /// The scores spread so widely that rows are rescaled.
    fn problem(&self, head_dim: usize) -> Problem {
        let offsets = |side: fn(&(i32, i32)) -> i32| {
            let end = |count| self.lengths[..count].iter().map(side).sum::<i32>();
            Vec::from_iter((0..=self.lengths.len()).map(end))
        };
        let (queries, keys, batch) = (offsets(|it| it.0), offsets(|it| it.1), self.lengths.len());
        let (q_len, k_len) = (queries[batch] as usize, keys[batch] as usize);
        let sizes = Sizes { batch, heads: self.heads, kv_heads: 1, q_len, k_len, head_dim };
        let layout =
            Layout { q_offsets: Some(queries), k_offsets: Some(keys), ..Layout::default() };
        let problem = Problem::random_in(layout, sizes, Precision::Bf16).with_dout();
        Problem { causal: self.causal, window: self.window, scale: 0.5, ..problem }
    }
}

/// The card that runs a bundle, which may be built for a whole family.
fn card(bundle: &Bundle) -> Arch {
    if bundle.arch == Arch::Sm90a { Arch::Sm90a } else { Arch::Sm100a }
}

/// Runs a kernel, and tells whether its results are right.
type Trial = Box<dyn Fn(&Kernel) -> tlx_runtime::Result<bool>>;

/// Checks the sound kernel against the reference. A mutant must then give its bits, except in a `dq`
/// whose order of addition is free.
fn trial(sound: &Bundle, is_forward: bool, recipe: &'static Recipe, seed: u64) -> Trial {
    let (arch, ctas) = (card(sound), sound.launch.cluster[0].max(1));
    let (problem, forward) = match sound.constants["head_dim"] as usize {
        192 => (
            recipe.problem(192).with_value_dim(128),
            named("attention_forward_bf16_d192_v128", arch),
        ),
        head_dim => (recipe.problem(HEAD_DIM.min(head_dim)), shipped("attention_forward", arch)),
    };
    let device = move || recipe.device(arch, ctas, seed);
    let mut case = Case::new(problem.clone());
    case.scheduler = Some(recipe.scheduler(arch, ctas));
    case.deterministic = recipe.clusters > 1 && ctas == 1;
    case.backward_splits = recipe.heads as u32;

    let expected = Expected::new(Box::leak(Box::new(problem)));
    let wide = |tensor: &Vec<bf16>| Vec::from_iter(tensor.iter().map(|&it| f64::from(it)));
    let passed = |error| panic!("{error}");
    let outputs = case.forward(&device(), &forward.into()).map_err(passed).unwrap();
    expected.check_forward(&wide(&outputs.0), &outputs.1).unwrap();
    if is_forward {
        return Box::new(move |kernel| Ok(case.forward(&device(), kernel)? == outputs));
    }
    let gradients = case.backward(&device(), &sound.clone().into(), &outputs);
    let gradients = gradients.map_err(passed).unwrap();
    expected.check_backward(&gradients.each_ref().map(wide)).unwrap();
    Box::new(move |kernel| {
        let found = case.backward(&device(), kernel, &outputs)?;
        let is_near = || expected.check_backward(&found.each_ref().map(wide)).is_ok();
        Ok(found == gradients || (!case.deterministic && found[1..] == gradients[1..] && is_near()))
    })
}

/// Additions to `dq` are atomic, so no check minds their order. With stores in their place, a turn
/// that fails to order two of them is a race.
fn with_stores(kernel: &Kernel, arch: Arch) -> tlx_runtime::Result<Kernel> {
    let mut bundle = kernel.bundle(arch)?.clone();
    assert!(bundle.ptx.contains("cp.reduce.async"));
    bundle.ptx = bundle.ptx.replace("cp.reduce.async", "cp.async").replace(".add.tile", ".tile");
    bundle.cubin = None;
    Ok(bundle.into())
}

fn trial_of_turns(sound: &Bundle) -> Trial {
    let problem = Recipe { lengths: &[(9, 300)], ..ZIGZAG }.problem(HEAD_DIM);
    let (arch, mut case) = (sound.arch, Case::new(problem));
    let outputs =
        case.forward(&Device::simulator(arch), &shipped("attention_forward", arch).into()).unwrap();
    case.deterministic = true;
    let run = move |kernel: &Kernel| {
        case.backward(&Device::simulator(arch), &with_stores(kernel, arch)?, &outputs)
    };
    let gradients = run(&sound.clone().into()).unwrap_or_else(|error| panic!("{error}"));
    Box::new(move |kernel| Ok(run(kernel)? == gradients))
}

/// What judges the mutants of a kernel of this `kind`.
fn trials(kind: &str, sound: &Bundle) -> Vec<Trial> {
    if kind.starts_with("block") {
        return Vec::from_iter((0..5).map(|seed| trial_of_block(sound, (seed > 0, seed))));
    }
    let trial = |(recipe, seed)| trial(sound, kind.ends_with("forward"), recipe, seed);
    // It goes first, as the others can see a broken turn only by the bits of `dq`.
    let of_turns = kind.ends_with("backward").then(|| trial_of_turns(sound));
    of_turns.into_iter().chain(RECIPES.iter().zip(0..).map(trial)).collect()
}

/// The Python tests check the sound kernel's results. A mutant must give its bits.
fn trial_of_block(sound: &Bundle, (rotates, seed): (bool, u64)) -> Trial {
    let arch = card(sound);
    let run = move |kernel: &Kernel| run_block(arch, kernel, rotates, seed);
    let results = run(&sound.clone().into()).unwrap_or_else(|error| panic!("{error}"));
    Box::new(move |kernel| Ok(run(kernel)? == results))
}

/// Mutants that keep every rule, because the instruction had nothing of its own to order.
struct Harmless<const N: usize> {
    mnemonic: &'static str,
    change: &'static str,
    /// How many each of the `subjects!` has. One more needs a look, and a reason.
    most: [usize; N],
    reason: &'static str,
}

const fn deleted<const N: usize>(
    mnemonic: &'static str,
    most: [usize; N],
    reason: &'static str,
) -> Harmless<N> {
    Harmless { mnemonic, change: "deleted", most, reason }
}

#[rustfmt::skip]
const HARMLESS: &[Harmless<10>] = &[
    deleted("bar.warp", [1, 9, 3, 8, 7, 0, 0, 3, 5, 3],
        "no lane hands shared memory over by that signal alone"),
    deleted("bar.sync", [1, 0, 0, 1, 0, 3, 14, 5, 7, 0],
        "it takes the last turn, or no thread needs another's work"),
    Harmless { change: "on another barrier", ..deleted("bar.sync", [0, 0, 0, 0, 0, 0, 0, 2, 6, 0],
        "the whole task moves to an unused barrier") },
    deleted("cp.async.bulk.commit_group", [0, 0, 0, 0, 4, 0, 2, 0, 2, 0],
        "the next copy's commit covers it"),
    deleted("cp.async.bulk.wait_group", [0, 1, 0, 1, 0, 0, 0, 0, 0, 0],
        "passing the last turn has waited"),
    Harmless { change: "leaving one more pending", ..deleted("cp.async.bulk.wait_group", [0, 1, 0, 1, 0, 0, 0, 0, 0, 0],
        "passing the last turn has waited") },
    deleted("fence.mbarrier_init", [0, 0, 0, 0, 1, 0, 0, 0, 0, 0],
        "the cluster's barrier releases as much"),
    deleted("fence.proxy.async.global", [0, 2, 0, 2, 0, 0, 0, 0, 0, 0],
        "the manual asks for it, but the sum before has landed"),
    deleted("fence.proxy.async.shared", [1, 1, 1, 1, 1, 1, 1, 1, 1, 1],
        "it covers only mbarriers, or a later fence covers the same"),
    deleted("fence.release", [0, 0, 0, 0, 1, 0, 0, 0, 0, 0],
        "an expectation of bytes hands nothing over"),
    deleted("mbarrier.try_wait", [4, 4, 4, 2, 0, 0, 0, 0, 3, 3],
        "it is a first use, is implied, or only paces"),
    Harmless { change: "on the next barrier", ..deleted("mbarrier.try_wait", [4, 1, 3, 2, 9, 0, 0, 3, 3, 0],
        "that barrier's phase implies this one's") },
    deleted("tcgen05.fence", [0, 0, 4, 4, 6, 0, 0, 5, 10, 0],
        "no `tcgen05` access relies on that signal alone"),
    deleted("tcgen05.wait::ld", [0, 0, 2, 1, 1, 0, 0, 1, 20, 0],
        "the next load's wait comes before any release"),
    deleted("tcgen05.wait::st", [0, 0, 2, 0, 0, 0, 0, 0, 0, 0],
        "it ends a branch, and the next store's wait comes before any signal"),
    deleted("wgmma.fence", [2, 0, 0, 0, 0, 0, 2, 0, 0, 0],
        "none of its registers was used since the last fence"),
    deleted("wgmma.wait_group", [0, 1, 0, 0, 0, 0, 0, 0, 0, 1],
        "it awaits nothing, and only keeps ptxas from adding a wait"),
    Harmless { change: "leaving one more pending", ..deleted("wgmma.wait_group", [0, 1, 0, 0, 0, 0, 0, 0, 0, 1],
        "it awaits nothing, and only keeps ptxas from adding a wait") },
];

fn mutate(kind: &str, arch: Arch, column: usize, step: usize) {
    let bundle = shipped(kind, arch);
    judge(kind, &bundle, &trials(kind, &bundle), (HARMLESS, column), step);
}

/// Judges every `step`th mutant. Each must be caught, or be known to be harmless.
fn judge<const N: usize>(
    kind: &str,
    bundle: &Bundle,
    trials: &[Trial],
    (harmless, column): (&[Harmless<N>], usize),
    step: usize,
) {
    let arch = bundle.arch;
    let mut left = Vec::from_iter(harmless.iter().map(|class| class.most[column]));
    let (mut tally, mut unexplained) = (BTreeMap::<String, usize>::new(), Vec::new());
    let all = Vec::from_iter(mutants(&bundle.ptx).into_iter().step_by(step));
    for mutant @ Mutant { line, mnemonic, change, source, .. } in &all {
        let verdict = mutant.judge(bundle, trials);
        *tally.entry(format!("{verdict:?}")).or_default() += 1;
        if let Verdict::Reported(_) = verdict {
            continue;
        }
        let title = format!("{kind} on {arch}, line {line} ({source}): `{mnemonic}` {change}");
        let fits =
            |class: &Harmless<N>| mnemonic.starts_with(class.mnemonic) && class.change == *change;
        match harmless.iter().zip(&mut left).find(|(class, _)| fits(class)) {
            Some((class, left @ 1..)) if verdict == Verdict::Survived => {
                *left -= 1;
                println!("{title}: {}", class.reason);
            }
            _ => unexplained.push(format!("{title}: {verdict:?}")),
        }
    }
    let caught = all.len() - tally.get("Survived").unwrap_or(&0);
    println!("{kind} on {arch}: {caught} of {} mutants caught: {tally:?}", all.len());
    assert!(unexplained.is_empty(), "no check reports:\n{}", unexplained.join("\n"));
    // These kernels have few hand-overs, and the compiler's own waits and barriers outnumber them.
    let has_few =
        ["block", "cache", "latent", "team"].iter().any(|prefix| kind.starts_with(prefix));
    let percent = if step == 1 && !has_few { 95 } else { 50 };
    assert!(100 * caught >= percent * all.len(), "too many instructions order nothing");
}

macro_rules! subjects {
    ($($name:ident: $kind:literal, $arch:ident, $column:literal;)*) => {$(
        mod $name {
            #[test]
            fn a_sample() {
                super::mutate($kind, super::Arch::$arch, $column, 53);
            }

            #[test]
            #[ignore = "slow; run `make mutants`"]
            fn all() {
                super::mutate($kind, super::Arch::$arch, $column, 1);
            }
        }
    )*};
}

mod cache;
mod forwards;
mod long_keys;
mod low_precision;
mod teams;

subjects! {
    hopper_forward: "attention_forward", Sm90a, 0;
    hopper_backward: "attention_backward", Sm90a, 1;
    blackwell_forward: "attention_forward", Sm100a, 2;
    blackwell_backward: "attention_backward", Sm100a, 3;
    blackwell_pair: "attention_backward_pair", Sm100a, 4;
    hopper_block_forward: "block64_forward", Sm90a, 5;
    hopper_block_backward: "block64_backward", Sm90a, 6;
    blackwell_block_forward: "block64_forward", Sm100a, 7;
    blackwell_block_backward: "block64_backward", Sm100a, 8;
    hopper_short: "attention_backward_short", Sm90a, 9;
}
