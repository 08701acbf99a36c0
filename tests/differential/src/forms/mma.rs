use super::wgmma::numbers;
use crate::case::{Bound, Case, THREADS};
use crate::values::{Type, seeded};

/// The bytes of four registers in each thread.
const FRAGMENTS: usize = 16 * THREADS;

/// Both input types, on numbers that are all moderate and on some that are not.
pub fn mma() -> Vec<Case> {
    let mut case = Case::new("mma", 0);
    for name in ["f16", "bf16"] {
        [false, true].into_iter().for_each(|has_unusual| add_product(&mut case, name, has_unusual));
    }
    vec![case]
}

fn add_product(case: &mut Case, name: &str, has_unusual: bool) {
    let mnemonic = format!("mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32");
    let label = format!("{mnemonic}, unusual values: {has_unusual}");
    let (random, single) = (&mut seeded(&label), Type::named("f32"));
    let [a, b] = [(); 2].map(|()| {
        case.add_input(&numbers(&Type::named(name), FRAGMENTS, has_unusual, random)).start
    });
    let section =
        case.add_section(label, single.clone(), &numbers(&single, FRAGMENTS, false, random));
    // As for `wgmma`.
    section.bound = Bound::Within { ulps: 0.0, absolute: (-18f64).exp2() };
    let (sums, at) = ("{%d0, %d1, %d2, %d3}", section.range.start);
    case.emit(&format!(
        ".reg .f32 %d<4>; .reg .b32 %a<4>, %b<2>; .reg .b64 %x; \
         mad.wide.u32 %x, %thread, 16, %input; \
         ld.global.v4.b32 {{%a0, %a1, %a2, %a3}}, [%x+{a}]; ld.global.v2.b32 {{%b0, %b1}}, [%x+{b}]; \
         mad.wide.u32 %x, %thread, 16, %output; ld.global.v4.f32 {sums}, [%x+{at}]; \
         {mnemonic} {sums}, {{%a0, %a1, %a2, %a3}}, {{%b0, %b1}}, {sums}; \
         st.global.v4.f32 [%x+{at}], {sums}; "
    ));
}
