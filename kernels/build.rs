//! Compiles the kernels that the crate's features ask for.

use std::env;

use tlx::{Error, Half, Kernel, bf16, e4m3, e5m2, f16};
use tlx_attention::variants::{Alibi, Mixture, SoftCap};
use tlx_attention::{
    Member, Plain, backward, block, forward, guard, kernels, low_precision, sparse, strided,
};
use tlx_codegen::Arch::{Sm90a, Sm100a, Sm100f, Sm103a};
use tlx_codegen::{Arch, Build};

const HEAD_DIMS: [usize; 3] = [64, 128, 256];

fn main() {
    let mut shipped = Shipped(Build::new());
    for arch in [Sm90a, Sm100f] {
        shipped.add("attention_guard", arch, guard::offsets);
        shipped.add("attention_sign", arch, strided::change_sign);
    }
    if cfg!(feature = "attention") {
        for head_dim in HEAD_DIMS {
            shipped.attention::<bf16>("bf16", head_dim);
            shipped.attention::<f16>("f16", head_dim);
        }
    }
    if cfg!(feature = "block") {
        for (head_dim, rows) in [(64, 64), (64, 128), (128, 64), (128, 128)] {
            shipped.block::<bf16>("bf16", head_dim, rows);
            shipped.block::<f16>("f16", head_dim, rows);
        }
    }
    if cfg!(feature = "sparse") {
        shipped.add_all(sparse::kernels());
    }
    if cfg!(feature = "low-precision") {
        shipped.low_precision();
    }
    if cfg!(feature = "scores") {
        shipped.scores();
    }
    shipped.0.debug(cfg!(feature = "debug")).compile();
}

fn has(feature: &str) -> bool {
    env::var_os(format!("CARGO_FEATURE_{}", feature.to_uppercase())).is_some()
}

/// A kernel needs the feature of its card, and those of the pass, type and head dim in its name.
fn is_wanted(name: &str, arch: Arch) -> bool {
    let serves = |card: &Arch| arch.runs_on(*card) && has(card.name());
    [Sm90a, Sm100a, Sm103a].iter().any(serves)
        && name.split('_').all(|word| match word {
            "prepare" | "finish" | "blank" => has("backward"),
            "backward" | "bf16" | "f16" | "d64" | "d128" | "d256" => has(word),
            _ => true,
        })
}

struct Shipped(Build);

impl Shipped {
    #[track_caller]
    fn add(&mut self, name: &str, arch: Arch, trace: impl FnOnce() -> Result<Kernel, Error>) {
        if is_wanted(name, arch) {
            self.0.kernel(name, arch, trace());
        }
    }

    #[track_caller]
    fn add_all(&mut self, all: impl IntoIterator<Item = Member>) {
        self.0.kernels(all.into_iter().filter(|(name, arch, _)| is_wanted(name, *arch)));
    }

    fn attention<T: Half>(&mut self, dtype: &str, head_dim: usize) {
        use backward::RowsConfig;

        let name = |kind: &str| format!("attention_{kind}_{dtype}_d{head_dim}");
        let config = forward::HopperConfig::new(head_dim);
        self.add(&name("forward"), Sm90a, || forward::hopper::<T, Plain>(&config));
        let config = backward::HopperConfig::new(head_dim);
        self.add(&name("backward"), Sm90a, || backward::hopper::<T, Plain>(&config));
        if head_dim <= 128 {
            self.add(&name("backward_short"), Sm90a, || backward::hopper_short::<T>(&config));
            self.add(&name("blank"), Sm90a, || backward::blank::<T>(&RowsConfig::hopper(head_dim)));
        }
        for (arch, config) in [
            (Sm100a, forward::BlackwellConfig::new(head_dim)),
            (Sm103a, forward::BlackwellConfig::ultra(head_dim)),
        ] {
            self.add(&name("forward"), arch, || forward::blackwell::<T, Plain>(&config));
            let config = backward::BlackwellConfig::new(head_dim);
            self.add(&name("backward"), arch, || backward::blackwell::<T, Plain>(&config));
            if head_dim == 128 {
                let config = backward::BlackwellConfig::pair();
                self.add(&name("backward_pair"), arch, || {
                    backward::blackwell_pair::<T, Plain>(&config)
                });
            }
        }
        for (arch, config) in
            [(Sm90a, RowsConfig::hopper(head_dim)), (Sm100f, RowsConfig::blackwell(head_dim))]
        {
            self.add(&name("prepare"), arch, || backward::prepare::<T>(&config));
            self.add(&name("finish"), arch, || backward::finish::<T>(&config));
        }
    }

    /// ALiBi and the soft cap have kernels of their own where most calls fall. The mixture's serve the rest.
    fn scores(&mut self) {
        let fast = [kernels::<bf16, Alibi>("alibi", 128), kernels::<bf16, SoftCap>("softcap", 128)];
        let fast = fast.into_iter().flatten().filter(|(_, arch, _)| *arch == Sm90a);
        let general = [128, 256].into_iter().flat_map(|head_dim| {
            [
                kernels::<bf16, Mixture>("mixture", head_dim),
                kernels::<f16, Mixture>("mixture", head_dim),
            ]
        });
        let is_needed = |name: &str| {
            ["_prepare_", "_finish_", "_pair_", "_tables"].iter().all(|it| !name.contains(it))
        };
        self.add_all(fast.chain(general.flatten()).filter(|(name, ..)| is_needed(name)));
    }

    /// These gain nothing from one Blackwell card's own instructions, so one build serves both.
    fn block<T: Half>(&mut self, dtype: &str, head_dim: usize, rows: usize) {
        let name = format!("block{rows}_forward_{dtype}_d{head_dim}");
        let config = block::Config::forward(head_dim, rows);
        self.add(&name, Sm90a, || block::hopper_forward::<T>(&config));
        self.add(&name, Sm100f, || block::blackwell_forward::<T>(&config));
        let name = format!("block{rows}_backward_{dtype}_d{head_dim}");
        let config = block::Config::backward(head_dim, rows);
        self.add(&name, Sm90a, || block::hopper_backward::<T>(&config));
        self.add(&name, Sm100f, || block::blackwell_backward::<T>(&config));
    }

    /// One build serves both Blackwell cards.
    fn low_precision(&mut self) {
        use low_precision::{BlackwellConfig, HopperConfig, blackwell_fp8, hopper_fp8};

        for head_dim in HEAD_DIMS {
            let [first, second] =
                ["e4m3", "e5m2"].map(|of| format!("fp8_forward_{of}_d{head_dim}"));
            let config = HopperConfig::new(head_dim);
            self.add(&first, Sm90a, || hopper_fp8::<e4m3>(&config));
            self.add(&second, Sm90a, || hopper_fp8::<e5m2>(&config));
            let config = BlackwellConfig::new(head_dim);
            self.add(&first, Sm100f, || blackwell_fp8::<e4m3>(&config));
            self.add(&second, Sm100f, || blackwell_fp8::<e5m2>(&config));
        }
        let config = BlackwellConfig::new(128);
        self.add("mxfp8_forward_e4m3_d128", Sm100f, || low_precision::blackwell_mxfp8(&config));
        self.add("mxfp8_backward_e4m3_d128", Sm100f, backward::mxfp8);
        for arch in [Sm90a, Sm100f] {
            for head_dim in HEAD_DIMS {
                let name = |kind: &str| format!("fp8_{kind}_bf16_d{head_dim}");
                self.add(&name("annotate"), arch, || low_precision::annotate(&head_dim));
                self.add(&name("quantise"), arch, || low_precision::quantise_fp8(&head_dim));
                self.add(&name("dequantise"), arch, || low_precision::dequantise(&head_dim));
            }
            self.add("mxfp8_quantise_bf16_d128", arch, low_precision::quantise_mxfp8);
            // Its last word names no feature, as it serves all head dims.
            self.add("fp8_restore_bf16_outputs", arch, low_precision::restore_outputs);
        }
        self.add("mxfp8_restore_backward_d128", Sm100f, low_precision::restore_dq);
    }
}
