//! The same host code gives the same results on the simulator and on a GPU.

mod common;

use std::{fs, thread};

use common::message;
use rand::prelude::*;
use tlx_runtime::{Arch, Buffer, Device, Dtype, Error, Kernel, SimulationErrorKind, Tensor};

fn random(len: usize, seed: u64) -> Vec<f32> {
    let mut rng = StdRng::seed_from_u64(seed);
    (0..len).map(|_| rng.random_range(-1.0..1.0)).collect()
}

fn launch_axpy(
    kernel: &Kernel,
    device: &Device,
    x: Tensor,
    y: Tensor,
    n: i32,
) -> Result<(), Error> {
    let args = [("x", x.into()), ("y", y.into()), ("a", 1.5f32.into()), ("n", n.into())];
    // SAFETY: only the simulator, which checks every access, is given too large an `n`.
    unsafe { kernel.launch(device, [(n as u32).div_ceil(64), 1, 1], &args) }
}

/// Checks that `kernel` computes `y += a * x` on a slice, and leaves the rest alone.
fn check_axpy(kernel: &Kernel, device: &Device, a: f32, seed: u64) {
    let (x, mut y) = (random(300, seed), random(310, seed + 100));
    let [x_buffer, y_buffer] = [&x, &y].map(|values| Buffer::from_slice(device, values).unwrap());
    let part = y_buffer.flat().slice(0, 3..303).unwrap();
    launch_axpy(kernel, device, x_buffer.flat().untyped(), part.untyped(), 300).unwrap();
    y[3..].iter_mut().zip(x).for_each(|(y, x)| *y = a.mul_add(x, *y));
    assert_eq!(y_buffer.to_vec().unwrap(), y);
}

fn an_embedded_kernel_runs_from_several_threads(device: &Device) {
    let files = Arch::GENERATIONS.iter().map(|&arch| &*common::axpy(arch).to_bytes().leak());
    let kernel = &Kernel::embedded(files.collect::<Vec<_>>().leak());
    thread::scope(|scope| {
        for seed in 0..4 {
            scope.spawn(move || check_axpy(kernel, device, 1.5, seed));
        }
    });
}

fn tensor_maps_follow_strides_and_bounds(device: &Device) {
    let (rows, columns) = (19, 36);
    let source = random(20 * 48, 1);
    let from = Buffer::from_slice(device, &source).unwrap();
    let to = Buffer::from_slice(device, &[f32::NAN; 24 * 40]).unwrap();
    let from_part = from.view(&[20, 48]).unwrap().slice(0, 1..20).unwrap().slice(1, 4..40).unwrap();
    let to_part = to.flat().strided(&[rows, columns], &[40, 1]).unwrap();
    let kernel = Kernel::from(common::copy_tiles(device.arch()));
    let args = [("from", from_part.into()), ("to", to_part.into())];
    // SAFETY: the kernel reaches memory only through its tensor maps.
    unsafe { kernel.launch(device, [3, 3, 1], &args) }.unwrap();
    for (index, found) in to.to_vec().unwrap().into_iter().enumerate() {
        let (row, column) = (index / 40, index % 40);
        let inside = row < rows && column < columns;
        let expected = if inside { source[(row + 1) * 48 + column + 4] } else { f32::NAN };
        assert_eq!(found.to_bits(), expected.to_bits(), "at {row}, {column}");
    }
}

fn an_override_replaces_the_kernel(test: &str, device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let bundle = common::axpy(device.arch());
    let edited = bundle.ptx.replace("ld.param.f32 %f0, [a];", "mov.f32 %f0, 0f40800000;");
    fs::create_dir(folder.path().join(device.arch().name())).unwrap();
    fs::write(folder.path().join(format!("{}/axpy.ptx", device.arch())), edited).unwrap();
    if common::in_child_process(test, &[("TLX_PTX_OVERRIDE", folder.path())]) {
        check_axpy(&bundle.into(), device, 4.0, 0);
        // The folder has no file for this one.
        tensor_maps_follow_strides_and_bounds(device);
    }
}

fn a_trap_names_the_wait(device: &Device) {
    // SAFETY: the kernel writes only its watchdog.
    let launched =
        unsafe { Kernel::from(common::stall(device.arch())).launch(device, [1; 3], &[]) };
    assert_eq!(message(launched.and_then(|()| device.synchronize())), common::STALL_MESSAGE);
}

mod simulator {
    use super::*;

    fn on_each_arch(test: fn(&Device)) {
        Arch::GENERATIONS.iter().for_each(|&arch| test(&Device::simulator(arch)));
    }

    #[test]
    fn threads() {
        on_each_arch(an_embedded_kernel_runs_from_several_threads);
    }

    #[test]
    fn tensor_maps() {
        on_each_arch(tensor_maps_follow_strides_and_bounds);
    }

    #[test]
    fn ptx_override() {
        an_override_replaces_the_kernel(
            "simulator::ptx_override",
            &Device::simulator(Arch::Sm100a),
        );
    }

    #[test]
    fn watchdog() {
        on_each_arch(a_trap_names_the_wait);
    }

    #[test]
    fn host_memory_is_used_in_place_and_within_bounds() {
        let device = Device::simulator(Arch::Sm100a);
        let kernel = Kernel::from(common::axpy(device.arch()));
        let mut host = [1.0f32, 2.0, 3.0, 4.0];
        let address = host.as_mut_ptr().expose_provenance() as u64;
        // SAFETY: `host` is not used again until the launches are over.
        let x =
            unsafe { Tensor::from_raw_parts(&device, Dtype::F32, address, &[3], &[1]) }.unwrap();
        launch_axpy(&kernel, &device, x, x, 3).unwrap();
        let y = Buffer::<f32>::zeros(&device, 4).unwrap();
        let overrun = launch_axpy(&kernel, &device, x, y.flat().untyped(), 4);
        let Err(Error::Simulation(fault)) = overrun else { panic!("found {overrun:?}") };
        assert_eq!(fault.kind(), SimulationErrorKind::Access);
        assert_eq!(host, [2.5, 5.0, 7.5, 4.0]);
    }
}

mod gpu {
    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn threads() {
        an_embedded_kernel_runs_from_several_threads(&Device::cuda(0).unwrap());
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn tensor_maps() {
        tensor_maps_follow_strides_and_bounds(&Device::cuda(0).unwrap());
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn ptx_override() {
        an_override_replaces_the_kernel("gpu::ptx_override", &Device::cuda(0).unwrap());
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn watchdog() {
        // A trap would break the context for the other tests.
        if common::in_child_process("gpu::watchdog", &[]) {
            a_trap_names_the_wait(&Device::cuda(0).unwrap());
        }
    }

    #[test]
    fn a_missing_gpu_is_an_error_value() {
        let Err(error @ Error::NoGpu(_)) = Device::cuda(1000) else { panic!("it is not NoGpu") };
        // SAFETY: NVIDIA's library asks nothing of those who open it.
        let opens = |name| unsafe { libloading::Library::new(name) }.is_ok();
        let no_driver = "the NVIDIA driver (libcuda.so.1) is missing; install release 580 or later, \
                         or use the simulator";
        let has_driver = opens("libcuda.so.1") || opens("libcuda.so");
        assert_eq!(error.to_string() != no_driver, has_driver, "{error}");
    }
}

#[test]
fn an_override_folder_must_exist() {
    let folder = tempfile::tempdir().unwrap();
    let variables = [("TLX_PTX_OVERRIDE", &*folder.path().join("misspelt"))];
    if common::in_child_process("an_override_folder_must_exist", &variables) {
        let device = Device::simulator(Arch::Sm90a);
        let x = Buffer::<f32>::zeros(&device, 1).unwrap();
        let (kernel, x) = (common::axpy(Arch::Sm90a).into(), x.flat().untyped());
        assert!(message(launch_axpy(&kernel, &device, x, x, 1)).contains("misspelt"));
    }
}

#[test]
#[should_panic = "at least one schedule"]
fn a_test_of_no_schedules_is_refused() {
    Device::schedules(Arch::Sm90a, 0);
}
