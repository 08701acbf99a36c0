//! Accesses that leave the array which the source meant, for memory that is just as valid.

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
        let Some(index) = indices.find(|index| index >= count) else { return Ok(()) };
        let (index, plural) = (index as i32, if *count == 1 { "" } else { "s" });
        self.report_overrun(
            &format!("`{name}` has {count} {unit}{plural} here, and no {unit} {index}"),
            &format!("keep the index within `0..{count}`"),
        )
    }

    pub fn report_row_overrun(&self) -> Result<()> {
        self.report_overrun(
            "a TMA store writes past the tensor's last column, up to a multiple of 16 bytes",
            "give the tensor rows that are a multiple of 16 bytes, or store through pointers",
        )
    }

    fn report_overrun(&self, headline: &str, cure: &str) -> Result<()> {
        if !self.bus.rules().enforce(Rule::Bounds) {
            return Ok(());
        }
        Err(self.bus.finding(Rule::Bounds, headline, &[self.party(self.pc, "goes outside")], cure))
    }
}
