//! What `differentiate` refuses, and what it knows at build time. `tests/compiler/tests/derivatives.rs` checks
//! its numbers.

use tlx::*;

type Function = fn(Tile<f32>, Ptr<f32>) -> Tile<f32>;

#[tlx::kernel]
fn inspect(function: &Function, look: &dyn Fn(Differentiated), data: Ptr<f32>) {
    look(differentiate((data + arange(128)).load(), |x| function(x, data)));
}

fn refusal(function: Function) -> Option<String> {
    inspect(&function, &drop).err().map(|error| error.to_string())
}

#[tlx::device]
fn squared_often(mut x: Tile<f32>, _: Ptr<f32>) -> Tile<f32> {
    for _ in val(0)..3 {
        x *= x;
    }
    x
}

#[test]
fn what_is_not_elementwise_arithmetic_is_refused_at_its_line() {
    let text = refusal(|x, _| x - x.reduce_max(0)).unwrap();
    assert!(text.contains("no derivative") && text.contains("x.reduce_max(0)"), "{text}");
    assert!(refusal(squared_often).unwrap().contains("with_slopes"));
    assert!(refusal(|x, _| (x.bitcast::<i32>() + 1).bitcast()).is_some());
}

#[test]
fn it_passes_where_the_result_does_not_need_it() {
    assert_eq!(refusal(|x, data| with_slopes(squared_often(x, data), [(x, x)])), None);
    assert_eq!(refusal(|x, _| select(x.lt(x.reduce_max(0)), x, 0.0)), None);
    assert_eq!(refusal(|x, data| x + (data + x.to::<i32>()).load()), None);
}

#[test]
fn a_slope_of_one_and_unused_hooks_are_known_at_build_time() {
    let expect = |function: Function, has_slope: bool, has_hooks: bool| {
        let look = |it: Differentiated| {
            assert_eq!((it.slope().is_some(), it.has_hooks()), (has_slope, has_hooks));
        };
        inspect(&function, &look).unwrap();
    };
    expect(|x, data| x + data.load(), false, false);
    expect(|x, data| x + on_gradient(data.load(), drop), false, true);
    expect(|x, data| x * on_gradient(data.load(), drop).gt(0.0).to::<f32>(), true, false);
}
