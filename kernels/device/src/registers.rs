//! How the parts that all pipelines share spare registers for a variant. No choice changes a result.
//!
//! Each pipeline makes its own such choices in one `Registers`.

use tlx::*;

use crate::rules::Features;

#[derive(Clone, Copy, State)]
pub(crate) struct SharedRegisters {
    /// Works out the rows' bounds at each backward step, where a plain kernel keeps them.
    pub recomputes_bounds: bool,
    /// Puts one branch around both of the window's, so that most blocks take one and not two. With a
    /// transform's slopes, ptxas would then spill.
    pub nests_branches: bool,
    /// Finishes each row sum before dropout, which would otherwise keep P in two forms.
    pub settles_sums: bool,
}

impl Features {
    pub fn registers(self) -> SharedRegisters {
        SharedRegisters {
            recomputes_bounds: !self.is_plain(),
            nests_branches: !self.transforms,
            settles_sums: self.drops,
        }
    }
}
