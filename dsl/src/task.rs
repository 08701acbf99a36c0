//! The grid, and the roles that a CTA's warps take.

use tlx_ir::{Error, Location, Op, Task};

use crate::names::UniqueNames;
use crate::trace::{Handle, build, record, refuse, refuse_at, with};
use crate::{I32, Value};

/// One warpgroup.
pub(crate) const DEFAULT_WARPS: usize = 4;

/// What a trace knows of its tasks.
#[derive(Default)]
pub(crate) struct Tasks {
    pub default_warps: Option<usize>,
    /// The replicas that share the code being traced, if several do.
    pub shared_replicas: Option<usize>,
    /// Whether `ctas_per_cga` has been called, or something has relied on the cluster's size.
    pub cluster_is_settled: bool,
    /// How many descriptors each CTA has in the workspace so far.
    pub descriptors: usize,
    has_started: bool,
    /// The tasks so far, inside `async_tasks`.
    open: Option<Vec<Task>>,
    names: UniqueNames,
}

/// This CTA's index along `axis` of the grid: 0, 1 or 2.
///
/// TLX's `program_id`; `%ctaid` in PTX.
///
/// ```
/// use tlx::*;
///
/// #[tlx::kernel]
/// fn count(out: Ptr<i32>, n: I32) {
///     num_warps(1);
///     for i in (program_id(0)..n).step_by(num_programs(0)) {
///         (out + i).store(i);
///     }
/// }
/// # count().unwrap();
/// ```
#[track_caller]
pub fn program_id(axis: usize) -> I32 {
    Value::of(Op::ProgramId(axis))
}

/// The number of CTAs along `axis` of the grid.
///
/// TLX's `num_programs`; `%nctaid` in PTX. [`program_id`] has an example.
#[track_caller]
pub fn num_programs(axis: usize) -> I32 {
    Value::of(Op::NumPrograms(axis))
}

/// Sets the warps of a kernel that has no [`async_tasks`]. The default is 4.
///
/// TLX's launch option `num_warps`; `.reqntid` in PTX. [`program_id`] has an example.
#[track_caller]
pub fn num_warps(warps: usize) {
    let (earlier, has_tasks) =
        with(|trace| (trace.tasks.default_warps.replace(warps), trace.tasks.has_started));
    if has_tasks {
        refuse(mixed_warp_counts());
    }
    if let Some(earlier) = earlier.filter(|&earlier| earlier != warps) {
        refuse(Error::new(format!("the kernel has been given {earlier} warps already")));
    }
}

fn mixed_warp_counts() -> Error {
    Error::new("`num_warps` is for kernels without `async_tasks`")
        .help("write `async_task(..).warps(n)`")
}

/// Waits until all the warps of this task have come here.
///
/// TLX's `debug_barrier`; `bar.sync` in PTX, or `bar.warp.sync` in a task of one warp.
/// [`fence_gpu`](crate::fence_gpu) has an example.
#[track_caller]
pub fn task_barrier() {
    record(Op::TaskBarrier);
}

/// Ends the kernel with the concurrent tasks that `declare` starts with [`async_task`].
///
/// Before it, a kernel only allocates and computes scalars.
///
/// TLX's `async_tasks(exclusive=True)`; branches on the warp's index in PTX.
///
/// ```
/// use tlx::*;
///
/// #[tlx::kernel]
/// fn roles(out: Ptr<i32>) {
///     async_tasks(|| {
///         async_task("small").warps(1).registers(24).run(|| out.store(0));
///         async_task("copied").replicate(2, |id| (out + 1 + id).store(1));
///         async_task("shared").replicate_shared(2, |id| (out + 3 + id).store(2));
///     });
/// }
/// # roles().unwrap();
/// ```
#[track_caller]
pub fn async_tasks(declare: impl FnOnce()) {
    if with(|trace| std::mem::replace(&mut trace.tasks.has_started, true)) {
        refuse(Error::new("a kernel has only one `async_tasks`").help("start every task in it"));
    }
    if with(|trace| trace.tasks.default_warps.is_some()) {
        refuse(mixed_warp_counts());
    }
    with(|trace| trace.tasks.open = Some(Vec::new()));
    declare();
    record(Op::Tasks(with(|trace| trace.tasks.open.take()).unwrap_or_default()));
}

/// Describes a task, inside [`async_tasks`]. Reports and findings call it `name`.
///
/// TLX's `async_task`. [`async_tasks`] has an example.
#[track_caller]
pub fn async_task(name: &str) -> AsyncTask {
    let (name, location) = (name.to_owned(), Location::caller());
    let (warps, recomputes) = (DEFAULT_WARPS, false);
    AsyncTask { name, warps, registers: None, first_warp: None, recomputes, location }
}

/// A task that has no body yet.
///
/// A body may capture scalars, buffers, barriers and rings, but no tile. It is `Fn`, so it cannot
/// change what it captures.
#[derive(Debug)]
#[must_use = "a task starts with `run`, `replicate` or `replicate_shared`"]
pub struct AsyncTask {
    name: String,
    warps: usize,
    registers: Option<usize>,
    first_warp: Option<usize>,
    recomputes: bool,
    location: Location,
}

impl AsyncTask {
    /// Sets the warps of the task, or of each replica. The default is 4.
    ///
    /// TLX's `num_warps=`. [`async_tasks`] has an example.
    pub fn warps(self, warps: usize) -> Self {
        Self { warps, ..self }
    }

    /// Sets each thread's registers: 24 to 256, in steps of 8. Tasks that ask for none share what
    /// the others leave.
    ///
    /// TLX's `num_regs=`; `setmaxnreg` in PTX. [`async_tasks`] has an example.
    pub fn registers(self, registers: usize) -> Self {
        Self { registers: Some(registers), ..self }
    }

    /// Puts the task's first warp at this index in the CTA, with any replicas after it. The index
    /// decides which of the four warp schedulers runs a warp. Tasks without one start at warp 0.
    ///
    /// TLX's `warp_group_start_id`; a branch on the warp's index in PTX.
    ///
    /// ```
    /// use tlx::*;
    ///
    /// #[tlx::kernel]
    /// fn placed(out: Ptr<i32>) {
    ///     async_tasks(|| {
    ///         async_task("late").warps(1).warp_group_start_id(6).run(|| out.store(1));
    ///         async_task("early").warps(4).run(|| (out + 1).store(2));
    ///     });
    /// }
    /// # placed().unwrap();
    /// ```
    pub fn warp_group_start_id(self, warp: usize) -> Self {
        Self { first_warp: Some(warp), ..self }
    }

    /// If `recomputes`, each thread works out its addresses and indices where it uses them. They are
    /// otherwise lifted out of loops, which is faster until the registers run out.
    ///
    /// TLX has no such option; only the order of instructions in PTX.
    ///
    /// ```
    /// use tlx::*;
    ///
    /// #[tlx::kernel]
    /// fn count(out: Ptr<i32>) {
    ///     let task = async_task("count").recompute_indices(true);
    ///     async_tasks(|| task.run(|| (out + arange(128)).store(arange(128))));
    /// }
    /// # count().unwrap();
    /// ```
    pub fn recompute_indices(self, recomputes: bool) -> Self {
        Self { recomputes, ..self }
    }

    /// Starts the task.
    pub fn run(self, body: impl Fn()) {
        self.trace(1, body);
    }

    /// Starts `count` tasks, each with its own copy of the code and a build-time index.
    ///
    /// TLX's `replicate=`, with `async_task_replica_id` as the argument. [`async_tasks`] has an
    /// example.
    pub fn replicate(self, count: usize, body: impl Fn(usize)) {
        self.check_replicas(count);
        for id in 0..count {
            let skipped = id.saturating_mul(self.warps);
            let first_warp = self.first_warp.map(|first| first.saturating_add(skipped));
            Self { name: format!("{}.{id}", self.name), first_warp, ..self }.trace(1, || body(id));
        }
    }

    /// Starts `count` tasks that run one copy of the code, each with its index on the device. What
    /// the body allocates, it allocates once for all of them.
    ///
    /// TLX has no such form. [`async_tasks`] has an example.
    #[track_caller]
    pub fn replicate_shared(self, count: usize, body: impl Fn(I32)) {
        self.check_replicas(count);
        self.trace(count, || {
            let id = build(self.location, |builder| builder.push(Op::ReplicaId))[0];
            body(Value::new(Handle::new(id)));
        });
    }

    fn check_replicas(&self, count: usize) {
        if !(1..=32).contains(&count) {
            refuse_at(
                Error::new(format!("a task has 1 to 32 replicas, not {count}")),
                self.location,
            );
        }
    }

    fn trace(&self, replicas: usize, body: impl FnOnce()) {
        let Self { ref name, warps, registers, first_warp, recomputes, location } = *self;
        if with(|trace| trace.tasks.open.is_none()) {
            let error = Error::new("this task is outside `async_tasks`");
            refuse_at(error.help("start all tasks in one `async_tasks(|| { .. })`"), location);
        }
        if with(|trace| trace.tasks.open.as_ref().is_some_and(|tasks| tasks.len() == 32)) {
            let error = Error::new("this is task number 33, but a CTA has at most 32 warps");
            refuse_at(error.help("let a task loop over its work"), location);
        }
        build(location, |builder| builder.open_task());
        with(|trace| trace.tasks.shared_replicas = (replicas > 1).then_some(replicas));
        body();
        let body = build(location, |builder| builder.close(Vec::new()));
        with(|trace| {
            let (name, site) = (trace.tasks.names.claim(name), trace.site_id(location));
            let task =
                Task { name, warps, registers, replicas, first_warp, recomputes, body, site };
            trace.tasks.open.get_or_insert_default().push(task);
            trace.tasks.shared_replicas = None;
        });
    }
}
