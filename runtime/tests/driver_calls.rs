//! What the CUDA backend asks of the driver, seen through a mock of it.

mod common;

use std::ffi::{CStr, c_char};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, ptr, thread};

use common::message;
use libloading::Library;
use tlx_runtime::abi::log::{Entry, Kind};
use tlx_runtime::abi::{Param, ParamKind, tuning};
use tlx_runtime::{Arch, Buffer, Bundle, Device, Dtype, Error, Kernel};
use tlx_runtime::{Candidate, Order, Recording, capture_timelines, tune};

/// Once the mock is in the process under the driver's name, the loader looks no further.
fn mock() -> &'static Library {
    static MOCK: OnceLock<Library> = OnceLock::new();
    MOCK.get_or_init(|| {
        let folder = tempfile::tempdir().unwrap();
        let library = folder.path().join("libcuda.so");
        let built = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
            .args(["--edition=2024", "--crate-type=cdylib", "-Clink-arg=-Wl,-soname,libcuda.so"])
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mock_driver/libcuda.rs"))
            .arg("-o")
            .arg(&library)
            .status();
        assert!(built.unwrap().success());
        // SAFETY: the mock has no initialisers.
        unsafe { Library::new(&library) }.unwrap()
    })
}

fn gpu(ordinal: usize) -> Result<Device, Error> {
    mock();
    Device::cuda(ordinal)
}

/// Calls a function of the mock that takes one word.
fn call<T>(name: &str, argument: T) {
    // SAFETY: each caller passes what its function takes.
    let status = unsafe { mock().get::<unsafe extern "C" fn(T) -> u32>(name).unwrap()(argument) };
    assert_eq!(status, 0);
}

/// This thread's calls since the last look.
fn calls() -> Vec<String> {
    let mut text: *const c_char = ptr::null();
    call("mockTakeLog", &raw mut text);
    // SAFETY: the mock has leaked a C string.
    unsafe { CStr::from_ptr(text) }.to_str().unwrap().lines().map(String::from).collect()
}

/// A bundle that no other test loads. Equal ones would share their code on a GPU.
fn own(mut bundle: Bundle) -> Bundle {
    bundle.ptx += &format!("// {}\n", thread::current().name().unwrap());
    bundle
}

fn launch_axpy(kernel: &Kernel, device: &Device, x: &Buffer<f32>) -> Result<(), Error> {
    let args = [
        ("n", 7.into()),
        ("a", 2f32.into()),
        ("y", x.flat().into()),
        ("x", tlx_runtime::Arg::NULL),
    ];
    // SAFETY: the mock runs nothing.
    unsafe { kernel.launch(device, [4, 2, 1], &args) }
}

#[test]
fn a_gpu_describes_itself_or_says_why_it_is_of_no_use() {
    let device = gpu(0).unwrap();
    assert_eq!(
        (device.arch(), device.sm_count(), device.is_simulator()),
        (Arch::Sm90a, 132, false)
    );
    assert_eq!(device.memory_bandwidth(), Some(3_352_320_000_000));
    assert_eq!(device.to_string(), "GPU 0 (H100)");
    assert_eq!(
        message(gpu(2)),
        "A100 has compute capability 8.0, which tlx does not build for; use an H100, H200, B200 or \
         B300, or the simulator"
    );
    assert!(matches!(gpu(4), Err(Error::NoGpu(_))));
}

#[test]
fn an_unfit_driver_is_named_with_the_cure() {
    if !common::in_child_process("an_unfit_driver_is_named_with_the_cure", &[]) {
        return;
    }
    let (stub_library, no_device) = (34u32, 100u32);
    for (status, version, says) in [
        (stub_library, 13_000, "is the toolkit's stub; take `stubs` off LD_LIBRARY_PATH"),
        (no_device, 13_000, "(CUDA_ERROR_NO_DEVICE); see what `nvidia-smi` says"),
        (0, 11_080, "the driver is for CUDA 11.8; upgrade it to release 580 or later"),
    ] {
        call("mockFailToStart", status);
        call("mockSetVersion", version);
        let found = message(gpu(0));
        assert!(found.ends_with(&format!("{says}, or use the simulator")), "{found}");
    }

    // This one refuses cubins, but may compile their PTX.
    call("mockSetVersion", 12_090);
    let device = gpu(0).unwrap();
    let y = Buffer::zeros(&device, 7).unwrap();
    let mut bundle = common::axpy(Arch::Sm90a);
    bundle.cubin = Some(b"\x7fELF\0".to_vec());
    launch_axpy(&bundle.clone().into(), &device, &y).unwrap();
    assert_eq!(calls()[0], "load ptx gpu=0");
    bundle.ptx = "too new".into();
    let found = message(launch_axpy(&bundle.into(), &device, &y));
    assert!(found.contains("with a driver for CUDA 12.9; upgrade to driver 580"), "{found}");
}

#[test]
fn buffers_are_zeroed_copied_and_freed_on_their_stream() {
    // SAFETY: the mock takes any stream.
    let device = unsafe { gpu(0).unwrap().on_stream(ptr::without_provenance_mut(77)) };
    let mut buffer = Buffer::<i32>::zeros(&device, 3).unwrap();
    assert_eq!(buffer.to_vec().unwrap(), [0; 3]);
    buffer.copy_from_slice(&[1, -2, 3]).unwrap();
    assert_eq!(buffer.to_vec().unwrap(), [1, -2, 3]);
    calls();
    drop(buffer);
    assert_eq!(calls(), ["free stream=77"]);
    assert!(Buffer::<u8>::from_slice(&device, &[]).unwrap().to_vec().unwrap().is_empty());
}

#[test]
fn a_kernel_is_loaded_once_and_launched_without_waiting() {
    let device = gpu(0).unwrap();
    let kernel = Kernel::from(own(common::axpy(Arch::Sm90a)));
    let y = Buffer::zeros(&device, 7).unwrap();
    let launch = |stream| {
        let y = y.flat().address();
        format!("launch [4, 2, 1] [64, 1, 1] 0 stream={stream} []: 0 {y:x} 40000000 7")
    };
    launch_axpy(&kernel, &device, &y).unwrap();
    assert_eq!(calls(), ["load ptx gpu=0", "attribute 8=0", &launch(0)]);
    // SAFETY: the mock takes any stream.
    let side = unsafe { gpu(0).unwrap().on_stream(ptr::without_provenance_mut(5)) };
    launch_axpy(&kernel, &side, &y).unwrap();
    assert_eq!(calls(), [launch(5)]);
}

#[test]
fn the_cubin_is_preferred_and_a_cluster_is_declared() {
    let device = gpu(0).unwrap();
    let mut bundle = common::axpy(Arch::Sm90a);
    bundle.cubin = Some(b"\x7fELF\0".to_vec());
    bundle.launch.cluster = [2, 1, 1];
    bundle.launch.shared_bytes = 200_000;
    launch_axpy(&bundle.into(), &device, &Buffer::zeros(&device, 7).unwrap()).unwrap();
    let launch = "launch [4, 2, 1] [64, 1, 1] 200000 stream=0 [[4, 0, 2, 1, 1]]: ";
    assert_eq!(calls()[..3], ["load cubin gpu=0", "attribute 8=200000", launch]);
}

#[test]
fn bad_ptx_is_refused_with_the_drivers_log() {
    let device = gpu(0).unwrap();
    let mut bundle = common::axpy(Arch::Sm90a);
    bundle.ptx = "nonsense".into();
    assert_eq!(
        message(launch_axpy(&bundle.into(), &device, &Buffer::zeros(&device, 7).unwrap())),
        "cannot load `axpy`: mock error (CUDA_ERROR_INVALID_PTX), with a driver for CUDA 13.0\n\
         line 1: syntax"
    );
}

#[test]
fn tensor_maps_go_innermost_first_and_small_ones_lose_a_bit() {
    let device = gpu(0).unwrap();
    let [small, large] = [20 * 40, 1025 * 64].map(|n| Buffer::<f32>::zeros(&device, n).unwrap());
    let from = small.view(&[20, 40]).unwrap().slice(1, 4..37).unwrap();
    let to = large.view(&[1025, 64]).unwrap();
    let kernel = Kernel::from(own(common::copy_tiles(Arch::Sm90a)));
    // SAFETY: the mock runs nothing.
    unsafe { kernel.launch(&device, [1; 3], &[("from", from.into()), ("to", to.into())]) }.unwrap();
    let (from, to) = (small.flat().address() + 16, to.address());
    assert_eq!(
        calls()[2..],
        [
            "map type=7 [33, 20] strides=[160] box=[16, 8] swizzle=2",
            "map type=7 [64, 1025] strides=[256] box=[16, 8] swizzle=2",
            &format!(
                "launch [1, 1, 1] [1, 1, 1] 520 stream=0 []: [{from:x}, dfffff] [{to:x}, ffffff]"
            ),
        ]
    );
}

#[test]
fn a_replay_only_moves_its_maps_and_follows_the_stream() {
    let device = gpu(0).unwrap();
    let buffers = [(); 3].map(|()| Buffer::<f32>::zeros(&device, 16 * 16).unwrap());
    let [a, b, c] = buffers.each_ref().map(|buffer| buffer.view(&[16, 16]).unwrap().untyped());
    let kernel = Kernel::from(own(common::copy_tiles(Arch::Sm90a)));
    let recording = Recording::of(&device, || {
        let [from, to] = [a, b].map(Recording::operand);
        let args = [("from", from.slice(0, 8..16)?.into()), ("to", to.into()), ("new", 1.into())];
        // SAFETY: the mock runs nothing.
        unsafe { kernel.launch_with_declared(&device, [1; 3], Order::Overlapping, &args) }
    });
    let recording = recording.unwrap();
    assert_eq!(calls(), [""; 0]);
    // SAFETY: the tensors have one layout, and the mock takes any stream.
    unsafe {
        recording.replay(&device, &[a, b], None).unwrap();
        calls();
        recording
            .replay(&device.on_stream(ptr::without_provenance_mut(77)), &[c, b], None)
            .unwrap();
    }
    let (from, to) = (c.address() + 8 * 16 * 4, b.address());
    let launch = "launch [1, 1, 1] [1, 1, 1] 520 stream=77 [[6, 0, 1, 0, 0]]";
    let expected =
        [format!("move map to {from:x}"), format!("{launch}: [{from:x}, dfffff] [{to:x}, dfffff]")];
    assert_eq!(calls(), expected);
}

#[test]
fn no_driver_is_trusted_with_that_bit_up_to_256_kib() {
    if !common::in_child_process("no_driver_is_trusted_with_that_bit_up_to_256_kib", &[]) {
        return;
    }
    call("mockSetVersion", 13_030);
    let device = gpu(0).unwrap();
    let buffer = Buffer::<f32>::zeros(&device, 1024 * 64).unwrap();
    let mut bundle = common::copy_tiles(Arch::Sm90a);
    let ParamKind::TensorMap(tile) = &mut bundle.params[1].kind else { panic!() };
    (tile.ragged, tile.extents) = (true, vec![1, 1, 1, 8, 16]);
    let from = buffer.view(&[1024, 64]).unwrap().slice(0, 0..20).unwrap();
    let args = [("from", from.into()), ("to", buffer.view(&[1, 1, 1024, 64]).unwrap().into())];
    // SAFETY: the mock runs nothing.
    unsafe { Kernel::from(bundle).launch(&device, [1; 3], &args) }.unwrap();
    assert_eq!(calls().last().unwrap().matches(", dfffff]").count(), 2);
}

#[test]
fn equal_kernels_are_loaded_once() {
    let device = gpu(0).unwrap();
    let (y, mut bundle) = (Buffer::zeros(&device, 7).unwrap(), own(common::axpy(Arch::Sm90a)));
    bundle.params.push(Param::new("watchdog", ParamKind::Watchdog));
    let loads = |bundle: &Bundle| {
        (0..3000).for_each(|_| launch_axpy(&bundle.clone().into(), &device, &y).unwrap());
        let calls = calls();
        ["load", "pin"].map(|verb| calls.iter().filter(|call| call.starts_with(verb)).count())
    };
    assert_eq!(loads(&bundle), [1, 1]);
    bundle.launch.shared_bytes = 16;
    assert_eq!(loads(&bundle), [1, 1]);
}

#[test]
fn a_debug_kernel_can_first_be_launched_into_a_graph() {
    let device = gpu(0).unwrap();
    let (y, mut bundle) = (Buffer::zeros(&device, 7).unwrap(), own(common::axpy(Arch::Sm90a)));
    bundle.params.push(Param::new("watchdog", ParamKind::Watchdog));
    call("mockCapture", true);
    launch_axpy(&bundle.into(), &device, &y).unwrap();
    assert!(calls().iter().any(|call| call.starts_with("pin")));
    let (global, mut mode) = (0, 0u32);
    call("cuThreadExchangeStreamCaptureMode", &raw mut mode);
    assert_eq!(mode, global);
}

#[test]
fn a_stream_of_another_context_is_refused() {
    let device = gpu(0).unwrap();
    let (y, kernel) = (Buffer::zeros(&device, 7).unwrap(), own(common::axpy(Arch::Sm90a)).into());
    // SAFETY: the mock takes any stream.
    let on = |stream| unsafe { device.on_stream(ptr::without_provenance_mut(stream)) };
    let is_refused = |stream, cause: &str| {
        let device = on(stream);
        let allocated = Buffer::<u8>::zeros(&device, 1).map(drop);
        let launched = launch_axpy(&kernel, &device, &y);
        let all = [allocated, launched, device.zero(y.flat()), device.synchronize()];
        all.into_iter().all(|outcome| message(outcome).contains(cause))
    };
    let (other_gpus, green) = (2usize, 5usize);
    assert!(is_refused(2, "CU_STREAM_PER_THREAD"));
    assert!(is_refused(100 * (other_gpus - 1), "not of this GPU's primary context"));
    assert!(is_refused(100 * (green - 1), "a green context"));
    call("cuCtxPushCurrent_v2", other_gpus);
    launch_axpy(&kernel, &on(0), &y).unwrap();
    call("cuCtxPushCurrent_v2", green);
    assert!(is_refused(0, "a green context") && is_refused(1, "a green context"));
    // These do not depend on what is current.
    launch_axpy(&kernel, &on(7), &y).unwrap();
    launch_axpy(&kernel, &device, &y).unwrap();
}

#[test]
fn the_threads_own_context_is_restored() {
    let device = gpu(0).unwrap();
    let other_gpus = 3usize;
    call("cuCtxPushCurrent_v2", other_gpus);
    let kernel = Kernel::from(own(common::axpy(Arch::Sm90a)));
    launch_axpy(&kernel, &device, &Buffer::zeros(&device, 7).unwrap()).unwrap();
    assert_eq!(calls()[0], "load ptx gpu=0");
    let mut current = 0usize;
    call("cuCtxGetCurrent", &raw mut current);
    assert_eq!(current, other_gpus);
}

#[test]
fn a_trap_names_the_waits_that_timed_out() {
    // A trap breaks its context for good, so this test has a GPU of its own.
    let device = gpu(1).unwrap();
    let buffer = Buffer::<f32>::zeros(&device, 7).unwrap();
    let axpy = Kernel::from(common::axpy(Arch::Sm90a));
    assert!(message(launch_axpy(&axpy, &gpu(0).unwrap(), &buffer)).contains("not on GPU 0"));

    // SAFETY: the kernel writes only its watchdog.
    unsafe { Kernel::from(common::stall(Arch::Sm90a)).launch(&device, [1; 3], &[]) }.unwrap();
    assert_eq!(calls()[2], "pin bytes=8 flags=2");
    assert_eq!(message(device.synchronize()), common::STALL_MESSAGE);
    assert_eq!(message(buffer.to_vec()), common::STALL_MESSAGE);
    assert_eq!(device.stalled_waits()[0].site.barrier, "k_full");
    assert!(gpu(0).unwrap().stalled_waits().is_empty());
}

#[test]
fn a_kernel_that_prints_is_awaited_and_a_trap_names_its_assertion() {
    let device = gpu(3).unwrap();
    let entry = |kind, text: &str| Entry::new(kind, text.into(), "main".into(), "k.rs:7:5".into());
    let launch = |log: Vec<Entry>, traps: bool| {
        let mut bundle = common::stall(Arch::Sm90a);
        bundle.log = log;
        bundle.ptx = bundle.ptx.replace("trap;", if traps { "trap;" } else { "" });
        // SAFETY: the kernel writes only its watchdog.
        unsafe { Kernel::from(bundle).launch(&device, [1; 3], &[]) }.unwrap();
    };
    let print = Kind::Print { dtype: Dtype::I32, shape: vec![], replicated: false };
    launch(vec![entry(print, "x")], false);
    assert_eq!(calls().last().unwrap(), "synchronize stream=0");

    launch(vec![entry(Kind::Assert, "first"), entry(Kind::Assert, "second")], true);
    let wanted = "an assertion failed in task `main` of `stall` at k.rs:7:5: second";
    assert_eq!(message(device.synchronize()), wanted);
    assert_eq!(device.failed_assertion().unwrap().to_string(), wanted);
}

#[test]
fn tuning_times_the_right_candidates_by_the_gpus_clock() {
    let candidate = |arch, configuration, milliseconds: f32| {
        let mut bundle = common::axpy(arch);
        bundle.ptx += &format!("// takes {milliseconds}\n");
        Candidate::new(arch, configuration, Ok(vec![&*bundle.to_bytes().leak()].leak()))
    };
    let candidates = [
        candidate(Arch::Sm90a, "slow", 2.0),
        Candidate::new(Arch::Sm90a, "huge", Err("it does not fit")),
        candidate(Arch::Sm90a, "wrong", 0.125),
        candidate(Arch::Sm90a, "fast", 0.25),
        candidate(Arch::Sm100a, "foreign", 0.125),
    ];
    let device = gpu(0).unwrap();
    let x = Buffer::zeros(&device, 7).unwrap();
    let check = |kernel: &Kernel| Ok(!kernel.bundle(Arch::Sm90a)?.ptx.contains("takes 0.125"));
    let launch = |kernel: &Kernel| launch_axpy(kernel, &device, &x);
    let found = tune(&device, &candidates, check, launch).unwrap();
    let table = "`axpy` for sm_90a: `fast` wins, with 250.00 us on GPU 0 (H100)
  fast   250.00 us
  slow   2000.00 us
  huge   dropped: it does not fit
  wrong  dropped: its results are wrong";
    assert_eq!(found.to_string(), table);
    assert_eq!(calls().iter().filter(|call| *call == "destroy event").count(), 2 * 9 * 4);
    let refusal = message(tune(&device, &candidates[4..], check, launch));
    assert!(refusal.contains("there is none for sm_90a; build with TLX_TUNE=1"), "{refusal}");

    let file = tempfile::NamedTempFile::new().unwrap();
    for name in ["other", "axpy"] {
        let earlier = tuning::Winner::new(name.into(), Arch::Sm90a, "old".into(), String::new());
        tuning::record(file.path(), &earlier).unwrap();
    }
    found.save(&file).unwrap();
    let winners = tuning::read(file.path()).unwrap().into_iter();
    assert_eq!(Vec::from_iter(winners.map(|it| it.configuration)), ["fast", "old"]);
    std::fs::write(&file, r#"{"version": 2, "winners": {}}"#).unwrap();
    assert!(message(found.save(&file)).contains("it has version 2"));
}

#[test]
fn an_instrumented_build_gets_room_only_while_a_timeline_is_wanted() {
    let device = gpu(0).unwrap();
    let x = Buffer::zeros(&device, 7).unwrap();
    let mut bundle = common::axpy(Arch::Sm90a);
    let plain = Kernel::from(bundle.clone());
    bundle.params.push(Param::new("timeline", ParamKind::Timeline(Vec::new())));
    bundle.ptx += ".param .u64 timeline\n";
    let instrumented = Kernel::from(bundle);
    let is_null = || calls().iter().rfind(|it| it.starts_with("launch")).unwrap().ends_with(" 0");

    launch_axpy(&instrumented, &device, &x).unwrap();
    assert!(is_null());
    let ((), timelines) = capture_timelines(|| {
        [&plain, &instrumented].iter().for_each(|it| launch_axpy(it, &device, &x).unwrap());
    });
    assert!(!is_null());
    let measured = Vec::from_iter(timelines.iter().map(|it| it.measured_on.as_deref()));
    assert_eq!(measured, [Some("GPU 0 (H100)")]);
}
