//! A tuple of variants is a variant, which applies each member in turn.

use std::ops::Range;

use tlx::*;

use crate::manner::Manner;
use crate::{Area, At, Sequence, Strip, Variant, Vectors, Visit};

macro_rules! tuple {
    ($($member:ident $index:tt),*) => {
        impl<$($member: Variant),*> Variant for ($($member,)*) {
            fn score(self, score: Tile<f32>, at: At) -> Tile<f32> {
                let manners = [$(self.$index.manner()),*];
                let mut scores = Scores { values: score, unit: at.unit };
                $(if manners[$index].transforms {
                    let unit = match manners[$index].has_own_unit {
                        false => scores.unit,
                        true if leader(&manners) == Some($index) => at.unit,
                        true => self.$index.unit(at.scale),
                    };
                    let values = self.$index.score(scores.in_unit(unit), at.with_unit(unit));
                    scores = Scores { values, unit };
                })*
                scores.in_unit(at.unit)
            }

            fn unit(self, scale: F32) -> F32 {
                match leader(&[$(self.$index.manner()),*]) {
                    $(Some($index) => self.$index.unit(scale),)*
                    _ => scale,
                }
            }

            fn activation(self, score: Tile<f32>, at: At) -> Option<Tile<f32>> {
                only("activation", [$(self.$index.activation(score, at)),*])
            }

            fn normalise(self, power: Tile<f32>, one: Tile<f32>) -> Option<(Tile<f32>, Tile<f32>)> {
                only("normalise", [$(self.$index.normalise(power, one)),*])
            }

            fn sink(self, sequence: Sequence) -> Option<F32> {
                only("sink", [$(self.$index.sink(sequence)),*])
            }

            fn dropout(self, mut weights: Tile<f32>, at: At) -> Tile<f32> {
                $(weights = self.$index.dropout(weights, at);)*
                weights
            }

            fn unscaled_dropout(self, mut weights: Tile<f32>, at: At) -> Tile<f32> {
                $(weights = self.$index.unscaled_dropout(weights, at);)*
                weights
            }

            fn kept_scale(self) -> Option<F32> {
                joined([$(self.$index.kept_scale()),*], |a, b| a * b)
            }

            fn visible(self, at: At) -> Option<Tile<bool>> {
                joined([$(self.$index.visible(at)),*], |a, b| a & b)
            }

            fn all_visible(self, area: Area) -> Bool {
                let own = [$(self.$index.manner().masks.then(|| self.$index.all_visible(area))),*];
                joined(own, |a, b| a & b).unwrap_or_else(|| val(true))
            }

            fn keys(self, area: Area) -> Option<(I32, I32)> {
                joined([$(self.$index.keys(area)),*], overlap)
            }

            fn queries(self, area: Area) -> Option<(I32, I32)> {
                joined([$(self.$index.queries(area)),*], overlap)
            }

            fn list(self, strip: Strip) -> Option<Range<I32>> {
                let (lister, entries) =
                    None$(.or_else(|| Some(($index, self.$index.list(strip)?))))*?;
                $(assert!(
                    $index == lister || !self.$index.manner().skips_without_mask,
                    "beside blocks or another list, a variant's `keys`, `queries` and `list` hide \
                     nothing; give it `visible` too"
                );)*
                Some(entries)
            }

            fn visit(self, strip: Strip, entry: I32) -> Visit {
                $(if dry_run(|| self.$index.list(strip).is_some()) {
                    return self.$index.visit(strip, entry);
                })*
                Visit::new(entry)
            }

            fn query(self, mut queries: Tile<f32>, at: Vectors) -> Tile<f32> {
                $(queries = self.$index.query(queries, at);)*
                queries
            }

            fn key(self, mut keys: Tile<f32>, at: Vectors) -> Tile<f32> {
                $(keys = self.$index.key(keys, at);)*
                keys
            }

            fn output(self, mut outputs: Tile<f32>, at: Vectors) -> Tile<f32> {
                $(outputs = self.$index.output(outputs, at);)*
                outputs
            }

            fn ties_sequences(self) -> Option<Bool> {
                joined([$(self.$index.ties_sequences()),*], |a, b| a | b)
            }

            fn prefetch(self, at: At) {
                $(self.$index.prefetch(at);)*
            }

            fn manner(self) -> Manner {
                [$(self.$index.manner()),*].into_iter().fold(Manner::default(), Manner::with)
            }

            fn survey(self, at: At, block: [usize; 2]) -> Option<Bounds> {
                joined([$(self.$index.survey(at, block)),*], |a, b| Bounds {
                    all: a.all & b.all,
                    any: a.any & b.any,
                    is_derived: a.is_derived && b.is_derived,
                })
            }
        }
    };
}

tuple!(A 0, B 1);
tuple!(A 0, B 1, C 2);
tuple!(A 0, B 1, C 2, D 3);
tuple!(A 0, B 1, C 2, D 3, E 4);

#[derive(Clone, Copy)]
struct Scores {
    values: Tile<f32>,
    unit: F32,
}

impl Scores {
    fn in_unit(self, unit: F32) -> Tile<f32> {
        match self.unit.is(unit) || self.unit.literal().is_some_and(|it| unit.literal() == Some(it))
        {
            true => self.values,
            false => self.values * (self.unit * unit.recip()),
        }
    }
}

/// The member whose unit the tuple has: the first that needs its own, or else the first that has any.
fn leader(manners: &[Manner]) -> Option<usize> {
    let first = |is_fit: fn(&Manner) -> bool| manners.iter().position(is_fit);
    first(|it| it.has_own_unit).or(first(|it| it.transforms))
}

fn joined<T, const N: usize>(each: [Option<T>; N], join: impl Fn(T, T) -> T) -> Option<T> {
    each.into_iter().flatten().reduce(join)
}

fn only<T, const N: usize>(method: &str, each: [Option<T>; N]) -> Option<T> {
    joined(each, |_, _| panic!("two members of a tuple have `{method}`; make one variant of both"))
}

fn overlap(a: (I32, I32), b: (I32, I32)) -> (I32, I32) {
    (a.0.max(b.0), a.1.min(b.1))
}
