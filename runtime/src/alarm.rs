//! Words in host memory through which a kernel complains about an argument, with no trap and no wait.

use std::iter;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tlx_abi::Dtype;

use crate::device::Backend;
use crate::recording::{Step, recorder};
use crate::{Device, Error, Result, Rule, SimulationErrorKind, Tensor};

/// What a kernel has left in an alarm, as `(1 + argument) << 40 | kind << 32 | number`.
#[derive(Clone, Copy, Debug)]
pub struct Complaint {
    /// The index of the argument's name.
    pub argument: usize,
    /// Which of the faults that the argument may have it is.
    pub kind: u8,
    /// An index or a length, for the message.
    pub number: u32,
}

/// The alarms of one GPU or simulated card.
#[derive(Default)]
pub(crate) struct Alarms(Mutex<Vec<Alarm>>);

struct Alarm {
    function: String,
    arguments: Vec<String>,
    explain: fn(Complaint) -> String,
    word: Word,
}

enum Word {
    /// With the address at which the GPU finds it.
    Pinned(&'static AtomicU64, u64),
    Simulated(Box<AtomicU64>),
}

impl Device {
    /// The word to which kernels raise a [`Complaint`] about one of the `arguments` of `function`,
    /// with `atomic_max`. `explain` gives its reason. The same names give the same word, which lasts
    /// as long as the device, so a CUDA graph may hold it.
    #[doc(hidden)]
    pub fn alarm(
        &self,
        function: &str,
        arguments: &[&str],
        explain: fn(Complaint) -> String,
    ) -> Result<Tensor<'_, i64>> {
        let mut alarms = self.alarms();
        let is_known = |alarm: &&Alarm| alarm.function == function && alarm.arguments == arguments;
        let address = match alarms.iter().find(is_known) {
            Some(alarm) => alarm.word.address(),
            None => {
                let word = Word::new(self.backend())?;
                let arguments = arguments.iter().map(|&name| name.into()).collect();
                let alarm = Alarm { function: function.into(), arguments, explain, word };
                alarms.push_mut(alarm).word.address()
            }
        };
        Ok(Tensor::flat(self.foreign_place(), Dtype::I64, address, 1))
    }

    /// Reports a complaint that a kernel has made by now, and forgets it. It does not wait.
    #[doc(hidden)]
    pub fn check_alarms(&self) -> Result<()> {
        if recorder::is_on() {
            return recorder::add(self, iter::empty(), Step::CheckAlarms);
        }
        self.alarms().iter().find_map(Alarm::take).map_or(Ok(()), Err)
    }

    /// Enqueues `pass`, and then the `guard` that may complain about its arguments.
    ///
    /// Sequences that overlap race for their rows. As on a card, the simulator then blames the argument.
    #[doc(hidden)]
    pub fn guarded(
        &self,
        pass: impl FnOnce() -> Result<()>,
        guard: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if recorder::is_on() {
            let (pass, guard) = (recorder::apart(pass)?, recorder::apart(guard)?);
            return recorder::add(self, iter::empty(), Step::Guarded { pass, guard });
        }
        let outcome = pass();
        if outcome.as_ref().is_err_and(|error| !is_race(error)) {
            return outcome;
        }
        guard()?;
        outcome.or_else(|race| if self.is_alarmed() { Ok(()) } else { Err(race) })
    }

    /// Enqueues `work`, unless a complaint is waiting to be reported.
    #[doc(hidden)]
    pub fn unless_alarmed(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        if recorder::is_on() {
            return recorder::add(self, iter::empty(), Step::UnlessAlarmed(recorder::apart(work)?));
        }
        if self.is_alarmed() { Ok(()) } else { work() }
    }

    /// Whether `tensor` is one of those that [`Device::alarm`] gives.
    pub(crate) fn is_alarm(&self, tensor: &Tensor) -> bool {
        self.alarms().iter().any(|alarm| alarm.word.address() == tensor.address())
    }

    fn is_alarmed(&self) -> bool {
        self.alarms().iter().any(|alarm| alarm.word.get().load(Ordering::Relaxed) != 0)
    }

    fn alarms(&self) -> MutexGuard<'_, Vec<Alarm>> {
        let alarms = match self.backend() {
            Backend::Cuda(stream) => &stream.gpu.alarms,
            Backend::Simulator(simulator) => &simulator.alarms,
        };
        alarms.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn is_race(error: &Error) -> bool {
    use SimulationErrorKind::Rule as Broken;

    matches!(error, Error::Simulation(it) if matches!(it.kind(), Broken(Rule::Race | Rule::RedundantStore)))
}

impl Alarm {
    fn take(&self) -> Option<Error> {
        let word = self.word.get();
        // A kernel's atomic is not atomic towards the host, so a silent alarm is never written.
        let bits = (word.load(Ordering::Relaxed) != 0).then(|| word.swap(0, Ordering::Relaxed))?;
        let argument = ((bits >> 40) as usize).checked_sub(1)?;
        let complaint = Complaint { argument, kind: (bits >> 32) as u8, number: bits as u32 };
        Some(Error::EarlierArgument {
            function: self.function.clone(),
            name: self.arguments[argument].clone(),
            reason: (self.explain)(complaint),
        })
    }
}

impl Word {
    fn new(backend: &Backend) -> Result<Self> {
        Ok(match backend {
            Backend::Cuda(stream) => {
                let (word, address) = stream.gpu.pinned_word()?;
                Self::Pinned(word, address)
            }
            Backend::Simulator(_) => Self::Simulated(Box::default()),
        })
    }

    fn get(&self) -> &AtomicU64 {
        match self {
            Self::Pinned(word, _) => word,
            Self::Simulated(word) => word,
        }
    }

    fn address(&self) -> u64 {
        match self {
            Self::Pinned(_, address) => *address,
            Self::Simulated(word) => word.as_ptr().expose_provenance() as u64,
        }
    }
}
