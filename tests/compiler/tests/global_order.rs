//! `fence_gpu` and an acquire order copies against plain accesses to global memory.

use tlx_compiler_tests::kernels::{Double, Triple};
use tlx_harness::{Target, on_each_target};
use tlx_runtime::Buffer;

on_each_target!(pointers_and_copies_by_turns, a_copy_after_an_acquire);

fn pointers_and_copies_by_turns(target: Target) {
    for seed in 0..8 {
        let device = target.device_with(seed, 1);
        let data = Buffer::from_slice(&device, &[-1; 512]).unwrap();
        let kernel = Triple { through: data.view(&[16, 32]).unwrap(), at: data.flat() };
        // SAFETY: the tensor has the 512 elements that the kernel touches.
        unsafe { kernel.launch(&device, [1, 1, 1]) }.unwrap_or_else(|error| panic!("{error}"));
        assert_eq!(data.to_vec().unwrap(), Vec::from_iter((0..512).map(|index| 3 * index)));
    }
}

fn a_copy_after_an_acquire(target: Target) {
    let device = target.device_with(0, 1);
    let [data, word] = [512, 1].map(|len| Buffer::from_slice(&device, &vec![-1; len]).unwrap());
    let kernel =
        Double { through: data.view(&[16, 32]).unwrap(), at: data.flat(), word: word.flat() };
    // SAFETY: the tensors have the elements that the kernel touches.
    unsafe { kernel.launch(&device, [1, 1, 1]) }.unwrap_or_else(|error| panic!("{error}"));
    assert_eq!(data.to_vec().unwrap(), Vec::from_iter((0..512).map(|index| 2 * index)));
}
