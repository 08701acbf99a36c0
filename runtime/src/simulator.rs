//! The simulator backend.

use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, MutexGuard};

use tlx_abi::Arch;
use tlx_sim::{ErrorKind, Memory, Module, Options, encode_tensor_map};

use crate::alarm::Alarms;
use crate::arguments::Value;
use crate::cache::KernelCache;
use crate::kernel::Build;
use crate::lock::ForkSafeMutex;
use crate::log::Legend;
use crate::{Error, Result, Tensor, Timeline, interrupt};

/// One simulated card. Launches and copies take turns, as on one stream.
pub(crate) struct Simulator {
    pub id: u64,
    pub arch: Arch,
    pub options: Options,
    pub alarms: Alarms,
    is_interrupted: Option<fn() -> bool>,
    memory: ForkSafeMutex<Memory>,
    /// Used only while `memory` is held, so that no fork finds it locked.
    modules: KernelCache<Module>,
}

impl Simulator {
    pub fn new(arch: Arch, options: Options, is_interrupted: Option<fn() -> bool>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let (memory, modules) = (ForkSafeMutex::new(Memory::new()), KernelCache::default());
        Self { id, arch, options, alarms: Alarms::default(), is_interrupted, memory, modules }
    }

    fn memory(&self) -> Result<MutexGuard<'_, Memory>> {
        self.memory.lock()
    }

    /// Runs `access` on the card's memory, with `tensor` in it.
    pub fn with_tensor(
        &self,
        tensor: &Tensor,
        access: impl FnOnce(&mut Memory) -> Result<(), tlx_sim::Error>,
    ) -> Result<()> {
        let mut scope = LaunchMemory { memory: self.memory()?, temporaries: Vec::new() };
        if tensor.is_host_memory() {
            scope.map(tensor);
        }
        Ok(access(&mut scope.memory)?)
    }

    /// Runs `build`, with one of `values` for each of its parameters, on `tensors`.
    pub fn launch<'a>(
        &self,
        build: &Build,
        grid: [u32; 3],
        values: &[Value],
        tensors: impl Send + Iterator<Item = &'a Tensor<'a>>,
        is_timed: bool,
    ) -> Result<Option<Timeline>> {
        let bundle = &build.bundle;
        let legend = Legend::of(bundle);
        let mut words = vec![0u32; legend.words()];
        let outcome = interrupt::watch(self.is_interrupted, |stop| {
            let mut scope = LaunchMemory { memory: self.memory()?, temporaries: Vec::new() };
            let module =
                self.modules.get_or_load(build, || Ok(Module::parse(&build.code()?.ptx)?))?;
            tensors.filter(|tensor| tensor.is_host_memory()).for_each(|tensor| scope.map(tensor));
            let watchdog = scope.alloc(size_of_val(&*words))?;
            let params: Vec<_> = values.iter().map(|value| encode(value, watchdog)).collect();
            let params: Vec<_> = params.iter().map(Vec::as_slice).collect();
            let memory = &mut scope.memory;
            let mut options = self.options.clone();
            (options.timing, options.stop) = (options.timing || is_timed, stop.or(options.stop));
            let outcome =
                module.launch(&bundle.name, grid, bundle.launch, &params, memory, &options);
            memory.read(watchdog, bytemuck::cast_slice_mut(&mut words))?;
            Ok(outcome)
        })?;
        legend.print(|at| words[at]);
        match outcome {
            Ok(stats) => Ok(stats.timeline),
            Err(error) if error.kind() == ErrorKind::Trap => {
                let waits = legend.stalled_waits(|at| words[at]);
                let other = if waits.is_empty() { error.into() } else { Error::Timeout(waits) };
                Err(legend.failed_assertion(|at| words[at]).unwrap_or(other))
            }
            Err(error) => Err(error.into()),
        }
    }
}

fn encode(value: &Value, watchdog: u64) -> Vec<u8> {
    match value {
        Value::Scalar(scalar) => scalar.bytes().into(),
        Value::Pointer(address) => address.to_le_bytes().into(),
        Value::TensorMap(map) => encode_tensor_map(map).into(),
        Value::Watchdog => watchdog.to_le_bytes().into(),
    }
}

/// The card's memory, with what one launch adds to it.
struct LaunchMemory<'a> {
    memory: MutexGuard<'a, Memory>,
    temporaries: Vec<u64>,
}

impl LaunchMemory<'_> {
    fn map(&mut self, tensor: &Tensor) {
        let bytes = tensor.byte_range();
        if let Some(start) = NonNull::new(ptr::with_exposed_provenance_mut(bytes.start as usize)) {
            // SAFETY: the caller of `Tensor::from_raw_parts` vouches for these bytes until the
            // launch is over, and the mapping ends with it.
            let address = unsafe { self.memory.map(start, (bytes.end - bytes.start) as usize) };
            self.temporaries.push(address);
        }
    }

    fn alloc(&mut self, bytes: usize) -> Result<u64> {
        let address = self.memory.alloc(bytes)?;
        self.temporaries.push(address);
        Ok(address)
    }
}

impl Drop for LaunchMemory<'_> {
    fn drop(&mut self) {
        for &address in &self.temporaries {
            self.memory.free(address).expect("each temporary is freed once");
        }
    }
}

/// Memory of a simulated card.
pub(crate) struct Allocation {
    simulator: Arc<Simulator>,
    address: u64,
}

impl Allocation {
    pub fn zeroed(simulator: &Arc<Simulator>, bytes: usize) -> Result<Self> {
        let address = simulator.memory()?.alloc(bytes)?;
        Ok(Self { simulator: simulator.clone(), address })
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn write(&self, source: &[u8]) -> Result<()> {
        Ok(self.simulator.memory()?.write(self.address, source)?)
    }

    pub fn read(&self, target: &mut [u8]) -> Result<()> {
        Ok(self.simulator.memory()?.read(self.address, target)?)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Ok(mut memory) = self.simulator.memory() {
            memory.free(self.address).expect("an allocation is freed once");
        }
    }
}
