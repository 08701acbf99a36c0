//! Elementwise operations on every element type.

use tlx::*;

use super::{Array, Case, Group, Number};

/// Three elements to a thread: a pair and a single, for the instructions that take pairs.
const SHAPE: &[usize] = &[3 * 128];

pub fn add(group: &mut Group) {
    macro_rules! for_types {
        ($body:ident: $($ty:ident),*) => {$(
            group.add(concat!(stringify!($body), "_", stringify!($ty)), $body::<$ty>);
        )*};
    }
    for_types!(integers: u8, i32, u32, i64, u64);
    for_types!(floats: f16, bf16, f32);
    for_types!(casts_from: bool, u8, i32, u32, i64, u64, f16, bf16, f32);
    group.add("bools", bools);
    group.add("bitcasts", bitcasts);
    group.add("approximations", approximations);
    group.add("scalars_and_constants", scalars_and_constants);
    group.add("division_by_masked_zeros", division_by_masked_zeros);
}

/// Two tiles, equal in some places.
fn operands<T: Number>(case: &Case) -> (Tile<T>, Tile<T>, Array<T>, Array<T>) {
    let ((a, xs), others) = (case.tile::<T>(SHAPE), case.any::<T>(SHAPE));
    let ys = Array::from_fn(SHAPE, |at| if at[0] % 7 == 0 { xs.at(&at) } else { others.at(&at) });
    (a, case.load(&ys), xs, ys)
}

fn comparisons<T: Number>(case: &Case) {
    let (a, b, xs, ys) = operands::<T>(case);
    case.expect(a.eq(b), xs.zip(&ys, |x, y| x == y));
    case.expect(a.ne(b), xs.zip(&ys, |x, y| x != y));
    case.expect(a.lt(b), xs.zip(&ys, |x, y| x < y));
    case.expect(a.le(b), xs.zip(&ys, |x, y| x <= y));
    case.expect(a.gt(b), xs.zip(&ys, |x, y| x > y));
    case.expect(a.ge(b), xs.zip(&ys, |x, y| x >= y));
    let (condition, flags) = case.tile::<bool>(SHAPE);
    let chosen = Array::from_fn(SHAPE, |at| if flags.at(&at) { xs.at(&at) } else { ys.at(&at) });
    case.expect(select(condition, a, b), chosen);
}

fn integers<T: Number + Int>(case: &Case) {
    comparisons::<T>(case);
    let (a, b, xs, ys) = operands::<T>(case);
    let each = |ys: &Array<T>, f: &dyn Fn(i128, i128) -> i128| {
        xs.zip(ys, |x, y| T::of_int(f(x.int(), y.int())))
    };
    let last_bit = 8 * T::TYPE.bytes() as i128 - 1;
    case.expect(a + b, each(&ys, &|x, y| x + y));
    case.expect(a - b, each(&ys, &|x, y| x - y));
    case.expect(a * b, each(&ys, &i128::wrapping_mul));
    case.expect(a.min(b), each(&ys, &i128::min));
    case.expect(a.max(b), each(&ys, &i128::max));
    case.expect(a & b, each(&ys, &|x, y| x & y));
    case.expect(a | b, each(&ys, &|x, y| x | y));
    case.expect(a ^ b, each(&ys, &|x, y| x ^ y));
    case.expect(a << b, each(&ys, &|x, y| x << (y & last_bit)));
    case.expect(a >> b, each(&ys, &|x, y| x >> (y & last_bit)));
    case.expect(!a, each(&ys, &|x, _| !x));
    case.expect(a / 7, each(&ys, &|x, _| x / 7));
    case.expect(a % 12, each(&ys, &|x, _| x % 12));
    let divisors = ys.map(|y| if y.int() == 0 { T::of_int(3) } else { y });
    let divisor = case.load(&divisors);
    case.expect(a / divisor, each(&divisors, &|x, y| x / y));
    case.expect(a % case.load(&divisors), each(&divisors, &|x, y| x % y));
    if T::of_int(-1).int() < 0 {
        case.expect(-a, each(&ys, &|x, _| -x));
        case.expect(a.abs(), each(&ys, &|x, _| x.abs()));
    }
}

fn floats<T: Number + Float>(case: &Case) {
    comparisons::<T>(case);
    let (a, b, xs, ys) = operands::<T>(case);
    // `f64` has more than twice the bits of each type, so rounding twice does no harm.
    let each = |f: fn(f64, f64) -> f64| xs.zip(&ys, |x, y| T::of_float(f(x.float(), y.float())));
    case.expect(a + b, each(|x, y| x + y));
    case.expect(a - b, each(|x, y| x - y));
    case.expect(a * b, each(|x, y| x * y));
    case.expect(a / b, each(|x, y| x / y));
    case.expect(-a, each(|x, _| -x));
    case.expect(a.abs(), each(|x, _| x.abs()));
    case.expect_near(a.min(b), each(|x, y| if x.is_nan() || y < x { y } else { x }), 0.0);
    case.expect_near(a.max(b), each(|x, y| if x.is_nan() || y > x { y } else { x }), 0.0);

    let [xs, ys, zs] = [(); 3].map(|()| case.uniform::<T>(SHAPE, -4.0..4.0));
    let products =
        Vec::from_iter(xs.elements.iter().zip(&ys.elements).map(|(x, y)| x.float() * y.float()));
    let sums = |round: fn(f64) -> f64| {
        Array::from_fn(SHAPE, |at| T::of_float(round(products[at[0]]) + zs.at(&at).float()))
    };
    let (a, b, c) = (case.load(&xs), case.load(&ys), case.load(&zs));
    case.expect(a.mul_add(b, c), sums(|product| product));
    // Neither LLVM nor ptxas may fuse these.
    case.expect(a * b + c, sums(|product| T::of_float(product).float()));
}

fn bools(case: &Case) {
    comparisons::<bool>(case);
    let (a, b, xs, ys) = operands::<bool>(case);
    case.expect(a & b, xs.zip(&ys, |x, y| x & y));
    case.expect(a | b, xs.zip(&ys, |x, y| x | y));
    case.expect(a ^ b, xs.zip(&ys, |x, y| x ^ y));
    case.expect(!a, xs.map(|x| !x));
}

fn casts_from<T: Number>(case: &Case) {
    let (tile, xs) = case.tile::<T>(SHAPE);
    macro_rules! to {
        ($($ty:ty),*) => {$(case.expect(tile.to::<$ty>(), xs.map(Number::cast));)*};
    }
    to!(bool, u8, i32, u32, i64, u64, f16, bf16, f32);
}

fn bitcasts(case: &Case) {
    fn bitcast<T: Number, U: Number>(case: &Case) {
        let (tile, xs) = case.tile::<T>(SHAPE);
        let wanted = xs.map(|x| U::of_bits(x.bits()));
        // The sum shows that the result has its new type.
        case.expect(tile.bitcast::<U>() + U::of_int(1), wanted.map(|x| x.plus(U::of_int(1))));
    }
    bitcast::<f32, i32>(case);
    bitcast::<u32, f32>(case);
    bitcast::<i32, u32>(case);
    bitcast::<u64, i64>(case);
    bitcast::<f16, bf16>(case);
    bitcast::<bf16, f16>(case);
}

/// The tolerances are the PTX manual's, with a rounding to spare.
fn approximations(case: &Case) {
    let (xs, positives) =
        (case.uniform::<f32>(SHAPE, -9.0..9.0), case.uniform::<f32>(SHAPE, 1e-3..9.0));
    let (x, positive) = (case.load(&xs), case.load(&positives));
    let of = |xs: &Array<f32>, f: fn(f64) -> f64| xs.map(|x| f(x.into()) as f32);
    let ulps = |count: f64| count * f64::from(f32::EPSILON);
    case.expect_near(x.exp2(), of(&xs, f64::exp2), ulps(3.0));
    case.expect_near(x.recip(), of(&xs, f64::recip), ulps(2.0));
    case.expect_near(x.tanh(), of(&xs, f64::tanh), 2f64.powi(-11) + ulps(1.0));
    case.expect_near(positive.log2(), of(&positives, f64::log2), ulps(3.0));
    case.expect_near(positive.sqrt(), of(&positives, f64::sqrt), ulps(2.0));
    case.expect_near(positive.rsqrt(), of(&positives, |x| x.sqrt().recip()), ulps(3.0));
    case.expect_scalar(case.scalar(f32::NEG_INFINITY).exp2(), 0.0);
    case.expect_scalar(case.scalar(0.0f32).log2(), f32::NEG_INFINITY);
}

fn scalars_and_constants(case: &Case) {
    fn of<T: Number>(case: &Case) {
        let (tile, xs) = case.tile::<T>(&[40]);
        for &number in &case.any::<T>(&[3]).elements {
            case.expect_scalar(case.scalar(number), number);
            case.expect_scalar(val(number), number);
        }
        let number = xs.elements[5];
        case.expect(tile.ge(case.scalar(number)), xs.map(|x| x >= number));
        case.expect(
            select(tile.lt(number), tile, zeros::<T>([40])),
            xs.map(|x| if x < number { x } else { T::of_int(0) }),
        );
    }
    macro_rules! each {
        ($($ty:ty),*) => {$(of::<$ty>(case);)*};
    }
    each!(bool, u8, i32, u32, i64, u64, f16, bf16, f32);
    case.expect_scalar(val(u64::MAX) >> case.scalar(1u64), u64::MAX >> 1);
    case.expect_scalar(case.scalar(i32::MIN) / case.scalar(-1), i32::MIN);
    case.expect_scalar(val(i32::MIN) / -1, i32::MIN);
    case.expect_scalar(val(i64::MIN) % val(-1i64), 0);
    case.expect_scalar(case.scalar(-7) / case.scalar(0), -7);
    case.expect_scalar(case.scalar(7u64) % case.scalar(0u64), 0);
    case.expect_scalar(case.scalar(1000).div_ceil(case.scalar(128)), 8);
    case.expect_scalar(case.scalar(bf16::ONE) * 0.1, bf16::from_f32(0.1));
    case.expect_scalar(case.scalar(f16::ONE).mul_add(3.0, 0.5), f16::from_f32(3.5));
}

/// A divisor of zero must not let LLVM conclude that the mask always holds.
fn division_by_masked_zeros(case: &Case) {
    let divisors = case.whole::<i32>(&[100], 1..=50);
    let (index, (dividend, dividends)) = (arange(128), case.tile::<i32>(&[128]));
    let mask = index.lt(case.scalar(100));
    let wanted = dividends.slice(&[0], &[100]).zip(&divisors, |x, y| x / y);
    let quotient = dividend / (case.pointer(&divisors) + index).load_masked(mask, 0);
    let padded = Array::from_fn(&[128], |_| -1).patched(&[0], &wanted);
    case.expect(select(mask, quotient, -1), padded);
    let remainder = case.scalar(1000u32)
        % (case.pointer(&divisors.map(Number::cast)) + index).load_masked(mask, 0u32);
    let wanted = divisors.map(|y| 1000 % y as u32);
    case.expect(remainder.slice([0], [100]), wanted);
}
