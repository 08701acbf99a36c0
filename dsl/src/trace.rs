//! The kernel that this thread is recording, and the way out of it when something is refused.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::sync::MutexGuard;
use std::sync::atomic::{AtomicU64, Ordering};

use tlx_ir::{self as ir, Builder, Error, Kernel, Location, Op, Site, Type};

use crate::derivative::Marks;
use crate::frames::Frames;
use crate::names::Names;
use crate::task::{DEFAULT_WARPS, Tasks};

/// The most statements and turns of loops that one kernel runs at build time.
const MAX_STEPS: usize = 2_000_000;
/// The deepest that device functions call each other, which is well short of the stack's end.
const MAX_DEPTH: usize = 100;

thread_local! {
    static CURRENT: RefCell<Option<Trace>> = const { RefCell::new(None) };
}

pub(crate) struct Trace {
    pub id: TraceId,
    pub builder: Builder,
    pub frames: Frames,
    pub names: Names,
    /// The device loops and branches being recorded, outermost first.
    pub control: Vec<Location>,
    /// The argument of the signature that is being declared, and the fields within it.
    pub declaring: Vec<String>,
    pub tasks: Tasks,
    pub marks: Marks,
    steps: usize,
}

impl Trace {
    /// The builder, set to record at `location`.
    pub fn at(&mut self, location: Location) -> &mut Builder {
        self.builder.at(self.frames.site(location));
        &mut self.builder
    }

    pub fn site_id(&mut self, location: Location) -> ir::SiteId {
        self.builder.at(self.frames.site(location))
    }
}

/// Tells one run of a kernel's function from every other.
///
/// It is `Sync` but not `Send`, like a lock's guard. So no static can hold a device value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct TraceId(u64, PhantomData<MutexGuard<'static, ()>>);

impl fmt::Debug for TraceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl TraceId {
    /// Refuses what was kept from another kernel, where its numbers meant something else.
    pub fn check(self) {
        if with(|trace| trace.id) != self {
            let error = Error::new("this uses a value, buffer or barrier of another kernel");
            refuse_at(error.help("make it in the kernel that uses it"), statement());
        }
    }
}

/// An untyped reference to a device value.
#[derive(Clone, Copy, Debug)]
pub struct Handle {
    value: ir::Value,
    trace: TraceId,
}

impl Handle {
    pub(crate) fn new(value: ir::Value) -> Self {
        Self { value, trace: with(|trace| trace.id) }
    }

    pub(crate) fn get(self) -> ir::Value {
        self.trace.check();
        self.value
    }

    pub(crate) fn ty(self) -> Type {
        let value = self.get();
        with(|trace| trace.builder.kernel().types[value])
    }
}

/// Runs the body of a kernel, and returns what it recorded.
#[track_caller]
pub fn trace(name: &str, body: impl FnOnce()) -> Result<Kernel, Error> {
    static TRACES: AtomicU64 = AtomicU64::new(0);
    let location = Location::caller();
    let outer = CURRENT.replace(Some(Trace {
        id: TraceId(TRACES.fetch_add(1, Ordering::Relaxed), PhantomData),
        builder: Builder::new(name, location.into()),
        frames: Frames::new(location),
        names: Names::default(),
        control: Vec::new(),
        declaring: Vec::new(),
        tasks: Tasks::default(),
        marks: Marks::default(),
        steps: 0,
    }));
    let outcome = panic::catch_unwind(AssertUnwindSafe(body));
    let Trace { builder, frames, tasks, .. } = CURRENT.replace(outer).expect("it was set above");
    outcome.map_err(|payload| explain(payload).at(&frames.site(frames.statement())))?;
    builder.finish(tasks.default_warps.unwrap_or(DEFAULT_WARPS))
}

/// Runs `body` and drops the operations that it records, so only its build-time results are of use.
/// Generic code learns so what a user's function does, before it lays out a kernel. TLX has nothing
/// like it.
///
/// ```
/// use tlx::*;
///
/// fn changes_anything(function: impl Fn(Tile<f32>) -> Tile<f32>) -> bool {
///     dry_run(|| {
///         let x = zeros([128]);
///         !function(x).is(x)
///     })
/// }
/// ```
#[track_caller]
pub fn dry_run<R>(body: impl FnOnce() -> R) -> R {
    build(Location::caller(), |builder| Ok(builder.open(&[])));
    let result = body();
    build(Location::caller(), |builder| builder.close(Vec::new()));
    result
}

fn explain(payload: Box<dyn Any + Send>) -> Error {
    if let Some(refusal) = payload.downcast_ref::<Error>() {
        return refusal.clone();
    }
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    let message = formatted.or(payload.downcast_ref::<&str>().copied());
    Error::new(message.unwrap_or("the kernel panicked"))
        .note("this is a panic at build time, when both arms of a device `if` run")
}

/// Gives access to the trace. `access` must not record anything through handles.
#[track_caller]
pub(crate) fn with<R>(access: impl FnOnce(&mut Trace) -> R) -> R {
    let result = CURRENT.with_borrow_mut(|trace| trace.as_mut().map(access));
    result.expect("device operations work only while a `#[tlx::kernel]` function runs")
}

/// Ends the trace with an error. The panic hook does not run, so nothing is printed.
pub(crate) fn refuse_at(error: Error, location: Location) -> ! {
    let site: Site = with(|trace| trace.frames.site(location));
    panic::resume_unwind(Box::new(error.at(&site)))
}

#[track_caller]
pub(crate) fn refuse(error: Error) -> ! {
    refuse_at(error, Location::caller())
}

#[track_caller]
pub(crate) fn accept<T>(result: Result<T, Error>) -> T {
    let location = Location::caller();
    result.unwrap_or_else(|error| refuse_at(error, location))
}

/// Uses the builder at `location`, and ends the trace if it refuses.
pub(crate) fn build<R>(
    location: Location,
    step: impl FnOnce(&mut Builder) -> Result<R, Error>,
) -> R {
    with(|trace| step(trace.at(location))).unwrap_or_else(|error| refuse_at(error, location))
}

/// Records an operation at the caller's line, and returns its results.
#[track_caller]
pub(crate) fn record(op: Op) -> Vec<ir::Value> {
    let location = Location::caller();
    let results = with(|trace| trace.at(location).push(op));
    accept(results)
}

/// Records an operation that has one result.
#[track_caller]
pub(crate) fn compute(op: Op) -> Handle {
    Handle::new(record(op)[0])
}

/// Where the statement that is running starts.
pub(crate) fn statement() -> Location {
    with(|trace| trace.frames.statement())
}

/// Device functions also run outside kernels, on build-time values; then nothing is noted.
pub(crate) fn if_tracing<R>(update: impl FnOnce(&mut Trace) -> R) -> Option<R> {
    CURRENT.with_borrow_mut(|trace| trace.as_mut().map(update))
}

/// Counts a step of the build-time run, to end a loop that records nothing.
pub(crate) fn count_step(location: Location) {
    let steps = if_tracing(|trace| {
        trace.steps += 1;
        trace.steps
    });
    if steps > Some(MAX_STEPS) {
        let error =
            Error::new(format!("the kernel runs more than {MAX_STEPS} steps at build time"));
        let help = "write `val(0)..n` for a loop on the device, or move plain Rust to a function without a tlx attribute";
        refuse_at(error.help(help), location);
    }
}

/// Notes the start of a statement.
#[track_caller]
pub fn mark() {
    let location = Location::caller();
    if_tracing(|trace| trace.frames.mark(location));
    count_step(location);
}

/// Notes the call of a device function, until the result is dropped.
pub fn enter() -> Call {
    if if_tracing(|trace| trace.frames.depth()) == Some(MAX_DEPTH) {
        let error = Error::new(format!("device functions call each other more than {MAX_DEPTH} deep"))
            .help("calls are inlined and both arms of a device `if` run, so only a build-time value can end a recursion");
        // Without its callers, which are all alike.
        refuse_at(error.at(&statement().into()), statement());
    }
    if_tracing(|trace| {
        trace.names.count_call(trace.frames.depth());
        trace.frames.enter();
    });
    Call(())
}

pub struct Call(());

impl Drop for Call {
    fn drop(&mut self) {
        // A panic leaves the frames standing, since they say where it happened.
        if !std::thread::panicking() {
            if_tracing(|trace| trace.frames.leave());
        }
    }
}
