//! The memory that attention needs beyond its arguments.

use tlx_kernels::Attention;
use tlx_kernels::runtime::{Arch, Buffer, Device, SimulatorOptions, bf16};

const HEADS: usize = 4;
const HEAD_DIM: usize = 128;

/// Each row has its sums in `f32` and its delta, and each tile of keys its turn. The parts are padded to
/// whole lines.
#[test]
fn scratch_is_linear_in_the_lengths() {
    for &arch in Arch::GENERATIONS {
        let device = Device::simulator(arch);
        let row = Buffer::<bf16>::zeros(&device, HEAD_DIM).unwrap();
        let repeated = |tokens| row.flat().strided(&[tokens, HEADS, HEAD_DIM], &[0, 0, 1]).unwrap();
        for (queries, keys, batch) in
            [(1, 1, 1), (1000, 1 << 24, 1), (1000, 1000, 80_000), (1 << 24, 1 << 24, 3)]
        {
            let offsets = Buffer::<i32>::zeros(&device, batch + 1).unwrap();
            let attention = Attention::new(repeated(queries), repeated(keys), repeated(keys))
                .q_offsets(offsets.flat())
                .k_offsets(offsets.flat())
                .deterministic(true);
            assert!(attention.forward_scratch_bytes(&device).unwrap() <= 128);
            let linear = (queries * (HEAD_DIM + 1) + keys / 128 + batch + 2) * HEADS * 4;
            let bytes = attention.splits(1).backward_scratch_bytes(&device).unwrap();
            assert!((linear..linear + 512).contains(&bytes), "{bytes} for {queries} queries");
        }
    }
}

/// Only the kernel for short sequences parks, so the scratch tells which one runs.
#[test]
fn a_bound_on_the_keys_chooses_the_short_kernel_only_where_it_pays() {
    let device = Device::simulator(Arch::Sm90a);
    let row = Buffer::<bf16>::zeros(&device, HEAD_DIM).unwrap();
    let repeated = |rows| row.flat().strided(&[rows, HEADS, HEAD_DIM], &[0, 0, 1]).unwrap();
    let offsets = Buffer::<i32>::zeros(&device, 4097).unwrap();
    for (queries, longest, is_short) in
        [(100, 100, true), (100, 256, true), (100, 257, false), (100, 1, false), (1, 100, false)]
    {
        let (q, k) = (repeated(4096 * queries), repeated(4096 * 100));
        let plain = Attention::new(q, k, k).q_offsets(offsets.flat()).k_offsets(offsets.flat());
        let [summed, chosen] = [plain, plain.longest_keys(longest)]
            .map(|attention| attention.backward_scratch_bytes(&device).unwrap());
        assert_eq!(chosen != summed, is_short, "{queries} queries, at most {longest} keys");
        assert!(chosen <= 3 * summed);
    }
}

/// Each split has a part of `dk` and of `dv`, so the scratch tells how many there are.
#[test]
fn backward_tiles_are_split_until_they_fill_the_card_and_no_further() {
    for (arch, sms) in [(Arch::Sm90a, 132), (Arch::Sm100a, 148)] {
        let mut options = SimulatorOptions::default();
        options.resident_ctas = sms;
        let device = Device::simulator_with(arch, options);
        let row = Buffer::<bf16>::zeros(&device, HEAD_DIM).unwrap();
        let repeated = |[batch, rows, heads]: [usize; 3]| {
            row.flat().strided(&[batch, rows, heads, HEAD_DIM], &[0, 0, 0, 1]).unwrap()
        };
        for (batch, [queries, keys], [heads, kv_heads], causal) in [
            (1, [2048, 2048], [16, 1], true),
            (1, [2048, 2048], [4, 1], true),
            (4, [3072, 3072], [8, 1], true),
            (1, [4096, 4096], [28, 4], true),
            (1, [30_000, 512], [12, 12], false),
            (1, [100_000, 256], [1, 1], false),
            (8, [4096, 4096], [32, 32], true),
        ] {
            let (q, k) = (repeated([batch, queries, heads]), repeated([batch, keys, kv_heads]));
            let attention = Attention::new(q, k, k).causal(causal);
            let [chosen, whole] = [attention, attention.splits(1)]
                .map(|attention| attention.backward_scratch_bytes(&device).unwrap());
            let splits = (chosen.saturating_sub(whole)
                / (batch * keys * kv_heads * HEAD_DIM * 4 - 128))
                .max(1);
            let ctas = splits * batch * kv_heads * keys.div_ceil(128);
            let case = format!("{splits} splits of {batch} x {keys} x {kv_heads} on {arch}");
            assert!(10 * ctas >= 9 * sms as usize, "{case} are too few");
            assert!(splits <= heads / kv_heads || ctas <= 8 * sms as usize, "{case} are too many");
        }
    }
}
