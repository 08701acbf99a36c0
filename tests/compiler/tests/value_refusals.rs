//! What the language and the compiler say of mistakes with values.

use tlx::MemoryOrder::Relaxed;
use tlx::*;
use tlx_codegen::Arch::{self, Sm90a, Sm100a, Sm100f};
use tlx_codegen::Compiler;

type Body = fn(Ptr<f32>);

#[tlx::kernel]
fn around(body: &Body, data: Ptr<f32>) {
    body(data);
}

/// Compares the refusals of some kernels with a snapshot. Line numbers are left out.
fn assert_refused(name: &str, arch: Arch, bodies: &[Body]) {
    let compiler = Compiler::new().unwrap();
    let refusals = bodies.iter().map(|body| {
        let built = around(body).and_then(|kernel| compiler.compile(name, arch, &kernel));
        let error = built.map(drop).unwrap_err();
        assert_eq!(error.location().map(|location| location.file), Some(file!()), "{error}");
        let text = error.to_string();
        let lines = tlx_compiler_tests::unnumbered(&text).into_iter();
        let lines = lines.take_while(|line| !line.starts_with("note: called from"));
        // The names of registers are LLVM's.
        let lines = lines.map(|line| line.split_once(" %").map_or(line, |(before, _)| before));
        Vec::from_iter(lines).join("\n")
    });
    insta::assert_snapshot!(name, Vec::from_iter(refusals).join("\n\n"), "");
}

fn read<const N: usize>(data: Ptr<f32>, shape: [usize; N]) -> Tile<f32> {
    (data + arange(shape.iter().product()).reshape(shape)).load()
}

fn keep<T: Element>(tile: Tile<T>) {
    device_print("kept", tile);
}

#[test]
fn narrow_floats() {
    let on_hopper: &[Body] = &[
        |p| keep(read(p, [64]).to::<e4m3>().abs()),
        |p| keep(read(p, [64]).to::<e5m2>().reduce_max(0)),
        |_| keep(zeros::<e8m0>([64])),
        |p| keep(read(p, [64]).to::<e2m3>()),
        |p| keep(read(p, [64]).to::<e2m1x2>()),
        |p| keep(read(p, [4, 7]).to::<e2m1x2>()),
        |p| _ = p.load().to::<e2m1x2>(),
        |p| keep(to_mxfp8_block::<e4m3>(read(p, [4, 48])).0),
        |p| keep(to_mxfp8_32x32_block::<e4m3>(read(p, [4, 32])).0),
        |p| keep(stoch_round::<i32>(read(p, [64]), zeros([64]))),
    ];
    assert_refused("narrow_floats", Sm90a, on_hopper);
    let rounding: Body = |p| keep(stoch_round::<bf16>(read(p, [64]), zeros([64])));
    assert_refused("stochastic_rounding", Sm100f, &[rounding]);
}

#[test]
fn shapes() {
    let bodies: &[Body] = &[
        |p| keep(read(p, [8, 6]).reshape([7, 7])),
        |p| keep(read(p, [8, 6]).permute([1, 1])),
        |p| keep(read(p, [8]).trans()),
        |p| keep(read(p, [8, 6]).split().0),
        |p| keep(join(read(p, [8]), read(p, [4]))),
        |p| keep(concat(&[read(p, [8, 6]), read(p, [4, 4])], 0)),
        |_| keep(concat::<f32>(&[], 0)),
        |p| p.store(read(p, [8]).item()),
        |p| keep(reduce(read(p, [8]), 1, |a, b| a + b)),
        |p| keep(map_elementwise(read(p, [8]), |x| x + p.load())),
        |_| keep(local_gather(local_alloc::<f32>([8, 8], 1)[0], zeros([4, 4]), 0)),
        |p| keep(read(p, [3, 999])),
    ];
    assert_refused("shapes", Sm100a, bodies);
}

#[test]
fn layouts() {
    fn pin(p: Ptr<f32>, layout: Layout) -> Tile<f32> {
        require_layout(read(p, [96, 32]), &layout)
    }
    let bodies: &[Body] = &[
        |p| keep(pin(p, Layout::new().along(1, 32, 1))),
        |p| keep(pin(p, Layout::new().along(0, 128, 1))),
        |p| keep(pin(p, Layout::new().along(2, 128, 1))),
        |p| keep(pin(p, Layout::new().along(1, 16, 1).along(1, 8, 4))),
        |p| {
            num_warps(3);
            keep(pin(p, Layout::new().along(0, 3, 1).along(1, 32, 1)));
        },
        |p| {
            let by_columns = pin(p, Layout::new().along(1, 32, 1).copies(4));
            let by_rows = pin(p, Layout::new().along(0, 32, 1).along(1, 4, 8));
            assert_same_layout(by_columns, by_rows);
        },
    ];
    assert_refused("layouts", Sm90a, bodies);
}

#[test]
fn atomics_and_votes() {
    let bodies: &[Body] = &[
        |p| _ = atomic_max(p.ordered(Relaxed), 1.0),
        |p| _ = atomic_add(p.ordered(Relaxed).masked(true).masked(false), 1.0),
        |p| keep(atomic_add((p + arange(8)).ordered(Relaxed), read(p, [4]))),
        |_| keep(warp_redux(arange(32), Redux::AbsMax)),
    ];
    assert_refused("atomics_and_votes", Sm90a, bodies);
}

#[test]
fn inline_ptx() {
    fn run(p: Ptr<f32>, asm: Asm) {
        keep::<f32>(inline_asm_elementwise(asm, read(p, [128])));
    }
    let bodies: &[Body] = &[
        |p| run(p, Asm::new("abs.f32 $0, $2;")),
        |p| run(p, Asm::new("abs.f32 $0, ${1:x};")),
        |p| run(p, Asm::new("{ abs.f32 $0, $1;")),
        |p| run(p, Asm::new("abs.f32 $0, $1; /* open")),
        |p| run(p, Asm::new("abs.f32 $0, $1;\0")),
        |p| run(p, Asm::new("abs.f32 $0, $1;").pack(3)),
        |p| run(p, Asm::new("abs.f32 $0, $1")),
        |p| run(p, Asm::new("absolute.f32 $0, $1;")),
        |p| run(p, Asm::new("abs.f16 $0, $1;")),
        |p| run(p, Asm::new("redux.sync.max.f32 $0, $1, -1;")),
        |p| keep::<bool>(inline_asm_elementwise(Asm::new(""), read(p, [8]))),
        |p| inline_asm_elementwise(Asm::new("trap;"), p.load()),
    ];
    assert_refused("inline_ptx", Sm90a, bodies);
}
