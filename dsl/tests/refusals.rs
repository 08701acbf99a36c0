//! Mistakes that tracing refuses. Each error must point at the line marked `// here`, and has a
//! snapshot of its whole text.

use std::cell::{Cell, RefCell};
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, Ordering};

use tlx::*;

macro_rules! refusals {
    ($($name:ident $params:tt $body:block => $message:literal;)*) => {$(
        #[test]
        fn $name() {
            #[tlx::kernel]
            fn kernel $params $body
            check(stringify!($name), kernel(), $message);
        }
    )*};
}

fn check(name: &str, result: Result<Kernel, Error>, message: &str) {
    let error = result.expect_err("the kernel should be refused");
    assert!(error.message().contains(message), "{error}");
    let location = error.location().expect("every refusal has a place");
    let line = include_str!("refusals.rs").lines().nth(location.line as usize - 1);
    assert!(location.file == file!() && line.unwrap().ends_with("// here"), "{error}");
    insta::assert_snapshot!(name, format!("{error:#}"), "");
}

#[derive(State)]
struct Steps {
    taken: usize,
}

impl Steps {
    fn take(&mut self) {
        self.taken += 1;
    }
}

#[tlx::device]
fn halve(n: I32, known: Option<usize>) -> Option<I32> {
    let mut half = n;
    if n > 0 {
        half /= known?; // here
    }
    Some(half)
}

#[tlx::device]
fn factorial(n: I32) -> I32 {
    if n > 1 { n * factorial(n - 1) } else { 1 } // here
}

#[tlx::device]
fn when(condition: Bool, action: impl FnOnce()) {
    if condition {
        action(); // here
    }
}

#[tlx::device]
fn repeat(count: I32, body: impl Fn()) {
    for _ in 0..count {
        body();
    }
}

/// A cell that no staged code sees.
#[derive(Clone, Copy)]
struct Slot<'a>(&'a Cell<I32>);

impl Slot<'_> {
    fn put(self, number: I32) {
        self.0.set(number);
    }
}

/// The same, which the kernel does not even make.
#[derive(Default)]
struct Owner(RefCell<Vec<I32>>);

impl Owner {
    fn put(&self, number: I32) {
        self.0.borrow_mut().push(number);
    }
}

#[tlx::device]
fn put_if(condition: Bool, owner: &Owner, number: impl IntoI32) {
    if condition {
        owner.put(number.into_i32()); // here
    }
}

trait Sink: Copy {
    fn take(self, number: I32);
}

#[tlx::device]
impl Sink for Slot<'_> {
    fn take(self, number: I32) {
        self.0.set(number); // here
    }
}

#[tlx::device]
fn offer(sink: impl Sink, number: I32) {
    if number > 0 {
        sink.take(number);
    }
}

#[tlx::device]
fn set_if<T: Copy>(condition: Bool, cell: &Cell<T>, value: T) {
    if condition {
        cell.set(value); // here
    }
}

thread_local! {
    static LAST: Cell<Option<I32>> = const { Cell::new(None) };
}

macro_rules! declare {
    ($name:ident = $value:expr) => {
        let mut $name = $value;
    };
}

macro_rules! assign {
    ($to:ident, $value:expr) => {
        $to = $value
    };
}

refusals! {
    a_build_time_counter(n: I32, out: Ptr<i32>) {
        let mut count = 0;
        for _ in 0..n {
            out.store(count);
            count += 1; // here
        }
    } => "`count` changes at build time (0 to 1)";

    a_build_time_field_behind_a_plain_method(n: I32) {
        let mut steps = Steps { taken: 4 };
        if n > 0 {
            steps.take(); // here
        }
    } => "`steps` changes at build time (4 to 5)";

    a_build_time_change_in_the_else_arm(n: I32, out: Ptr<bool>) {
        let mut flag = false;
        if n > 0 {
            out.store(true);
        } else {
            flag = true; // here
        }
        out.store(flag);
    } => "(false to true)";

    a_build_time_change_in_a_condition(n: I32) {
        let mut steps = Steps { taken: 0 };
        while { steps.take(); n > 0 } {} // here
    } => "`steps` changes at build time";

    a_growing_vector(n: I32) {
        let mut all = vec![n];
        for i in 0..n {
            all.push(i); // here
        }
    } => "(length 1 to length 2)";

    an_option_that_fills(n: I32, out: Ptr<i32>) {
        let mut last: Option<I32> = None;
        for i in 0..n {
            last = Some(i); // here
        }
        out.store(last.unwrap());
    } => "(`None` to `Some`)";

    a_change_of_shape(n: I32) {
        let mut tile = zeros::<f32>([64, 1]);
        for _ in 0..n {
            tile += zeros::<f32>([64, 8]); // here
        }
    } => "(f32[64, 1] to f32[64, 8])";

    a_change_of_buffer(n: I32) {
        let (ping, pong) = (local_alloc::<f32>([8], 1), local_alloc::<f32>([8], 1));
        let mut view = ping[0];
        if n > 0 {
            view = pong[0]; // here
        }
        local_store(view, zeros([8]));
    } => "(`ping` to `pong`)";

    a_descriptor_chosen_on_the_device(n: I32, a: Desc<f32>, b: Desc<f32>) {
        let to = if n > 0 { a } else { b }; // here
        to.store((0,), zeros([8]));
    } => "differ at build time (`a` and `b`)";

    arms_of_different_shapes(n: I32) {
        let _ = if n > 0 { arange(8) } else { arange(16) }; // here
    } => "differ in type (i32[8] and i32[16])";

    an_iterator(n: I32, out: Ptr<i32>) {
        let mut numbers = [1, 2].into_iter();
        for _ in 0..n {
            out.store(numbers.next().unwrap()); // here
        }
    } => "`numbers` may change under device control flow, but is not `State`";

    a_closure_that_mutates(n: I32) {
        let mut total = val(0);
        let mut add = |x: I32| total += x;
        for i in 0..n {
            add(i); // here
        }
    } => "`add` may change what it captures";

    a_closure_that_is_called_once(a: I32, b: I32, out: Ptr<i32>) {
        let mut m = a;
        when(b > a, || m = b);
        out.store(m);
    } => "`action` may change what it captures";

    a_hidden_mutable_reference(n: I32) {
        let mut steps = Steps { taken: 0 };
        let hidden = (&mut steps,);
        for _ in 0..n {
            hidden.0.take(); // here
        }
    } => "`hidden` could hide a change";

    a_cell(n: I32) {
        let count = Cell::new(0);
        for _ in 0..n {
            count.set(count.get() + 1); // here
        }
    } => "`count` could hide a change";

    a_cell_behind_a_reference(a: I32, b: I32) {
        let m = Cell::new(a);
        let m = &m;
        if b > a {
            m.set(b); // here
        }
    } => "`m` could hide a change";

    a_cell_that_is_only_borrowed(a: I32, b: I32) {
        let m = RefCell::new(a);
        if b > a {
            *RefCell::borrow_mut(&m) = b; // here
        }
    } => "`m` could hide a change";

    a_cell_within_a_struct(a: I32, b: I32) {
        let slot = Slot(&Cell::new(a));
        if b > a {
            slot.put(b); // here
        }
    } => "`slot` could hide a change";

    a_struct_that_owns_a_cell(n: I32) {
        let owner = &Owner::default();
        if n > 0 {
            owner.put(n); // here
        }
    } => "`owner` could hide a change";

    a_struct_that_owns_a_cell_in_generic_code(n: I32) {
        put_if(n > 0, &Owner::default(), n);
    } => "`owner` could hide a change";

    a_cell_that_a_closure_captures(a: I32, b: I32) {
        let m = Cell::new(a);
        repeat(a, || m.set(b)); // here
    } => "`m` could hide a change";

    a_cell_behind_a_trait(a: I32, b: I32) {
        offer(Slot(&Cell::new(a)), b);
    } => "`self.0` could hide a change";

    a_cell_in_generic_code(a: I32, b: I32) {
        set_if(b > a, &Cell::new(a), b);
    } => "`cell` could hide a change";

    a_cell_that_a_task_captures(a: I32, b: I32) {
        let m = Cell::new(a);
        async_tasks(|| {
            async_task("only").run(|| {
                if b > a {
                    m.set(b); // here
                }
            });
        });
    } => "`m` could hide a change";

    a_cell_in_an_elementwise_closure(a: I32, b: I32) {
        let m = Cell::new(a);
        let _ = map_elementwise(arange(8), |x| x + m.replace(b)); // here
    } => "`m` could hide a change";

    a_lock(a: I32, b: I32) {
        let m = &Mutex::new(a);
        if b > a {
            *m.lock().unwrap() = b; // here
        }
    } => "`m` could hide a change";

    a_raw_pointer(a: I32, b: I32) {
        let mut m = a;
        let at = &raw mut m;
        if b > a {
            // SAFETY: `m` is alive, and nothing else refers to it.
            unsafe { at.write(b) }; // here
        }
    } => "`at` could hide a change";

    a_thread_local(a: I32, b: I32) {
        if b > a {
            LAST.set(Some(b)); // here
        }
    } => "`LAST` could hide a change";

    a_static_counter(n: I32) {
        static TURNS: AtomicI32 = AtomicI32::new(0);
        for _ in 0..n {
            TURNS.fetch_add(1, Ordering::Relaxed); // here
        }
    } => "`TURNS` could hide a change";

    a_method_on_a_variable_of_a_macro(a: I32, b: I32) {
        declare!(m = a);
        if b > a {
            m.clone_from(&b); // here
        }
    } => "a macro declared it";

    a_variable_that_only_macros_name(a: I32, b: I32) {
        declare!(m = a);
        if b > a {
            assign!(m, b); // here
        }
    } => "a macro declared it";

    a_shadowed_variable_of_a_macro(a: I32, b: I32) {
        let mut m = a;
        macro_rules! set { () => { m.clone_from(&b) }; } // here
        let m = m + 1;
        if m > b {
            set!();
        }
    } => "a `m` that is shadowed";

    a_value_that_escapes_from_a_task(n: I32, out: Ptr<i32>) {
        let last = Cell::new(n);
        async_tasks(|| {
            async_task("first").run(|| last.set(n + 1));
            async_task("second").run(|| out.store(last.get())); // here
        });
    } => "used outside the task or control flow that made it";

    addresses_whose_offsets_widen(data: Ptr<i32>, n: I32) {
        let mut at = data + arange(8);
        for _ in 0..n {
            at += arange(8); // here
        }
    } => "the offsets of `at` change their type (i32[8] to i64[8])";

    a_bitcast_to_another_size(n: I32) {
        let _ = n.bitcast::<u8>(); // here
    } => "i32 and u8 do not have the same number of bits";

    a_clamp_whose_bounds_are_out_of_order(n: I32) {
        let _ = n.clamp(1, 0); // here
    } => "out of order";

    break_in_a_device_branch(n: I32) {
        for i in 0..4 {
            if n > i {
                break; // here
            }
        }
    } => "cannot leave device control flow";

    continue_in_a_device_branch(n: I32) {
        for i in 0..n {
            if i > 2 {
                continue; // here
            }
            task_barrier();
        }
    } => "cannot leave device control flow";

    return_in_a_device_loop(n: I32) {
        let is_done = true;
        while n > 0 {
            if is_done {
                return; // here
            }
        }
    } => "cannot leave device control flow";

    question_mark_in_a_device_branch(n: I32) {
        halve(n, None);
    } => "cannot leave device control flow";

    a_failed_assertion(n: I32) {
        let rows = arange(48).shape()[0];
        if n > 0 {
            assert!(rows.is_multiple_of(64), "{rows} rows do not fill a warpgroup"); // here
        }
    } => "48 rows do not fill a warpgroup";

    a_number_out_of_range(n: I32) {
        let _ = n + (1usize << 31); // here
    } => "2147483648 does not fit in i32";

    a_negative_unsigned_number(n: U32) {
        let _ = n.max(-1); // here
    } => "-1 does not fit in u32";

    a_division_by_zero(n: I32) {
        let _ = n.div_ceil(0); // here
    } => "divides by zero";

    a_step_of_zero(n: I32) {
        for _ in (0..n).step_by(0) {} // here
    } => "a step is positive, not 0";

    shapes_that_disagree() {
        let _ = arange(8) < arange(16); // here
    } => "the shapes [8] and [16] disagree";

    a_missing_axis() {
        let _ = arange(8).expand_dims(2); // here
    } => "cannot gain an axis 2";

    squeezing_a_wide_axis() {
        let _ = arange(8).squeeze(0); // here
    } => "no axis 0 of extent 1";

    a_slice_out_of_bounds() {
        local_alloc::<f32>([8, 8], 1)[0].slice([4, 0], [8, 8]); // here
    } => "does not lie within";

    a_stage_out_of_range() {
        let tiles = local_alloc::<f32>([8], 2);
        let _ = local_load(tiles[2]); // here
    } => "`tiles` has 2 stages, and no stage 2";

    a_tile_that_enters_a_task(out: Ptr<i32>) {
        let offsets = arange(8);
        async_tasks(|| {
            async_task("store").run(|| (out + offsets).store(0)); // here
        });
    } => "a tile cannot enter a task";

    a_task_on_its_own() {
        async_task("lone").run(task_barrier); // here
    } => "outside `async_tasks`";

    a_second_group_of_tasks() {
        async_tasks(|| async_task("first").run(|| {}));
        async_tasks(|| async_task("second").run(|| {})); // here
    } => "only one `async_tasks`";

    no_replicas() {
        async_tasks(|| {
            async_task("none").replicate(0, |_| {}); // here
        });
    } => "1 to 32 replicas, not 0";

    warps_given_both_ways() {
        num_warps(8);
        async_tasks(|| async_task("only").run(|| {})); // here
    } => "`num_warps` is for kernels without";

    a_ring_of_unequal_buffers() {
        Ring::new((local_alloc::<f32>([8], 2), local_alloc::<f32>([8], 3)), 1); // here
    } => "equal stages, not [2, 3]";

    unequal_lanes() {
        Ring::signals(3, 1).lane(0, 2); // here
    } => "3 slots do not make 2 equal lanes";

    a_lane_out_of_range() {
        Ring::signals(4, 1).lane(2, 2); // here
    } => "2 lanes have no lane 2";

    an_empty_tile() {
        let _ = zeros::<f32>([64, 0]); // here
    } => "[64, 0]";

    a_dot_whose_shapes_disagree() {
        let (a, b) = (local_alloc::<f16>([64, 32], 1), local_alloc::<f16>([128, 32], 1));
        let _ = async_dot(a[0], b[0], zeros([64, 128])); // here
    } => "[128, 32]";

    a_store_of_another_shape() {
        local_store(local_alloc::<f32>([64, 32], 1)[0], zeros([32, 64])); // here
    } => "[32, 64]";

    runaway_unrolling(n: I32) {
        for _ in 0..1_000_000 {
            let _ = n + n; // here
        }
    } => "more than 200000 operations";

    a_runaway_loop_that_records_nothing() {
        for _ in 0..u64::MAX {} // here
    } => "more than 2000000 steps";

    a_while_that_never_ends(n: I32) {
        let rows = arange(8).shape()[0];
        while rows > 0 { let _ = n; } // here
    } => "more than 2000000 steps";

    recursion_on_a_device_value(n: I32) {
        let _ = factorial(n);
    } => "more than 100 deep";

    runaway_allocation(to: Desc<f32>) {
        for row in 0..100_000 {
            to.store((row, 0), zeros([1, 32])); // here
        }
    } => "more than 1024 buffers";

    runaway_barriers() {
        alloc_barriers(4096, 1); // here
    } => "more than 1024 barriers";

    runaway_tasks() {
        async_tasks(|| {
            for _ in 0..100_000 {
                async_task("one").warps(1).run(|| {}); // here
            }
        });
    } => "at most 32 warps";
}

#[test]
fn a_value_of_another_kernel() {
    #[tlx::kernel]
    fn kernel(kept: &Cell<Option<I32>>, n: I32) {
        let _ = kept.replace(Some(n)).unwrap_or(n) + 1; // here
    }
    let kept = Cell::new(None);
    kernel(&kept).unwrap();
    check("a_value_of_another_kernel", kernel(&kept), "of another kernel");
}

#[test]
fn an_error_shows_the_source_and_the_calls() {
    #[tlx::kernel]
    fn kernel(n: I32) {
        halve(n, None);
    }
    let error = kernel().unwrap_err();
    assert!(error.to_string().contains(&format!("--> {}", error.location().unwrap())));
    insta::assert_snapshot!(format!("{error:#}"));
}
