//! What buffers, barriers and tasks are called, and which lines an operation records.

use tlx::*;

struct Pipes {
    depth: usize,
    k: Ring<Buffers<f16>>,
    ab: Ring<(Buffers<f16>, Buffers<f32>)>,
    done: Barriers,
}

#[tlx::device]
impl Pipes {
    fn new(depth: usize) -> Self {
        Self {
            depth,
            k: Ring::new(tiles(depth), 1),
            ab: Ring::new((local_alloc([8, 8], 2), local_alloc([8, 8], 2)), 1),
            done: alloc_barriers(1, 1),
        }
    }
}

#[tlx::device]
fn tiles(stages: usize) -> Buffers<f16> {
    local_alloc([8, 8], stages)
}

#[tlx::kernel]
fn allocations() {
    let (_row, s, r#loop) =
        (program_id(0), tmem_alloc::<f32>([128, 128], 2), alloc_barriers(1, 1)[0]);
    let p = s.overlay::<f16>([128, 128], 0);
    let _p = if p.stages() == 2 { p.reuse::<f32>([128, 8], 1) } else { s };
    let Pipes { depth, k, ab, done } = {
        let pipes = Pipes::new(3);
        assert_eq!(pipes.k.stages(), pipes.depth);
        pipes
    };
    let [left, right] = [1, 2].map(tiles);
    let _later = Ring::new(left, 1);
    local_alloc::<f32>(right.shape(), depth + k.stages() + ab.stages());
    async_tasks(|| {
        async_task("two words").warps(1).replicate(2, |_| {
            let own = alloc_barriers(1, 1);
            barrier_arrive(own[0]);
        });
        async_task("mma").run(|| barrier_arrive(r#loop));
        async_task("mma").run(|| barrier_arrive(done[0]));
    });
}

#[test]
fn storage_takes_the_names_of_its_variables() {
    let kernel = allocations().unwrap();
    let buffers: Vec<&str> = kernel.buffers.values().map(|buffer| &*buffer.name).collect();
    assert_eq!(buffers.join(" "), "s p _p pipes.k pipes.ab.0 pipes.ab.1 left right buffer");
    let barriers: Vec<&str> = kernel.barriers.values().map(|array| &*array.name).collect();
    assert_eq!(
        barriers.join(" "),
        "loop pipes.k.full pipes.k.empty pipes.ab.full pipes.ab.empty pipes.done \
         _later.full _later.empty own own_2"
    );
    let tasks: Vec<&str> = kernel.tasks().iter().map(|task| &*task.name).collect();
    assert_eq!(tasks, ["two_words.0", "two_words.1", "mma", "mma_2"]);
}

struct Config {
    stages: usize,
}

struct Pipe {
    config: Config,
    a: Buffers<f16>,
    b: Buffers<f16>,
}

#[tlx::device]
fn swapped() -> (Buffers<f16>, usize, Buffers<f16>) {
    let first = tiles(1);
    (tiles(2), stages(), first)
}

fn stages() -> usize {
    3
}

fn plain_pair() -> (Buffers<f16>, Buffers<f16>) {
    (tiles(1), tiles(1))
}

#[test]
fn a_part_that_allocates_nothing_takes_no_name() {
    #[tlx::kernel]
    fn kernel() {
        let Pipe { config, a, b } =
            Pipe { config: Config { stages: 1 }, a: local_alloc([8], 1), b: local_alloc([8], 1) };
        let pipe = Pipe { config: Config { stages: stages() }, b: a.reuse([8], 1), a: b };
        let (_count, _sums) = (stages(), tiles(config.stages + pipe.config.stages));
        let (_later, _, _earlier) = swapped();
        let [_none, _some] = [false, true].map(|is_wanted| is_wanted.then(|| tiles(1)));
        let (_x, _y) = plain_pair();
    }
    let kernel = kernel().unwrap();
    let buffers: Vec<&str> = kernel.buffers.values().map(|buffer| &*buffer.name).collect();
    assert_eq!(buffers.join(" "), "a b pipe.b _sums first _later _some _x_or__y _x_or__y_2");
}

#[tlx::device]
fn inner(ring: Ring) {
    ring.consumer().wait().release(); // innermost
}

#[tlx::device]
fn outer(ring: Ring, n: I32) {
    for _ in 0..n {
        inner(ring); // middle
    }
}

#[tlx::kernel]
fn calls(n: I32) {
    let ring = Ring::signals(1, 1);
    async_tasks(|| {
        async_task("only").run(|| {
            outer(ring, n); // outermost
        });
    });
}

#[test]
fn an_operation_records_its_line_and_its_callers() {
    let kernel = calls().unwrap();
    let wait = kernel.body.walk().into_iter().find(|inst| inst.op.barrier().is_some()).unwrap();
    let site = &kernel.sites[wait.site];
    let comments = [&site.location].into_iter().chain(&site.callers).map(|location| {
        assert_eq!(location.file, file!());
        let line = include_str!("names.rs").lines().nth(location.line as usize - 1).unwrap();
        line.split_once("// ").map_or(line, |(_, comment)| comment)
    });
    assert_eq!(comments.collect::<Vec<_>>(), ["innermost", "middle", "outermost"]);
}
