//! The kernels that `tlx-kernels` embeds.

use tlx::*;
use tlx_abi::{Arch, Dtype};
use tlx_catalogue::{ALIBI, Companion, Entry, MIXTURE, Role, SOFT_CAP, Scaling};

use super::{Member, dense, head_dim, member, sparse};
use crate::low_precision::{self, BlackwellConfig, HopperConfig};
use crate::variants::{Alibi, Mixture, SoftCap};
use crate::{Plain, backward, block, guard, strided};

/// A kernel of [`tlx_catalogue::shipped`], and its companions.
pub fn shipped(entry @ (key, _): &Entry) -> Vec<Member> {
    match (key.scaling, key.dtype) {
        (Scaling::Fp8 | Scaling::Mxfp8, _) => vec![member(entry, scaled(entry))],
        (Scaling::None, Some(Dtype::F16)) => of_halves::<f16>(entry),
        (Scaling::None, _) => of_halves::<bf16>(entry),
    }
}

fn of_halves<T: Half>(entry @ (key, arch): &Entry) -> Vec<Member> {
    let is_hopper = *arch == Arch::Sm90a;
    let kernel = match key.role {
        Role::BlockForward(rows) => {
            let trace =
                if is_hopper { block::hopper_forward::<T> } else { block::blackwell_forward::<T> };
            trace(&block::Config::forward(head_dim(key), rows))
        }
        Role::BlockBackward(rows) => {
            let trace = if is_hopper {
                block::hopper_backward::<T>
            } else {
                block::blackwell_backward::<T>
            };
            trace(&block::Config::backward(head_dim(key), rows))
        }
        Role::Pool => crate::sparse::pool::<T>(),
        Role::Select => crate::sparse::select_blocks(),
        Role::Mark => crate::sparse::mark(),
        Role::Guard => guard::offsets(),
        Role::Sign => strided::change_sign(),
        _ => return of_flash_attention::<T>(entry),
    };
    vec![member(entry, kernel)]
}

fn of_flash_attention<T: Half>(entry @ (key, _): &Entry) -> Vec<Member> {
    let mut all = match key.variant.as_deref() {
        None if key.is_sparse => sparse::<T, Plain>(entry),
        None => dense::<T, Plain>(entry),
        Some(MIXTURE) => dense::<T, Mixture>(entry),
        Some(ALIBI) => dense::<T, Alibi>(entry),
        Some(SOFT_CAP) => dense::<T, SoftCap>(entry),
        Some(other) => unreachable!("no variant `{other}` is shipped"),
    };
    // The host checks the tables of the built-in options by itself.
    all.retain(|(name, ..)| *name != key.with_companion(Companion::Tables).to_string());
    all
}

fn scaled((key, arch): &Entry) -> Result<Kernel, Error> {
    let (is_mx, is_e5m2) = (key.scaling == Scaling::Mxfp8, key.dtype == Some(Dtype::E5m2));
    match key.role {
        Role::Forward if is_mx => {
            low_precision::blackwell_mxfp8(&BlackwellConfig::new(head_dim(key)))
        }
        Role::Forward if *arch == Arch::Sm90a => {
            let trace = if is_e5m2 {
                low_precision::hopper_fp8::<e5m2>
            } else {
                low_precision::hopper_fp8::<e4m3>
            };
            trace(&HopperConfig::new(head_dim(key)))
        }
        Role::Forward => {
            let trace = if is_e5m2 {
                low_precision::blackwell_fp8::<e5m2>
            } else {
                low_precision::blackwell_fp8::<e4m3>
            };
            trace(&BlackwellConfig::new(head_dim(key)))
        }
        Role::Backward => backward::mxfp8(),
        Role::Annotate => low_precision::annotate(&head_dim(key)),
        Role::Quantise if is_mx => low_precision::quantise_mxfp8(),
        Role::Quantise => low_precision::quantise_fp8(&head_dim(key)),
        Role::Dequantise => low_precision::dequantise(&head_dim(key)),
        Role::Restore => low_precision::restore_outputs(),
        Role::RestoreDq => low_precision::restore_dq(),
        _ => unreachable!("`{key}` is no kernel of low precision"),
    }
}
