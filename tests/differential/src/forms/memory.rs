use crate::Case;
use crate::case::Bound::{AnyNan, SameBits};
use crate::lanes::{Forms, expand};

const CLUSTER_SYNC: &str = "barrier.cluster.arrive; barrier.cluster.wait;";

/// Loads, stores, atomics, matrix transfers and addresses.
pub fn memory() -> Vec<Case> {
    let mut forms = Forms::default();
    transfers(&mut forms);
    hints(&mut forms);
    atomics(&mut forms);
    matrices(&mut forms);
    addresses(&mut forms);
    forms.into_cases("memory")
}

fn list(count: usize, item: impl Fn(usize) -> String) -> String {
    format!("{{{}}}", (0..count).map(item).collect::<Vec<_>>().join(", "))
}

fn transfers(forms: &mut Forms) {
    let space = "<|.global|.shared|.local>";
    let (fill, load) = ("st.b64 [GENERIC+8], %i0;", "OP %o0, [SLOT+8];");
    forms.add_code(&format!("ld{space}.<u|s><8|16|32>"), "b32 = b64", &format!("{fill} {load}"));
    forms.add_code(&format!("ld{space}.<b16|f32|b64|f64>"), "T = b64", &format!("{fill} {load}"));
    forms.add_code("ld.shared::cta.<s8|u16|s32>", "b64 = b64", &format!("{fill} {load}"));
    let store = format!("{fill} OP [SLOT+8], %i1; ld.b64 %o0, [GENERIC+8];");
    forms.add_code(&format!("st{space}.<u8|b16|s32|f32|b64>"), "b64 = b64 T", &store);
    forms.add_code("ld.param.<b8|s8|b16|s16|b32|u32|f32>", "b32 =", "OP %o0, [word+4];");
    forms.add_code("ld.param.<s32|b64>", "b64 =", "OP %o0, [word];");
    let wide = ".reg .b128 %wide; st.v2.b64 [GENERIC], {%i0, %i1};";
    let code = format!("{wide} OP %wide, [SLOT]; mov.b128 {{%o0, %o1}}, %wide;");
    forms.add_code("ld.<global|shared>.b128", "b64 b64 = b64 b64", &code);
    let code = format!(
        "{wide} mov.b128 %wide, {{%i1, %i0}}; OP [SLOT], %wide; ld.v2.b64 {{%o0, %o1}}, [GENERIC];"
    );
    forms.add_code("st.<global|shared>.b128", "b64 b64 = b64 b64", &code);
    for (count, types) in [(2, "<u8|b8|b16|b32|f32|b64>"), (4, "<u8|b16|b32>")] {
        let inputs = list(count, |index| format!("%i{index}"));
        let last = list(count, |index| if index + 1 == count { "%o0" } else { "_" }.into());
        let fill = "st.v2.b64 [GENERIC], {%i0, %i1};";
        let code = format!("{fill} OP {last}, [SLOT];");
        forms.add_code(&format!("ld{space}.v{count}.{types}"), "T = b64 b64", &code);
        let code = format!(
            "st.v2.b64 [GENERIC], {{0, 0}}; OP [SLOT], {inputs}; \
             ld.v2.b64 {{%o0, %x}}, [GENERIC]; mad.lo.u64 %o0, %x, 3, %o0;"
        );
        let signature = format!("b64 ={}", " T".repeat(count));
        forms.add_code(&format!("st{space}.v{count}.{types}"), &signature, &code);
    }
}

/// Modifiers and instructions that must not change a value.
fn hints(forms: &mut Forms) {
    let (load, store) =
        ("st.b8 [GENERIC], %i0; OP %o0, [SLOT]", "OP [SLOT], %i0; ld.b8 %o0, [GENERIC];");
    let eviction = "L1::<evict_normal|evict_unchanged|evict_first|evict_last|no_allocate>";
    for pattern in [
        "ld.<weak|volatile>.<global|shared>.b8",
        "ld.<relaxed|acquire>.<cta|cluster|gpu|sys>.global.b8",
        "ld.global.<ca|cg|cs|lu|cv|L2::64B|L2::128B|L2::256B>.b8",
        &format!("ld.global.{eviction}.b8"),
    ] {
        forms.add_code(pattern, "T = T", &format!("{load};"));
    }
    forms.add_code("ld.global.L2::cache_hint.b8", "T = T", &format!("{load}, %policy;"));
    forms.add_code("ld.global.nc.b8", "T = T", "OP %o0, [%x+128];");
    forms.add_code(
        "st.<weak|volatile|relaxed.gpu|release.cta|release.sys>.global.b8",
        "T = T",
        store,
    );
    forms.add_code("st.global.<wb|cg|cs|wt|L1::no_allocate>.b8", "T = T", store);
    let priority = "L2::<evict_normal|evict_unchanged|evict_first|evict_last>";
    forms.add_code(
        &format!("createpolicy.fractional.{priority}<|.L2::evict_unchanged>.b64"),
        "b8 = b8",
        "OP %x, 0.5; st.global.L2::cache_hint.b8 [SLOT], %i0, %x; ld.b8 %o0, [SLOT];",
    );
    let around = |code: &str| format!("st.b8 [GENERIC], %i0; {code}; ld.b8 %o0, [GENERIC];");
    let prefetch = "prefetch.global.<L1|L2|L2::evict_last|L2::evict_normal>";
    forms.add_code(prefetch, "b8 = b8", &around("OP [SLOT]"));
    for pattern in [
        "fence.<sc|acq_rel|acquire|release>.<cta|cluster|gpu|sys>",
        "membar.<cta|gl|sys>",
        "fence.proxy.<alias|async|async.global|async.shared::cta|async.shared::cluster>",
        "fence.proxy.tensormap::generic.release.gpu",
        "fence.mbarrier_init.release.cluster",
        "fence.<acquire.sync_restrict::shared::cluster|release.sync_restrict::shared::cta>.cluster",
        "fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster",
        "griddepcontrol.<wait|launch_dependents>",
        "<nanosleep.u32|pmevent> 1",
    ] {
        forms.add_code(pattern, "b8 = b8", &around("OP"));
    }
}

fn atomics(forms: &mut Forms) {
    let operations = [
        (SameBits, "add.<u32|s32|u64|f32|noftz.f16|noftz.f16x2|noftz.bf16|noftz.bf16x2>"),
        (SameBits, "<min|max>.<u|s><32|64>"),
        (SameBits, "<inc|dec>.u32"),
        (SameBits, "<and|or|xor>.b<32|64>"),
        (AnyNan, "add.f64"),
    ];
    let around = |code: &str| format!("st.bBITS [GENERIC], %i0; {code}; ld.bBITS %o0, [GENERIC];");
    let (atom, red) = (around("OP %o1, [SLOT], %i1"), around("OP [SLOT], %i1"));
    for (bound, operation) in operations {
        forms.add_code_within(
            bound,
            &format!("atom.<global|shared>.{operation}"),
            "T T = T T",
            &atom,
        );
        forms.add_code_within(bound, &format!("red.<global|shared>.{operation}"), "T = T T", &red);
    }
    forms.add_code("atom<|.acq_rel.gpu|.relaxed.cta>.add.u32", "T T = T T", &atom);
    for form in [
        "<relaxed|acq_rel>.gpu.global.add.<u32|f32>",
        "relaxed.gpu.global.max.s<32|64>",
        "acquire.gpu.global.or.b32",
        "release.gpu.global.max.s32",
    ] {
        forms.add_code(&format!("atom.{form}"), "T T = T T", &atom);
    }
    forms.add_code("red.relaxed.gpu.global.add.f32", "T = T T", &red);
    forms.add_code("atom.<global|shared>.exch.b<32|64>", "T T = T T", &atom);
    let swap = around("OP %o1, [SLOT], %i1, %i2");
    forms.add_code("atom.<global|shared>.cas.b<16|32|64>", "T T = T T T", &swap);

    let halves = "<add|min|max>.noftz";
    for (count, pattern) in [
        (2, format!("{halves}.v2.<f16|bf16|f16x2|bf16x2>")),
        (4, format!("{halves}.v4.<f16|bf16x2>")),
        (8, format!("{halves}.v8.<f16|bf16>")),
        (2, "add.v2.f32".into()),
        (4, "add.v4.f32".into()),
    ] {
        // Only the last elements are the operands in their order.
        let operands =
            |last: usize| list(count, |at| format!("%i{}", last ^ usize::from(at + 1 < count)));
        let (old, values, spare) = (operands(0), operands(1), list(count, |at| format!("%e{at}")));
        for (opcode, results) in [("red", String::new()), ("atom", format!("{spare}, "))] {
            for operation in expand(&pattern) {
                let (vector, bytes) = match (count, operation.ends_with("16")) {
                    (8, _) => {
                        ("mov.b32 %t, {%i1, %i0}; st.v4.b32 [SLOT], {%t, %t, %t, %t}".into(), 2)
                    }
                    (_, is_half) => {
                        (format!("st.v{count}.bBITS [SLOT], {old}"), if is_half { 2 } else { 4 })
                    }
                };
                let code = format!(
                    ".reg .bBITS %e<8>; {vector}; OP {results}[SLOT], {values}; \
                     ld.bBITS %o0, [SLOT+{}];",
                    (count - 1) * bytes
                );
                forms.add_code(&format!("{opcode}.global.{operation}"), "T = T T", &code);
            }
        }
    }
}

fn matrices(forms: &mut Forms) {
    let sync = "bar.warp.sync -1;";
    // Each lane gives the address of another lane's slot.
    let row = "shfl.sync.bfly.b32 %t, %shared_slot, 5, 31, -1;";
    for count in [1, 2, 4] {
        let shape = format!("sync.aligned.m8n8.x{count}<|.trans>.shared.b16");
        let registers = |prefix: &str| list(count, |index| format!("{prefix}{index}"));
        let words = " b32".repeat(count);
        let code = format!(
            "st.shared.v2.b64 [SLOT], {{%i0, %i1}}; {row} {sync} OP {}, [%t]; {sync}",
            registers("%o")
        );
        forms.add_code(&format!("ldmatrix.{shape}"), &format!("{words} = b64 b64"), &code);
        let code = format!(
            "st.shared.v2.b64 [SLOT], {{0, 0}}; {row} {sync} OP [%t], {}; {sync} \
             ld.shared.v2.b64 {{%o0, %o1}}, [SLOT]; {sync}",
            registers("%i")
        );
        forms.add_code(&format!("stmatrix.{shape}"), &format!("b64 b64 = {words}"), &code);
    }
}

fn addresses(forms: &mut Forms) {
    for pointer in ["%global_slot", "%generic_shared", "%generic_local"] {
        let pattern = "isspacep.<global|shared|shared::cluster|local|param>";
        forms.add_code(pattern, "pred =", &format!("OP %o0, {pointer};"));
    }
    for space in ["global", "shared", "local"] {
        let code = format!("st.b32 [GENERIC], %i0; OP %x, GENERIC; ld.{space}.b32 %o0, [%x];");
        forms.add_code(&format!("cvta.to.{space}.u64"), "b32 = b32", &code);
    }
    let code = "OP %x, SLOT; st.b32 [%x], %i0; ld.global.b32 %o0, [SLOT];";
    forms.add_code("cvta.global.u64", "b32 = b32", code);

    let remote = |access: &str| {
        format!(
            "st.shared.b32 [%shared_slot], %i0; mapa.shared::cluster.u32 %t, %shared_slot, %peer; \
             {CLUSTER_SYNC} {access}; {CLUSTER_SYNC}"
        )
    };
    let read_back = |access: &str| remote(access) + " ld.shared.b32 %o0, [%shared_slot];";
    forms.add_code("ld.shared::cluster.b32", "T = T", &remote("OP %o0, [%t]"));
    forms.add_code("getctarank.shared::cluster.u32", "T = T", &remote("OP %o0, %t"));
    let generic = "mapa.u64 %x, %generic_shared, %peer";
    forms.add_code(
        "mapa.u64",
        "b32 = b32",
        &remote("OP %x, %generic_shared, %peer; ld.b32 %o0, [%x]"),
    );
    forms.add_code("getctarank.u64", "b32 =", &format!("{generic}; OP %o0, %x;"));
    forms.add_code(
        "isspacep.<shared|shared::cluster>",
        "pred =",
        &format!("{generic}; OP %o0, %x;"),
    );
    let writes = "<st.shared::cluster.b32|red.shared::cluster.add.u32>";
    forms.add_code(writes, "T = T T", &read_back("OP [%t], %i1"));
    forms.add_code("atom.shared::cluster.max.s32", "T T = T T", &read_back("OP %o1, [%t], %i1"));
}
