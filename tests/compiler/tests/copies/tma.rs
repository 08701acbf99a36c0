use tlx_compiler_tests::kernels::{BuiltDescriptors, TmaHints, TmaRanks, TmaReductions};
use tlx_harness::{Target, on_each_target};
use tlx_runtime::{Buffer, Fenced, f16};

use crate::{args, assert_uses, integers, launch};

on_each_target!(
    boxes_of_1_to_5_axes,
    reductions,
    hints_change_nothing,
    descriptors_built_on_the_device
);

fn boxes_of_1_to_5_axes(target: Target) {
    let (device, values) = (target.device(), integers(0, 81 * 8));
    let tensor =
        |shape: &[usize]| Fenced::<f32>::packed(&device, shape, &values[..shape.iter().product()]);
    let (line, box_of_4, box_of_5) =
        (tensor(&[16]), tensor(&[3, 3, 3, 8]), tensor(&[3, 3, 3, 3, 8]));
    let out = Fenced::<f32>::packed(&device, &[56], &[]);
    launch(TmaRanks::kernel(), &device, [1; 3], args![line, box_of_4, box_of_5, out]);

    // The index of each row of a box, whose digits in base 3 are its coordinates.
    let rows = ["120", "121", "220", "221"];
    let rows_of_5 = ["1021", "1022", "1121", "1122", "2021", "2022", "2121", "2122"];
    let halves = rows
        .iter()
        .chain(&rows_of_5)
        .map(|row| &values[usize::from_str_radix(row, 3).unwrap() * 8..][4..8]);
    assert_eq!(
        out.read_wide(),
        Vec::from_iter([&values[4..12]].into_iter().chain(halves)).concat()
    );
}

fn reductions(target: Target) {
    let device = target.device();
    let whole = |values: &[f64]| Vec::from_iter(values.iter().map(|&value| value as i32));
    let (start, parts) = (integers(0, 512), whole(&integers(1, 3 * 512)));
    let tiles = Buffer::from_slice(&device, &parts).unwrap();
    let layers = Buffer::from_slice(&device, &whole(&start).repeat(6)).unwrap();
    let floats = Fenced::<f32>::packed(&device, &[8, 64], &start);
    let halves = Fenced::<f16>::packed(&device, &[8, 64], &start);
    let others =
        [("tiles", tiles.flat().into()), ("integers", layers.view(&[6, 8, 64]).unwrap().into())];
    launch(
        TmaReductions::kernel(),
        &device,
        [3, 1, 1],
        &[&others[..], args![floats, halves]].concat(),
    );

    let kinds: [fn(i32, i32) -> i32; 6] =
        [|a, b| a + b, i32::min, i32::max, |a, b| a & b, |a, b| a | b, |a, b| a ^ b];
    let exact = kinds.map(|combine| {
        let at = |i: usize| parts[i..].iter().step_by(512).copied().fold(start[i] as i32, combine);
        Vec::from_iter((0..512).map(at))
    });
    assert_eq!(layers.to_vec().unwrap(), exact.concat());
    let wide = |layer: usize| Vec::from_iter(exact[layer].iter().copied().map(f64::from));
    assert_eq!((floats.read_wide(), halves.read_wide()), (wide(0), wide(2)));
}

fn hints_change_nothing(target: Target) {
    let (device, values) = (target.device(), integers(0, 1024));
    let [from, to] = [&values[..], &[]].map(|all| Fenced::<f32>::packed(&device, &[16, 64], all));
    launch(TmaHints::kernel(), &device, [1; 3], args![from, to]);
    assert_eq!(to.read_wide(), values);
    let hints = ["evict_first", "evict_last", "L2::cache_hint", "bulk.prefetch.tensor.2d"];
    assert_uses(TmaHints::kernel(), &device, &hints);
}

fn descriptors_built_on_the_device(target: Target) {
    let starts = [0, 16, 17, 26, 29, 44, 46, 53, 61, 66];
    for (seed, ctas) in (0..).zip([1, 2, 9]) {
        let (device, values) = (target.device_with(seed, 2), integers(0, 66 * 64));
        let from = Fenced::<f32>::packed(&device, &[66, 64], &values);
        let to = Fenced::<f16>::packed(&device, &[66, 64], &[]);
        let workspace = Buffer::from_slice(&device, &vec![0xff_u8; ctas * 3 * 128]).unwrap();
        let (count, starts) = (starts.len() - 1, Buffer::from_slice(&device, &starts).unwrap());
        let others = [("workspace", workspace.flat().into()), ("starts", starts.flat().into())];
        let all = [&others[..], args![from, to; count]].concat();
        launch(BuiltDescriptors::kernel(), &device, [ctas, 1, 1], &all);
        assert_eq!(to.read_wide(), Vec::from_iter(values.iter().map(|value| value + 1.0)));
    }
}
