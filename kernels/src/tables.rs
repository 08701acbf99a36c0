//! Checking that a variant's tables have an element for each head, sequence, query and key.

use tlx_runtime::{Bundle, Complaint, Device, Kernel, Result};

use crate::checks::refuse;
use crate::guard::Results;
use crate::own::{self, Arguments};
use crate::problem::Problem;
use crate::selection::Build;

/// The kernel that checks what the host cannot.
pub(crate) struct Tables<'a> {
    kernel: &'a Kernel,
    bundle: &'a Bundle,
}

impl<'a> Tables<'a> {
    /// Refuses a table that is too short for the heads or the batch. `None` if nothing else can be wrong.
    pub fn of(device: &Device, problem: &Problem<'a>, pass: &Build) -> Result<Option<Self>> {
        let Some(kernel) = problem.companion(device, pass, "tables") else { return Ok(None) };
        let bundle = kernel.bundle(device.arch())?;
        let given = Vec::from_iter(problem.options().scores.tensors());
        for (number, extent) in own::extents(bundle).into_iter().enumerate() {
            let Some((name, axis)) = extent else { continue };
            let Some((_, table)) = given.iter().find(|it| it.0 == name) else { continue };
            for (what, needed) in [("heads", problem.q.heads), ("batch", problem.batch)] {
                let found = table.shape()[axis];
                if (2..needed).contains(&found)
                    && bundle.constants.contains_key(&format!("covers_{what}_{number}"))
                {
                    let reason = format!(
                        "axis {axis} is for the {what}, so it needs an extent of {needed} or 1"
                    );
                    return Err(refuse(name, format!("{reason}, and not {found}")));
                }
            }
        }
        Ok(bundle.constants.contains_key("is_needed").then_some(Self { kernel, bundle }))
    }

    pub fn guard(
        &self,
        device: &Device,
        problem: &Problem,
        results: &Results,
        own: &Arguments,
    ) -> Result<()> {
        let extents = own::extents(self.bundle).into_iter();
        let names = Vec::from_iter(extents.map(|extent| extent.map_or("", |(name, _)| name)));
        let alarm = results.arguments(device.alarm("attention", &names, explain)?);
        // SAFETY: it reads no more than the pass does, and writes the rows that the pass has written.
        unsafe { problem.launch_for_each_head(device, self.kernel, &alarm, own) }
    }
}

fn explain(Complaint { kind, number, .. }: Complaint) -> String {
    let fault = match kind {
        0 => format!("an axis of it is too short for the index {number}"),
        _ => "its elements are not as the variant requires".into(),
    };
    format!("{fault}, so the rows concerned are NaN")
}
