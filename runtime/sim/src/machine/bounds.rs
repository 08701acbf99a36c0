//! Indices that the source meant to stay within an array.
//!
//! An address cannot tell: past a buffer's last stage lies the next buffer.

use super::step::Step;
use crate::check::Rule;
use crate::error::Result;
use crate::numeric::each_lane;
use crate::program::BoundedIndex;

impl Step<'_, '_> {
    pub fn check_bounds(
        &self,
        BoundedIndex { name, unit, count, index }: &BoundedIndex,
    ) -> Result<()> {
        let mut indices = each_lane(self.lanes).map(|lane| self.read32(*index, lane));
        match indices.find(|index| index >= count) {
            Some(index) if self.bus.rules().enforce(Rule::Bounds) => {
                let (index, plural) = (index as i32, if *count == 1 { "" } else { "s" });
                let headline =
                    format!("`{name}` has {count} {unit}{plural} here, and no {unit} {index}");
                let cure = format!("keep the index within `0..{count}`");
                let user = self.party(self.pc, "uses it");
                Err(self.bus.finding(Rule::Bounds, &headline, &[user], &cure))
            }
            _ => Ok(()),
        }
    }
}
