//! Autotuning, instrumented builds and the simulator's timing model, on the example GEMMs.

use std::{env, fs};

use tlx_compiler_tests::kernels::TunedGemm;
use tlx_harness::{Target, debug_kernel, on_each_target};
use tlx_reference::Precision::Bf16;
use tlx_reference::gemm;
use tlx_runtime::abi::timeline::Role;
use tlx_runtime::abi::{Bundle, LaunchShape};
use tlx_runtime::{Arch, Device, Fenced, Kernel, Result, Timeline, bf16, capture_timelines, tune};

on_each_target!(tuning_checks_and_ranks_the_candidates, an_instrumented_build_records_each_wait);

static INSTRUMENTED: Kernel = debug_kernel!("instrumented_gemm");

const STEPS: usize = 16;
const SHAPE: [usize; 3] = [136, 256, 64 * STEPS];

/// A product of two CTAs.
struct Product {
    device: Device,
    inputs: [Fenced<bf16>; 2],
    exact: Vec<f64>,
}

impl Product {
    fn new(target: Target) -> Self {
        let (device, [m, n, k]) = (target.device(), SHAPE);
        let (a, b) = (Bf16.random(0, m * k), Bf16.random(1, n * k));
        let inputs = [(m, &a), (n, &b)].map(|(rows, it)| Fenced::packed(&device, &[rows, k], it));
        Self { device, inputs, exact: gemm(&a, &b, k) }
    }

    fn poisoned_output(&self) -> Fenced<bf16> {
        Fenced::packed(&self.device, &SHAPE[..2], &[])
    }

    fn launch(&self, kernel: &Kernel, c: &Fenced<bf16>) -> Result<()> {
        let [a, b] = self.inputs.each_ref().map(Fenced::view);
        let gemm = TunedGemm { a, b, c: c.view(), k: SHAPE[2] as i32 };
        // SAFETY: it reaches memory only through tensor maps.
        unsafe { kernel.launch(&self.device, [2, 1, 1], &gemm.args()) }
    }

    fn check(&self, kernel: &Kernel) -> Result<bool> {
        let c = self.poisoned_output();
        self.launch(kernel, &c)?;
        let plain = Vec::from_iter(self.exact.iter().map(|&sum| Bf16.round(sum)));
        Ok(Bf16.judge(&c.read_wide(), &self.exact, &plain).passes())
    }

    fn timeline(&self, kernel: &Kernel) -> Timeline {
        let (is_right, timelines) = capture_timelines(|| self.check(kernel));
        assert!(is_right.unwrap());
        let [timeline] = timelines.try_into().expect("one launch has one timeline");
        println!("{timeline}");
        timeline
    }
}

fn role<'a>(timeline: &'a Timeline, task: &str) -> &'a Role {
    timeline.roles.iter().find(|role| role.task == task).expect(task)
}

/// How often, and for how many cycles, the first warp of `task` waits for `barrier`.
fn waits(timeline: &Timeline, task: &str, barrier: &str) -> (usize, u64) {
    let all = role(timeline, task).waits.iter();
    let waits = all.filter(|(site, _)| timeline.sites[*site].barrier == barrier);
    waits.fold((0, 0), |(count, sum), (_, cycles)| (count + 1, sum + cycles.end - cycles.start))
}

fn stages(kernel: &Kernel, arch: Arch) -> u32 {
    kernel.bundle(arch).unwrap().launch.shared_bytes / (2 * 64 * (128 + 256))
}

#[test]
fn the_build_takes_the_tuning_files_winner_or_else_the_first_that_fits() {
    assert_eq!([Arch::Sm90a, Arch::Sm100a].map(|arch| stages(TunedGemm::kernel(), arch)), [3, 2]);
}

fn tuning_checks_and_ranks_the_candidates(target: Target) {
    let product = Product::new(target);
    let (device, c) = (&product.device, product.poisoned_output());
    // The check fails the deepest pipeline, which therefore must not win.
    let check = |kernel: &Kernel| Ok(product.check(kernel)? && stages(kernel, device.arch()) != 4);
    let tuning = tune(device, TunedGemm::candidates(), check, |it| product.launch(it, &c)).unwrap();
    let table = tuning.to_string();
    println!("{table}");
    assert!(table.contains("4  dropped: its results are wrong"));
    assert!(table.contains("8  dropped: the kernel needs 393"));
    assert_eq!(table.contains("1  dropped: "), device.arch() == Arch::Sm90a);
    assert_eq!(table.contains("estimated"), device.is_simulator());
    let plausible: &[_] = if device.is_simulator() { &["3"] } else { &["2", "3"] };
    assert!(plausible.contains(&tuning.winner()));
}

/// On a GPU it leaves the trace in the folder for temporary files.
fn an_instrumented_build_records_each_wait(target: Target) {
    let product = Product::new(target);
    assert!(product.check(&INSTRUMENTED).unwrap(), "with nowhere to record");
    let timeline = product.timeline(&INSTRUMENTED);
    assert_eq!(timeline.measured_on.is_some(), target == Target::Gpu);
    assert_eq!(timeline.roles.len(), 3);
    assert!(timeline.roles.iter().all(|role| !role.is_cut_short));
    assert_eq!(waits(&timeline, "load", "tiles.empty").0, STEPS);
    assert_eq!(waits(&timeline, "multiply", "tiles.full").0, STEPS);
    // Even Blackwell's tensor core needs 512 cycles for a step, and the loads then wait for it.
    assert!(timeline.cycles() > 512 * STEPS as u64);
    assert!(waits(&timeline, "load", "tiles.empty").1 > 256 * (STEPS as u64 - 4) / 2);
    if target == Target::Gpu {
        let path = env::temp_dir().join("instrumented_gemm.json");
        fs::write(&path, timeline.to_trace()).unwrap();
        println!("written to {}", path.display());
    }
}

#[test]
fn the_model_finds_what_bounds_a_gemm() {
    // A step multiplies 128 x 256 x 64 at 4096 operations a cycle on Hopper, with 8 gaps of 13 cycles.
    // Blackwell, twice as fast, waits for the step's 48 KiB at 64 bytes a cycle.
    for (arch, tensor_cycles, step) in [(Arch::Sm90a, 1024, 1128.0), (Arch::Sm100a, 512, 768.0)] {
        let product = Product::new(Target::Simulated(arch));
        let mut timelines = Vec::new();
        let estimate = |kernel: &Kernel| {
            timelines.push((stages(kernel, arch), product.timeline(kernel)));
            Ok(false)
        };
        let refusal = tune(&product.device, TunedGemm::candidates(), estimate, |_| Ok(()));
        assert!(refusal.unwrap_err().to_string().contains("none is left"));
        timelines.sort_by_key(|(stages, _)| *stages);

        let period = |timeline| role(timeline, "multiply").cycles_per_step().unwrap();
        let periods = Vec::from_iter(timelines.iter().map(|(_, timeline)| period(timeline)));
        assert!(periods[0] > 1.2 * step && periods.last() == Some(&step), "{periods:?}");
        for (_, timeline) in &timelines {
            let busy = timeline.units["tensor core"].iter().map(|it| it.end - it.start);
            assert_eq!(busy.sum::<u64>(), tensor_cycles * STEPS as u64);
            assert_eq!(waits(timeline, "multiply", "tiles.full").0, STEPS);
            assert!(timeline.sites.iter().all(|site| site.location.contains("_gemm.rs:")));
        }
    }
}

/// The estimate for five warps, of which the first and the last share a quarter. The last runs
/// `last`, and the others `rest`, 256 times over.
fn estimate_ptx(rest: &str, last: &str) -> [u64; 2] {
    let [rest, last] = [rest, last].map(|instruction| instruction.repeat(256));
    let ptx = format!(
        ".version 8.8\n.target sm_90a\n.address_size 64\n.visible .entry k() {{
        .reg .b32 %t; .reg .f32 %x, %y; .reg .pred %is_last;
        mov.u32 %t, %tid.x; mov.f32 %x, 0f3f800000; setp.ge.u32 %is_last, %t, 128;
        @%is_last bra last; {rest} ret; last: {last} ret; }}"
    );
    let kernel = Kernel::from(Bundle::new("k", Arch::Sm90a, vec![], LaunchShape::new(160, 0), ptx));
    let device = Device::simulator(Arch::Sm90a);
    // SAFETY: it touches no memory.
    let (outcome, timelines) = capture_timelines(|| unsafe { kernel.launch(&device, [1; 3], &[]) });
    outcome.unwrap();
    // Rounded to cycles an instruction, which hides the few cycles of the prologue.
    [0, 1].map(|role| (timelines[0].roles[role].cycles.end + 128) / 256)
}

#[test]
fn the_warps_of_a_quarter_share_its_pipes_fairly() {
    let (exp, product) = ("ex2.approx.ftz.f32 %y, %x;", "mul.f32 %y, %x, %x;");
    assert_eq!(estimate_ptx(exp, ""), [8, 0]);
    assert_eq!(estimate_ptx(exp, exp), [16, 16]);
    assert_eq!(estimate_ptx(exp, product), [8, 1]);
    assert_eq!(estimate_ptx(product, product), [2, 2]);
    assert_eq!(estimate_ptx("mul.f32 %x, %x, %x;", ""), [4, 0]);
}
