//! `mma.sync`, whose matrices all lie in the registers of one warp.
//!
//! Lane `4 * g + t` holds the pairs of elements at `2 * t` and `2 * t + 8` along K, of the rows `g` and
//! `g + 8` of A and of column `g` of B. Of the sums it holds the columns `2 * t` and `2 * t + 1` of those rows.

use std::array;

use super::step::Step;
use crate::check::Rule;
use crate::error::Result;
use crate::numeric::{Format, Lanes};
use crate::program::{Mma, Reg};

const K: usize = 16;

impl Step<'_, '_> {
    /// Each product of two elements is exact in `f32`; the sums round to nearest.
    pub fn mma(&mut self, mma @ Mma { format, d, a, b, c }: &Mma) -> Result<()> {
        self.require_full_warp()?;
        let rows = [0, 1].map(|half| self.lines(*format, [a[half], a[half + 2]]));
        let columns = self.lines(*format, [b[0], b[1]]);
        let sums: [[f32; 32]; 4] = array::from_fn(|index| {
            array::from_fn(|lane| {
                let (row, column) = (&rows[index / 2][lane / 4], &columns[column_of(lane, index)]);
                let product: f32 = row.iter().zip(column).map(|(a, b)| a * b).sum();
                f32::from_bits(self.read32(c[index], lane)) + product
            })
        });
        self.follow_product(mma);
        for (&register, sums) in d.iter().zip(sums) {
            self.write(register, |lane| sums[lane].to_bits().into());
        }
        Ok(())
    }

    /// The 8 rows of A or columns of B whose two halves along K these registers hold.
    fn lines(&self, format: Format, halves: [Reg; 2]) -> [[f32; K]; 8] {
        let words = halves.map(|half| self.warp.registers.row(half));
        array::from_fn(|line| {
            array::from_fn(|k| format.single(words[k / 8][4 * line + k % 8 / 2] >> (k % 2 * 16)))
        })
    }

    /// A sum is undefined if its addend is, or any element of its row or its column.
    fn follow_product(&mut self, Mma { d, a, b, c, .. }: &Mma) {
        let taint = [a, b, c].into_iter().flatten().find_map(|&it| self.taint(it, Lanes::MAX));
        let Some((_, cause)) = taint.filter(|_| self.bus.rules().enforce(Rule::Uninitialised))
        else {
            return d.iter().for_each(|&sum| self.warp.definitions.define(sum, Lanes::MAX));
        };
        let holes = |register| self.warp.definitions.holes(register);
        let has_hole = |[low, high]: [Reg; 2], line: usize| {
            (holes(low) | holes(high)) >> (4 * line) & 0xf != 0
        };
        let undefined: [Lanes; 4] = array::from_fn(|index| {
            let depends = |&lane: &usize| {
                has_hole([a[index / 2], a[index / 2 + 2]], lane / 4)
                    || has_hole([b[0], b[1]], column_of(lane, index))
            };
            (0..32).filter(depends).fold(holes(c[index]), |all, lane| all | 1 << lane)
        });
        for (&sum, lanes) in d.iter().zip(undefined) {
            self.warp.definitions.define(sum, Lanes::MAX);
            self.warp.definitions.undefine(sum, lanes, &cause);
        }
    }
}

/// The column of the sum that a lane holds in its register `index`.
fn column_of(lane: usize, index: usize) -> usize {
    lane % 4 * 2 + index % 2
}
