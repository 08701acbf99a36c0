//! Ranges with a device bound.

use std::ops::{Range, RangeInclusive};

use tlx_ir::{Compare, Error};

use crate::operand::{Number, Source};
use crate::trace::refuse;
use crate::{Bool, I32, IntoI32, State, U32, select, val};

/// What `a..b` or `a..=b` gives if a bound is an [`I32`]. A `for` over it is a loop on the device,
/// which takes the numbers that Rust's range would.
#[derive(Clone, Copy, Debug, State)]
#[must_use]
pub struct DeviceRange(Form);

#[derive(Clone, Copy, Debug, State)]
enum Form {
    /// `start..end`, whose counter can stop at `end`.
    HalfOpen {
        start: I32,
        end: I32,
    },
    Stepped(Stepped),
}

/// A range that may have no number after its last, at which a counter could stop.
#[derive(Clone, Copy, Debug, State)]
struct Stepped {
    has_items: Bool,
    first: I32,
    /// The farthest number that it may take.
    bound: I32,
    /// How many numbers lie between two of its own, if any may.
    gap: Option<U32>,
    descends: bool,
}

/// How a loop counts through a range.
pub(crate) struct Counter {
    pub first: I32,
    pub step: I32,
    /// The loop goes on while its number stands in this `order` to `end`.
    pub end: I32,
    pub order: Compare,
    /// Whether the first turn runs, if the number is compared before each step and not after it,
    /// when it may have wrapped.
    pub has_items: Option<Bool>,
}

impl DeviceRange {
    /// `start..end`, for code that has no tlx attribute.
    #[track_caller]
    pub fn new(start: impl IntoI32, end: impl IntoI32) -> Self {
        Self(Form::HalfOpen { start: start.into_i32(), end: end.into_i32() })
    }

    #[track_caller]
    fn inclusive(first: impl IntoI32, last: impl IntoI32) -> Self {
        let (first, bound) = (first.into_i32(), last.into_i32());
        Self(Form::Stepped(Stepped::ascending(first.le(bound), first, bound)))
    }

    /// Takes the first number and then each `step`-th. A build-time `step` must be positive; a
    /// device one that is not leaves only the first number.
    #[track_caller]
    pub fn step_by(self, step: impl IntoI32) -> Self {
        let gap = match step.source() {
            Source::Int(known @ ..=0) => refuse(
                Error::new(format!("a step is positive, not {known}")).help("`rev` counts down"),
            ),
            Source::Int(known) => val(u32::try_from(known - 1).unwrap_or(u32::MAX)),
            _ => (step.into_i32().max(0) - 1).to(),
        };
        let range = self.stepped();
        let gap = match range.gap {
            // The steps multiply.
            Some(earlier) => {
                let [a, b] = [earlier.to::<u64>(), gap.to()];
                (a * b + a + b).min(u32::MAX).to()
            }
            None => gap,
        };
        Self(Form::Stepped(Stepped { gap: Some(gap), ..range }))
    }

    /// The same numbers, last first.
    #[track_caller]
    pub fn rev(self) -> Self {
        let range = self.stepped();
        let last = match range.gap {
            Some(gap) => {
                let span = range.span();
                range.back(range.bound, select(gap.ge(span), span, span % (gap + 1)))
            }
            None => range.bound,
        };
        let (bound, descends) = (range.first, !range.descends);
        Self(Form::Stepped(Stepped { first: last, bound, descends, ..range }))
    }

    #[track_caller]
    fn stepped(self) -> Stepped {
        match self.0 {
            Form::HalfOpen { start, end } => Stepped::ascending(start.lt(end), start, end - 1),
            Form::Stepped(range) => range,
        }
    }

    #[track_caller]
    pub(crate) fn counter(self) -> Counter {
        match self.0 {
            Form::HalfOpen { start, end } => {
                Counter { first: start, step: val(1), end, order: Compare::Lt, has_items: None }
            }
            Form::Stepped(range) => {
                let (size, end) = match range.gap {
                    Some(gap) => ((gap + 1).to(), range.back(range.bound, gap.min(range.span()))),
                    None => (val(1), range.bound),
                };
                let (step, order) =
                    if range.descends { (-size, Compare::Gt) } else { (size, Compare::Lt) };
                Counter { first: range.first, step, end, order, has_items: Some(range.has_items) }
            }
        }
    }
}

impl Stepped {
    fn ascending(has_items: Bool, first: I32, bound: I32) -> Self {
        Self { has_items, first, bound, gap: None, descends: false }
    }

    /// The distance from the first number to the bound, if the range has items.
    #[track_caller]
    fn span(self) -> U32 {
        if self.descends { self.first - self.bound } else { self.bound - self.first }.to()
    }

    /// `number`, moved against the range's direction.
    #[track_caller]
    fn back(self, number: I32, distance: U32) -> I32 {
        if self.descends { number + distance.to::<i32>() } else { number - distance.to::<i32>() }
    }
}

/// `start..end`, at build time or on the device.
#[track_caller]
pub fn range<A: Bound<B>, B>(start: A, end: B) -> A::Range {
    start.until(end)
}

/// `start..=end`, likewise.
#[track_caller]
pub fn range_inclusive<A: Bound<B>, B>(start: A, end: B) -> A::Inclusive {
    start.through(end)
}

#[diagnostic::on_unimplemented(
    message = "there is no range from `{Self}` to `{End}`",
    note = "bounds are build-time values of one type, or at least one is an `I32`"
)]
pub trait Bound<End> {
    type Range;
    type Inclusive;

    #[track_caller]
    fn until(self, end: End) -> Self::Range;

    #[track_caller]
    fn through(self, end: End) -> Self::Inclusive;
}

impl<T: PartialOrd> Bound<T> for T {
    type Range = Range<T>;
    type Inclusive = RangeInclusive<T>;

    fn until(self, end: T) -> Range<T> {
        self..end
    }

    fn through(self, end: T) -> RangeInclusive<T> {
        self..=end
    }
}

impl<End: IntoI32> Bound<End> for I32 {
    type Range = DeviceRange;
    type Inclusive = DeviceRange;

    fn until(self, end: End) -> DeviceRange {
        DeviceRange::new(self, end)
    }

    fn through(self, end: End) -> DeviceRange {
        DeviceRange::inclusive(self, end)
    }
}

impl<Start: Number + IntoI32> Bound<I32> for Start {
    type Range = DeviceRange;
    type Inclusive = DeviceRange;

    fn until(self, end: I32) -> DeviceRange {
        DeviceRange::new(self, end)
    }

    fn through(self, end: I32) -> DeviceRange {
        DeviceRange::inclusive(self, end)
    }
}
