//! Arithmetic and ranges give what Rust's give, at the limits of their types.

mod interpreter;

use tlx::*;

fn stores<T: std::fmt::Display>(numbers: impl IntoIterator<Item = T>) -> Vec<String> {
    numbers.into_iter().map(|number| format!("store {number}")).collect()
}

fn ceiling(a: i128, b: i128) -> i128 {
    a / b + i128::from(a % b != 0 && (a < 0) == (b < 0))
}

macro_rules! integers {
    ($($test:ident: $ty:ty),*) => {$(
        #[test]
        fn $test() {
            #[tlx::kernel]
            fn kernel(&[a, b]: &[$ty; 2], out: Ptr<$ty>) {
                let (x, y) = (val(a), val(b));
                for result in [x.div_ceil(y), x.div_ceil(b), x / y, x % y, x + y, x - y, x * y] {
                    out.store(result);
                }
                for result in [x << y, x >> y, x.min(y), x.max(y), x.clamp(y.min(3), y.max(3)), !x] {
                    out.store(result);
                }
            }
            let (least, most) = (<$ty>::MIN, <$ty>::MAX);
            let edges = [least, least + 1, !7, !0, 0, 1, 2, 8, most / 2 + 1, most - 5, most - 1, most];
            for (a, b) in edges.into_iter().flat_map(|a| edges.map(|b| (a, b))).filter(|it| it.1 != 0) {
                let up = ceiling(a.into(), b.into()) as $ty;
                let right = [
                    up, up, a.wrapping_div(b), a.wrapping_rem(b),
                    a.wrapping_add(b), a.wrapping_sub(b), a.wrapping_mul(b),
                    a.wrapping_shl(b as u32), a.wrapping_shr(b as u32),
                    a.min(b), a.max(b), a.clamp(b.min(3), b.max(3)), !a,
                ];
                assert_eq!(interpreter::run(&kernel(&[a, b]).unwrap(), &[0]), stores(right), "{a}, {b}");
            }
        }
    )*};
}

integers!(signed_8: i8, signed_16: i16, signed_32: i32, signed_64: i64);
integers!(unsigned_8: u8, unsigned_16: u16, unsigned_32: u32, unsigned_64: u64);

#[test]
fn floats() {
    #[tlx::kernel]
    fn kernel(number: &f32, out: Ptr<f32>) {
        let x = val(*number);
        let back = x.to::<i32>().to();
        for result in [x.clamp(-1.0, 1.0), x.clamp(0.0, 0.0), x.min(0.5), x.max(0.5), x.abs(), back]
        {
            out.store(result);
        }
    }
    for x in [f32::NAN, f32::NEG_INFINITY, f32::MIN, -1.0, -0.0, 0.0, 1e-45, 0.7, f32::INFINITY] {
        let back = x as i32 as f32;
        let right = [x.clamp(-1.0, 1.0), x.clamp(0.0, 0.0), x.min(0.5), x.max(0.5), x.abs(), back];
        assert_eq!(interpreter::run(&kernel(&x).unwrap(), &[0]), stores(right), "{x}");
    }
}

#[derive(Clone, Copy, Debug)]
enum Adaptor {
    Rev,
    Step(i32),
    DeviceStep(i32),
}

#[tlx::kernel]
fn turns(adaptors: &[Adaptor], is_inclusive: &bool, out: Ptr<i32>, a: I32, b: I32) {
    let start = if *is_inclusive { a..=b } else { a..b };
    let range = adaptors.iter().fold(start, |range, adaptor| match *adaptor {
        Adaptor::Rev => range.rev(),
        Adaptor::Step(step) => range.step_by(step),
        Adaptor::DeviceStep(step) => range.step_by(val(step)),
    });
    for i in range {
        out.store(i);
    }
}

/// The same numbers by Rust's own adaptors, if they are few. They count the positions in the range,
/// since an inclusive range of `i32` cannot reverse its steps.
fn plain_turns(adaptors: &[Adaptor], is_inclusive: bool, a: i32, b: i32) -> Option<Vec<i64>> {
    trait Positions: DoubleEndedIterator<Item = usize> + ExactSizeIterator {}
    impl<I: DoubleEndedIterator<Item = usize> + ExactSizeIterator> Positions for I {}

    let count = (i64::from(b) - i64::from(a) + i64::from(is_inclusive)).max(0) as usize;
    let mut positions: Box<dyn Positions> = Box::new(0..count);
    for adaptor in adaptors {
        positions = match *adaptor {
            // Rust would take long over steps whose product overflows.
            _ if positions.len() <= 1 => break,
            Adaptor::Rev => Box::new(positions.rev()),
            Adaptor::Step(n) | Adaptor::DeviceStep(n) => Box::new(positions.step_by(n as usize)),
        };
    }
    (positions.len() < 20).then(|| positions.map(|at| i64::from(a) + at as i64).collect())
}

#[test]
fn ranges() {
    use Adaptor::*;
    let (least, most) = (i32::MIN, i32::MAX);
    let edges = [least, least + 1, least + 4, -1, 0, 5, 2_000_000_000, most - 2, most - 1, most];
    let each =
        [Rev, Step(1), Step(3), Step(1 << 29), Step(1 << 30), DeviceStep(2), DeviceStep(most)];
    let mut chains = vec![vec![]];
    for at in 0..1 + each.len() + each.len().pow(2) {
        chains.extend(each.map(|last| [&chains[at][..], &[last]].concat()));
    }
    for (chain, is_inclusive) in chains.iter().flat_map(|chain| [(chain, false), (chain, true)]) {
        let kernel = turns(chain, &is_inclusive).unwrap();
        for (a, b) in edges.into_iter().flat_map(|a| edges.map(|b| (a, b))) {
            let Some(right) = plain_turns(chain, is_inclusive, a, b) else { continue };
            let got = interpreter::run(&kernel, &[0, a, b]);
            assert_eq!(got, stores(right), "{chain:?} from {a} to {b}, {is_inclusive}");
        }
    }
}

#[test]
fn a_device_step_that_is_not_positive_leaves_the_first_number() {
    for step in [0, -1, i32::MIN] {
        let kernel = turns(&[Adaptor::DeviceStep(step)], &true).unwrap();
        assert_eq!(interpreter::run(&kernel, &[0, i32::MIN, i32::MAX]), stores([i32::MIN]));
    }
}
