//! Running one test under many schedules.

use std::ops::Range;
use std::{env, thread};

use tlx_abi::Arch;

use crate::{Device, SimulatorOptions};

/// Simulated cards that differ in their seed. See [`Device::schedules`].
#[derive(Debug)]
pub struct Schedules {
    arch: Arch,
    options: SimulatorOptions,
    seeds: Range<u64>,
    running: Option<u64>,
}

impl Device {
    /// A new simulated card for each of `count` schedules.
    ///
    /// If the loop over them panics, the seed is printed. With `TLX_SEED` set to it, there is just
    /// that one card.
    ///
    /// ```
    /// use tlx_runtime::{Arch, Device};
    ///
    /// for device in Device::schedules(Arch::Sm100a, 20) {
    ///     // Launch on `device`, and check the result.
    /// #   assert!(device.is_simulator());
    /// }
    /// ```
    ///
    /// # Panics
    ///
    /// If `count` is 0, which would test nothing, or `TLX_SEED` is set to anything but a number.
    pub fn schedules(arch: Arch, count: u64) -> Schedules {
        assert!(count > 0, "a test needs at least one schedule");
        let replay = env::var("TLX_SEED").ok().filter(|text| !text.is_empty()).map(|text| {
            text.parse::<u32>()
                .unwrap_or_else(|_| panic!("TLX_SEED must be a number, not `{text}`"))
        });
        let seeds = replay.map(u64::from).map_or(0..count, |seed| seed..seed + 1);
        Schedules { arch, options: SimulatorOptions::default(), seeds, running: None }
    }
}

impl Schedules {
    /// Gives each card these options, but for the seed.
    #[must_use]
    pub fn with(mut self, options: SimulatorOptions) -> Self {
        self.options = options;
        self
    }
}

impl Iterator for Schedules {
    type Item = Device;

    fn next(&mut self) -> Option<Device> {
        self.running = self.seeds.next();
        self.options.seed = self.running?;
        Some(Device::simulator_with(self.arch, self.options.clone()))
    }
}

impl Drop for Schedules {
    fn drop(&mut self) {
        if let Some(seed) = self.running.filter(|_| thread::panicking()) {
            eprintln!("note: run with `TLX_SEED={seed}` to replay this schedule alone");
        }
    }
}
