//! Tensor maps that a kernel builds or changes.

use super::step::Step;
use crate::error::Result;
use crate::numeric::{Type, each_lane};
use crate::program::{Address, TensorMapEdit};

impl Step<'_, '_> {
    pub fn acquire_tensor_map(&mut self, map: Address) -> Result<()> {
        for lane in each_lane(self.lanes) {
            if let Some((_, address)) = self.place(map, lane, 1)?.checked() {
                self.act_as(lane);
                self.bus.check().acquire_tensor_map(address);
            }
        }
        Ok(())
    }

    pub fn edit_tensor_map(&mut self, edit: &TensorMapEdit) -> Result<()> {
        match *edit {
            TensorMapEdit::Replace { map, field, value } => {
                for lane in each_lane(self.lanes) {
                    let (place, value) = (self.place(map, lane, 64)?, self.read(value, lane));
                    field.set(self.bus.write(place, 128)?, value)?;
                }
            }
            TensorMapEdit::Publish { to, from } => {
                self.uniform(to.base, Type::B64)?;
                let lane = self.first_lane();
                let (to, from) = (self.place(to, lane, 64)?, self.place(from, lane, 4)?);
                let map = self.bus.read(from, 128)?.to_vec();
                self.bus.write(to, 128)?.copy_from_slice(&map);
            }
        }
        Ok(())
    }
}
