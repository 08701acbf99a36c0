//! Where a test runs.

use tlx_runtime::{Arch, Device, Rule, SimulatorOptions};

/// A simulated card, or this machine's GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Simulated(Arch),
    Gpu,
}

impl Target {
    /// The device, with the simulator's default schedule and size.
    pub fn device(self) -> Device {
        self.device_with(0, SimulatorOptions::default().resident_ctas)
    }

    /// The device. A GPU keeps its own schedule and number of multiprocessors.
    pub fn device_with(self, seed: u64, sm_count: u32) -> Device {
        let mut options = SimulatorOptions::default();
        (options.seed, options.resident_ctas) = (seed, sm_count);
        self.open(options)
    }

    /// The device. On the simulator, kernels may break these rules.
    pub fn device_allowing(self, rules: &[Rule]) -> Device {
        self.open(rules.iter().copied().fold(SimulatorOptions::default(), SimulatorOptions::allow))
    }

    fn open(self, options: SimulatorOptions) -> Device {
        match self {
            Target::Simulated(arch) => Device::simulator_with(arch, options),
            Target::Gpu => Device::cuda(0).unwrap_or_else(|error| panic!("{error}")),
        }
    }
}

/// Makes tests of functions that take a [`Target`]: one for each simulated card, and an ignored one
/// for the GPU. The latter is called `gpu`, or `gpu_sm_90a` or `gpu_sm_100a` if the list starts with
/// that architecture and a colon, which confines its tests to one kind of card.
#[macro_export]
macro_rules! on_each_target {
    (sm_90a: $($name:ident),* $(,)?) => {
        $($crate::on_each_target!(@ $name, gpu_sm_90a, sm_90a Sm90a);)*
    };
    (sm_100a: $($name:ident),* $(,)?) => {
        $($crate::on_each_target!(@ $name, gpu_sm_100a, sm_100a Sm100a);)*
    };
    ($($name:ident),* $(,)?) => {
        $($crate::on_each_target!(@ $name, gpu, sm_90a Sm90a, sm_100a Sm100a);)*
    };
    (@ $name:ident, $gpu:ident, $($test:ident $arch:ident),*) => {
        mod $name {
            $(
                #[test]
                fn $test() {
                    super::$name($crate::Target::Simulated(::tlx_runtime::Arch::$arch));
                }
            )*

            #[test]
            #[ignore = "needs a GPU"]
            fn $gpu() {
                super::$name($crate::Target::Gpu);
            }
        }
    };
}
