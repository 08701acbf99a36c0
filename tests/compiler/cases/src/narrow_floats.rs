//! Conversions to and from FP8, FP6, FP4 and scales, stochastic rounding, and the MXFP8 quantiser.

use tlx::*;
use tlx_abi::Arch::Sm100a;

use super::{Array, Case, Group, Number};

pub fn add(group: &mut Group) {
    group.add("fp8", |case| {
        bytes::<e4m3>(case, E4M3);
        bytes::<e5m2>(case, E5M2);
        case.shows("cvt.rn.satfinite.e4m3x2.f32");
        case.shows("cvt.rn.f16x2.e5m2x2");
    });
    group.add_for(Sm100a, "fp6", |case| {
        bytes::<e2m3>(case, E2M3);
        bytes::<e3m2>(case, E3M2);
    });
    group.add_for(Sm100a, "fp4", fp4);
    group.add("scales", scales);
    group.add_for(Sm100a, "stochastic", stochastic);
    group.add_for(Sm100a, "mxfp8", mxfp8);
    group.add("small_integers", small_integers);
}

/// The bits of a signed format's exponent and fraction, and its largest number.
#[derive(Clone, Copy)]
struct Format(i32, i32, f32);

const E4M3: Format = Format(4, 3, 448.0);
const E5M2: Format = Format(5, 2, 57344.0);
const E2M3: Format = Format(2, 3, 7.5);
const E3M2: Format = Format(3, 2, 28.0);
const E2M1: Format = Format(2, 1, 6.0);

impl Format {
    fn sign(self) -> u8 {
        1 << (self.0 + self.1)
    }

    /// The finite magnitudes, by their codes.
    fn magnitudes(self) -> Vec<f32> {
        let (steps, bias) = (1 << self.1, (1 << (self.0 - 1)) - 1);
        let of_code = |code: i32| match (code / steps, (code % steps) as f32 / steps as f32) {
            (0, fraction) => fraction * 2f32.powi(1 - bias),
            (exponent, fraction) => (1.0 + fraction) * 2f32.powi(exponent - bias),
        };
        (0..).map(of_code).take_while(|&magnitude| magnitude <= self.2).collect()
    }

    fn encode(self, x: f32) -> u8 {
        if x.is_nan() {
            return self.sign() - 1;
        }
        let miss = |(code, magnitude): &(usize, f32)| {
            ((x.abs().min(self.2) - magnitude).abs().to_bits(), code % 2)
        };
        let (code, _) = self.magnitudes().into_iter().enumerate().min_by_key(miss).unwrap();
        code as u8 | if x.is_sign_negative() { self.sign() } else { 0 }
    }

    fn round(self, x: f32) -> f32 {
        let code = self.encode(x);
        let magnitude = self.magnitudes().get(usize::from(code % self.sign())).copied();
        magnitude.unwrap_or(f32::NAN) * if code < self.sign() { 1.0 } else { -1.0 }
    }

    /// Each number of the format, each tie between two, and then numbers of every size.
    fn trials(self, case: &Case, shape: &[usize]) -> Array<f32> {
        let (mut xs, magnitudes) = (case.any::<f32>(shape), self.magnitudes());
        let edges = magnitudes.windows(2).flat_map(|pair| [pair[1], pair[0].midpoint(pair[1])]);
        xs.elements.iter_mut().zip(edges.flat_map(|x| [x, -x])).for_each(|(x, edge)| *x = edge);
        xs
    }
}

fn bytes<T: Narrow>(case: &Case, format: Format) {
    // 5 elements to a thread leave the last conversion short.
    let xs = format.trials(case, &[5, 128]);
    let narrow = case.load(&xs).to::<T>();
    case.expect(narrow.bitcast::<u8>(), xs.map(|x| format.encode(x)));
    case.expect(narrow.to::<f32>(), xs.map(|x| format.round(x)));
    case.expect(narrow.to::<bf16>(), xs.map(|x| format.round(x).cast()));

    let (halves, hs) = case.tile::<f16>(&[256]);
    let (wanted, positive) =
        (hs.map(|h| if h > f16::ZERO { h.to_f32() } else { -1.5 }), halves.gt(0.0));
    let chosen = select(positive, halves.to::<T>(), full::<f32>([256], -1.5).to::<T>());
    case.expect(chosen.to::<f16>(), wanted.map(|x| format.round(x).cast()));
    case.expect_scalar(case.scalar(3).to::<T>().to::<i32>(), 3);
    case.expect(zeros::<T>([4]).bitcast::<u8>(), Array::from_fn(&[4], |_| 0));
}

fn fp4(case: &Case) {
    let xs = E2M1.trials(case, &[16, 48]);
    let pairs = case.load(&xs).to::<e2m1x2>();
    let half = |at: Shape, i: usize| E2M1.encode(xs.at(&[at[0], 2 * at[1] + i])) << (4 * i);
    case.expect(pairs.bitcast::<u8>(), Array::from_fn(&[16, 24], |at| half(at, 0) | half(at, 1)));
    case.expect(pairs.to::<f32>(), xs.map(|x| E2M1.round(x)));
    case.shows("cvt.rn.satfinite.e2m1x2.f32");
    case.lacks("through shared memory");
}

/// The power of two at or above a magnitude.
fn scale_of(x: f32) -> u8 {
    let covers = |&byte: &u8| 2f64.powi(i32::from(byte) - 127) >= x.abs().into();
    if x.is_nan() { 255 } else { (0..254).find(covers).unwrap_or(254) }
}

fn value_of(scale: u8) -> f32 {
    if scale == 255 { f32::NAN } else { 2f64.powi(i32::from(scale) - 127) as f32 }
}

fn scales(case: &Case) {
    let xs = case.any::<f32>(&[384]).map(f32::abs);
    case.expect(case.load(&xs).to::<e8m0>().bitcast::<u8>(), xs.map(scale_of));
    let every = Array::from_fn(&[256], |at| at[0] as u8);
    case.expect(case.load(&every).bitcast::<e8m0>().to::<f32>(), every.map(value_of));
}

fn stochastic(case: &Case) {
    // A thread holds a row, whose elements share their random bits.
    let rows = Layout::new().along(0, 128, 1);
    let (xs, random) = (case.uniform::<f32>(&[128, 4], 1.0..2.0), case.any::<u32>(&[128, 1]));
    let x = require_layout(case.load(&xs), &rows);
    let bits = case.load(&random).broadcast_to([128, 4]);
    let carried = |dropped: u32| {
        Array::from_fn(&[128, 4], |at| {
            let own = random.at(&at) >> (at[1] % 2 * 16) & ((1 << dropped) - 1);
            f32::from_bits((xs.at(&at).to_bits() + own) >> dropped << dropped)
        })
    };
    case.expect(stoch_round::<bf16>(x, bits).to::<f32>(), carried(16));
    case.expect(stoch_round::<f16>(x, bits).to::<f32>(), carried(13));

    // These two hold however the elements of a word share out its bits.
    fn extremes<T: Narrow>(case: &Case, format: Format, xs: &Array<f32>) {
        let (x, unit) = (case.load(xs), 0.5f32.powi(format.1));
        let with =
            |bits: u32| stoch_round::<T>(x, case.scalar(bits).broadcast_to(x.shape())).to::<f32>();
        let limited = |x: f32| x.clamp(-format.2, format.2);
        case.expect(with(0), xs.map(|x| limited((x / unit).trunc() * unit)));
        case.expect(
            with(u32::MAX),
            xs.map(|x| limited(((x / unit).abs().ceil() * unit).copysign(x))),
        );
    }
    let mut xs = case.whole::<f32>(&[128, 4], 256..=511).map(|x| x / 256.0);
    xs.elements[..3].copy_from_slice(&[-1.3, 1e9, -1e9]);
    extremes::<e4m3>(case, E4M3, &xs);
    extremes::<e5m2>(case, E5M2, &xs);
    extremes::<e2m3>(case, E2M3, &xs);
    extremes::<e3m2>(case, E3M2, &xs);
    case.shows("cvt.rs.satfinite.e4m3x4.f32");
}

fn mxfp8(case: &Case) {
    fn check<T: Fp8>(
        case: &Case,
        (data, scales): (Tile<T>, Tile<e8m0>),
        format: Format,
        xs: &Array<f32>,
        rows: usize,
    ) {
        let wanted = Array::from_fn(&[128, 2], |at| {
            let block = xs.slice(&[at[0] / rows * rows, at[1] * 32], &[rows, 32]).elements;
            scale_of(block.into_iter().map(f32::abs).fold(0.0, f32::max) / format.2)
        });
        let scaled = |at: Shape| xs.at(&at) / value_of(wanted.at(&[at[0], at[1] / 32]));
        case.expect(
            data.bitcast::<u8>(),
            Array::from_fn(&xs.shape, |at| format.encode(scaled(at))),
        );
        case.expect(scales.bitcast::<u8>(), wanted);
    }
    let sizes =
        case.whole::<i32>(&[128, 1], -40..=40).map(|e| if e % 9 == 0 { 0.0 } else { 2f32.powi(e) });
    let xs = case.uniform::<f32>(&[128, 64], -1.0..1.0).zip(&sizes, |x, size| x * size);
    let x = case.as_accumulator(case.load(&xs));
    check::<e4m3>(case, to_mxfp8_block(x), E4M3, &xs, 1);
    check::<e5m2>(case, to_mxfp8_32x32_block(x), E5M2, &xs, 32);
    case.shows("redux.sync.max.f32");
    case.lacks("through shared memory");
}

fn small_integers(case: &Case) {
    let ((bytes, xs), (floats, fs)) = (case.tile::<u8>(&[256]), case.tile::<f32>(&[256]));
    let signed = bytes.bitcast::<i8>();
    case.expect((signed >> 1).to::<i32>(), xs.map(|x| (x as i8 >> 1).into()));
    case.expect(
        (signed.to::<i16>() * 300).to::<f32>(),
        xs.map(|x| i16::from(x as i8).wrapping_mul(300).into()),
    );
    case.expect(floats.to::<i8>().to::<i32>(), fs.map(|x| (x as i8).into()));
    case.expect(floats.to::<i16>().to::<i32>(), fs.map(|x| (x as i16).into()));
    case.expect(floats.to::<u16>().to::<u32>(), fs.map(|x| (x as u16).into()));
}
