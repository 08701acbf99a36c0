//! Prints the tables of `docs/performance.md` for sm_100a. `--opcodes` adds what each loop runs.

use std::env;

use tlx_conformance::{Toolchain, compiled};
use tlx_estimates::{Growth, LENGTHS};
use tlx_runtime::{Arch, Bundle};

use crate::{mxfp8, ours, theirs};

const ARCH: Arch = Arch::Sm100a;

pub fn print() {
    println!("| Kernel | Spills, bytes | Instructions a score | Cycles a step | Tensor core |");
    println!("|---|--:|--:|--:|--:|");
    our_row("forward", built("attention_forward_bf16_d128"));
    our_row("forward, 2 CTAs", built("attention_forward_pair_bf16_d128"));
    let name = "blackwell_fa_persistent";
    their_row("TLX forward", name, 256, theirs::tlx_forward(name, false));
    let name = "blackwell_newest_fa";
    their_row("TLX forward of 3.8", name, 256, theirs::tlx_forward(name, false));
    fa4_row("FlashAttention-4 forward, 2 CTAs", "dense");
    let causal = built("attention_forward_bf16_d128");
    row(
        "forward, causal",
        &causal.ptx,
        ours::tile_rows(causal),
        ours::masked_forward(causal, true),
    );
    fa4_row("FlashAttention-4 forward, causal", "causal");
    for (title, name, shape) in [
        ("64", "attention_forward_bf16_d64", "d64"),
        ("192 with 128, 2 CTAs", "attention_forward_pair_bf16_d192_v128", "d192"),
        ("256, 2 CTAs", "attention_forward_pair_bf16_d256", "d256"),
    ] {
        our_row(&format!("forward, {title}"), built(name));
        fa4_row(&format!("FlashAttention-4 forward, {title}"), shape);
    }
    our_row("forward, 192 with 128", built("attention_forward_bf16_d192_v128"));
    our_row("forward, 256", built("attention_forward_bf16_d256"));
    for (title, kind) in [("decode", "decode"), ("decode, unbalanced", "decode_direct")] {
        let decode = built(&format!("cache_{kind}_bf16_d128"));
        row(title, &decode.ptx, 128, ours::decode(decode));
    }
    let theirs::Fa4 { name, growth, .. } = theirs::fa4("decode");
    their_row("FlashAttention-4 decode", &name, 128, growth);

    our_row("backward", built("attention_backward_bf16_d128"));
    our_row("backward, 2 CTAs", built("attention_backward_pair_bf16_d128"));
    for (title, name) in [
        ("", "blackwell_fa_bwd"),
        (", 2 CTAs", "blackwell_fa_bwd_2cta"),
        (" of 3.8, 2 CTAs", "blackwell_newest_fa_bwd_2cta"),
    ] {
        their_row(&format!("TLX backward{title}"), name, 128, theirs::tlx_backward(name));
    }
    fa4_row("FlashAttention-4 backward, 2 CTAs", "backward");
    our_row("backward, 192 with 128", built("attention_backward_bf16_d192_v128"));
    our_row("backward, 192 with 128, 2 CTAs", built("attention_backward_pair_bf16_d192_v128"));
    fa4_row("FlashAttention-4 backward, 192 with 128, 2 CTAs", "backward_d192");
    for (pass, is_backward) in [("forward", false), ("backward", true)] {
        let bundle = built(&format!("mxfp8_{pass}_e4m3_d128"));
        let growth = mxfp8::pass(bundle, is_backward);
        row(&format!("MXFP8 {pass}"), &bundle.ptx, ours::tile_rows(bundle), growth);
    }
    let name = "blackwell_fa_mxfp8";
    their_row("TLX MXFP8 forward", name, 256, theirs::tlx_forward(name, true));
    fa4_row("FlashAttention-4 MXFP8 forward", "mxfp8");

    for (name, kernel) in tlx_tests::kernels::KERNELS {
        if let Some(switch) = name.strip_prefix("blackwell_") {
            our_row(switch, kernel.bundle(ARCH).unwrap());
        }
    }
}

fn built(wanted: &str) -> &'static Bundle {
    let (_, kernel) = tlx_kernels::KERNELS.iter().find(|(name, _)| *name == wanted).expect(wanted);
    kernel.bundle(ARCH).unwrap()
}

fn our_row(title: &str, bundle: &Bundle) {
    let is_backward = bundle.params.iter().any(|param| param.name == "dout");
    let growth = if is_backward { ours::backward(bundle) } else { ours::forward(bundle) };
    let rows = ours::tile_rows(bundle) / bundle.launch.cluster[0].max(1) as usize;
    row(title, &bundle.ptx, rows, growth);
}

fn their_row(title: &str, name: &str, rows: usize, growth: Growth) {
    row(title, &compiled(&format!("{name}.ptx")), rows, growth);
}

fn fa4_row(title: &str, shape: &str) {
    let theirs::Fa4 { name, rows, growth } = theirs::fa4(shape);
    their_row(title, &name, rows, growth);
}

/// A CTA's tile has `rows`. A step is 128 x 128 scores, whatever the kernel's own blocks.
fn row(title: &str, ptx: &str, rows: usize, growth: Growth) {
    let scores = (rows * (LENGTHS[1] - LENGTHS[0])) as f64;
    let toolchain = Toolchain::of_tlx(ARCH);
    let (spills, sass) = (toolchain.spill_bytes(ptx), toolchain.rolled_sass_with_ptx_lines(ptx));
    let per_score = |warp_instructions: u64| 32.0 * warp_instructions as f64 / scores;
    let opcodes = growth.opcodes(&sass);
    println!(
        "| {title} | {spills} | {:.2} | {:.0} | {:.0}% |",
        per_score(opcodes.values().sum()),
        growth.cycles / scores * 128.0 * 128.0,
        100.0 * growth.tensor_cycles / growth.cycles,
    );
    if env::args().any(|argument| argument == "--opcodes") {
        let shares = opcodes.into_iter().map(|(opcode, count)| (opcode, per_score(count)));
        shares.filter(|it| it.1 >= 0.01).for_each(|(opcode, share)| print!("{opcode} {share:.2} "));
        println!();
    }
}
