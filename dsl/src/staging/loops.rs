//! `for` and `while`. The body of a device loop runs once, between two visits to the loop's head.

use std::marker::PhantomData;

use tlx_ir::{self as ir, Binary, Block, Location, Op};

use super::branch::Condition;
use super::capture::{Capture, Changed};
use super::region::Region;
use crate::operand::Source;
use crate::range::Counter;
use crate::trace::{Handle, build, count_step};
use crate::{DeviceIter, DeviceIterator, DeviceRange, I32, Value};

/// An `Op::Loop` being recorded. It carries its counters, if it has any, and then the variables.
struct Recording {
    region: Region,
    init: Vec<ir::Value>,
    counters: usize,
    head: Block,
}

impl Recording {
    /// Opens the head, and returns the counters there.
    fn start(
        location: Location,
        counters: &[ir::Value],
        captures: &mut [Capture],
    ) -> (Self, Vec<ir::Value>) {
        let region = Region::start(location, captures);
        let init = [counters, &region.entry_values()].concat();
        let recording = Self { region, init, counters: counters.len(), head: Block::default() };
        let counters = recording.open(captures);
        (recording, counters)
    }

    /// Closes the head and opens the body, and returns the counters there.
    fn enter_body(
        &mut self,
        condition: ir::Value,
        counters: &[ir::Value],
        captures: &mut [Capture],
    ) -> Vec<ir::Value> {
        let variables = self.region.current_values(captures);
        self.head = self.region.close([&[condition], counters, &variables].concat());
        self.open(captures)
    }

    fn finish(self, counters: &[ir::Value], captures: &mut [Capture]) {
        let Self { mut region, init, head, .. } = self;
        let body = region.close([counters, &region.current_values(captures)].concat());
        let mut results = region.finish(Op::Loop { init, head, body });
        region.assign(captures, results.split_off(counters.len()));
    }

    fn open(&self, captures: &mut [Capture]) -> Vec<ir::Value> {
        let mut params = self.region.open(&self.init);
        self.region.assign(captures, params.split_off(self.counters));
        params
    }
}

/// What `for` runs over: a build-time iterator, a [`DeviceRange`] or a [`DeviceIter`].
pub trait IntoSteps {
    type Steps;

    #[track_caller]
    fn into_steps(self) -> Self::Steps;
}

/// Starts a `for` loop.
#[track_caller]
pub fn steps<S: IntoSteps>(source: S) -> S::Steps {
    source.into_steps()
}

pub struct Unrolled<I>(I);

impl<I: IntoIterator> IntoSteps for I {
    type Steps = Unrolled<I::IntoIter>;

    fn into_steps(self) -> Self::Steps {
        Unrolled(self.into_iter())
    }
}

impl<I: Iterator> Unrolled<I> {
    #[track_caller]
    pub fn step<const N: usize>(&mut self, _: [Capture; N]) -> Option<I::Item> {
        count_step(Location::caller());
        self.0.next()
    }
}

pub struct Counted {
    location: Location,
    counter: Counter,
    /// The loop and its number, while the body runs.
    body: Option<(Recording, ir::Value)>,
}

impl IntoSteps for DeviceRange {
    type Steps = Counted;

    fn into_steps(self) -> Counted {
        Counted { location: Location::caller(), counter: self.counter(), body: None }
    }
}

impl Counted {
    pub fn step<const N: usize>(&mut self, mut captures: [Capture; N]) -> Option<I32> {
        let (location, Counter { first, step, end, order, has_items }) =
            (self.location, &self.counter);
        let compute = |op| build(location, |builder| builder.push(op))[0];
        let test = |number| compute(Op::Compare(*order, number, end.get()));
        if let Some((recording, number)) = self.body.take() {
            let mut next = vec![compute(Op::Binary(Binary::Add, number, step.get()))];
            next.extend(has_items.map(|_| test(number)));
            recording.finish(&next, &mut captures);
            return None;
        }
        let init = Vec::from_iter([first.get()].into_iter().chain(has_items.map(Value::get)));
        let (mut recording, counters) = Recording::start(location, &init, &mut captures);
        let condition = counters.get(1).copied().unwrap_or_else(|| test(counters[0]));
        let number = recording.enter_body(condition, &counters, &mut captures)[0];
        self.body = Some((recording, number));
        Some(Value::new(Handle::new(number)))
    }
}

pub struct Iterated<I> {
    location: Location,
    cursor: I,
    /// The loop, while the body runs.
    body: Option<Recording>,
}

impl<I: DeviceIterator> IntoSteps for DeviceIter<I> {
    type Steps = Iterated<I>;

    fn into_steps(self) -> Iterated<I> {
        Iterated { location: Location::caller(), cursor: self.0, body: None }
    }
}

impl<I: DeviceIterator> Iterated<I> {
    pub fn step<const N: usize>(&mut self, mut captures: [Capture; N]) -> Option<I::Item> {
        let Self { location, cursor, body } = self;
        if let Some(recording) = body.take() {
            cursor.advance();
            recording.finish(&[], &mut with_cursor(cursor, &mut captures));
            return None;
        }
        let (mut recording, _) =
            Recording::start(*location, &[], &mut with_cursor(cursor, &mut captures));
        let condition = cursor.has_item().get();
        recording.enter_body(condition, &[], &mut with_cursor(cursor, &mut captures));
        *body = Some(recording);
        Some(cursor.item())
    }
}

/// The loop carries its cursor like one more variable.
fn with_cursor<'a>(
    cursor: &'a mut impl DeviceIterator,
    captures: &'a mut [Capture],
) -> Vec<Capture<'a>> {
    let variables = captures.iter_mut().map(Capture::reborrow);
    variables.chain([Changed(cursor).capture("the iterator")]).collect()
}

/// A `while` loop. `C` is inferred from the condition, so it is known before that first runs.
pub struct While<C> {
    location: Location,
    recording: Option<Recording>,
    condition: PhantomData<C>,
}

impl<C: Condition> While<C> {
    #[track_caller]
    pub fn start() -> Self {
        Self { location: Location::caller(), recording: None, condition: PhantomData }
    }

    /// Whether to evaluate the condition.
    pub fn enter_head<const N: usize>(&mut self, mut captures: [Capture; N]) -> bool {
        if let Some(recording) = self.recording.take() {
            recording.finish(&[], &mut captures);
            return false;
        }
        count_step(self.location);
        if C::ON_DEVICE {
            self.recording = Some(Recording::start(self.location, &[], &mut captures).0);
        }
        true
    }

    /// Whether to run the body.
    pub fn enter_body<const N: usize>(&mut self, condition: C, mut captures: [Capture; N]) -> bool {
        match (condition.source(), &mut self.recording) {
            (Source::Device(condition), Some(recording)) => {
                recording.enter_body(condition.get(), &[], &mut captures);
                true
            }
            (known, _) => matches!(known, Source::Int(1)),
        }
    }
}
