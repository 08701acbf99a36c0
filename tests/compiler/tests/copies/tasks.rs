use tlx_compiler_tests::kernels::{CountedArrivals, StealingAlone, StealingInClusters};
use tlx_harness::{Target, on_each_target};
use tlx_runtime::Fenced;

use crate::{args, assert_uses, integers, launch};

on_each_target!(counted_arrivals_by_placed_tasks);
on_each_target!(sm_100a: every_tile_is_visited_once);

fn counted_arrivals_by_placed_tasks(target: Target) {
    for seed in 0..4 {
        let (device, rounds) = (target.device_with(seed, 1), 5);
        let values = integers(0, rounds * 256);
        let rows = Fenced::<f32>::packed(&device, &[rounds, 256], &values);
        let sums = Fenced::<f32>::packed(&device, &[rounds, 128], &[]);
        launch(CountedArrivals::kernel(), &device, [1; 3], args![rows, sums; rounds]);

        let exact = values.chunks(256).flat_map(|pair| (0..128).map(|i| pair[i] + pair[i + 128]));
        assert_eq!(sums.read_wide(), Vec::from_iter(exact));
        let places = ["name=add warps=2..5", "name=wide warps=8..12", "name=narrow warps=14..16"];
        assert_uses(CountedArrivals::kernel(), &device, &places);
        assert_uses(CountedArrivals::kernel(), &device, &["20000"]);
    }
}

fn every_tile_is_visited_once(target: Target) {
    for (seed, kernel) in
        (0..6).zip([StealingAlone::kernel(), StealingInClusters::kernel()].iter().cycle())
    {
        let device = target.device_with(seed, 8);
        let visits = Fenced::<f32>::packed(&device, &[48, 4], &[0.0; 48 * 4]);
        let visitors = Fenced::<f32>::packed(&device, &[48], &[]);
        launch(kernel, &device, [8, 6, 1], args![visits, visitors]);

        assert_eq!(visits.read(), [11.0; 48 * 4]);
        let stolen = (0..).zip(visitors.read_wide()).filter(|&(tile, cta)| f64::from(tile) != cta);
        // A card has room for all these CTAs at once.
        assert!(stolen.count() > 0 || target == Target::Gpu);
    }
}
