//! The kernels that `tlx-kernels` embeds.

use tlx::*;
use tlx_abi::{Arch, Dtype};
use tlx_catalogue::{
    ALIBI, ALIGNED, BIASED, Companion, DROPOUT, Entry, GENERAL, LEARNING, MASKED, MIXTURE, Role,
    SOFT_CAP, Scaling,
};

use super::fallbacks::{with_fallbacks, with_fallbacks_of_its_size};
use super::teams::team;
use super::{Member, dense, fp8, head_dim, member, sparse};
use crate::rules::Cut;
use crate::sparse::survey::survey;
use crate::sparse::{BLOCK, ElementMask, Surveyed};
use crate::variants::{
    Alibi, AnyBias, Chunks, Dropout, FixedBias, HalfBias, Mixture, Optional, Sinks, SoftCap,
    StagedBias,
};
use crate::{Pass, Plain, Variant, backward, block, guard, low_precision, merge, sink, strided};

/// The built-in options that hide keys.
type Masked = (ElementMask, Chunks);
type General<T, const LEARNS: bool> = (Mixture, AnyBias<T, LEARNS>, Masked);

/// A kernel of [`tlx_catalogue::shipped`], and its companions.
pub fn shipped(entry @ (key, _): &Entry) -> Vec<Member> {
    match (key.scaling, key.dtype) {
        _ if key.role.takes_cache() => super::cache::shipped(entry),
        (Scaling::Fp8 | Scaling::Mxfp8, _) if key.role != Role::Forward => {
            vec![member(entry, scaled(entry))]
        }
        (_, Some(Dtype::F16)) => of_halves::<f16>(entry),
        _ => of_halves::<bf16>(entry),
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
        Role::TeamForward(_) | Role::TeamBackward(_) => {
            return with_fallbacks(entry, team::<T, Plain>);
        }
        Role::Pool => crate::sparse::pool::<T>(),
        Role::Select => crate::sparse::select_blocks(),
        Role::Mark => crate::sparse::mark(),
        Role::Pack => crate::sparse::pack(),
        Role::Survey { is_backward, rows } => {
            let pass = if is_backward { Pass::Backward } else { Pass::Forward };
            survey::<Masked>(&Cut { pass, rows, block: BLOCK, passes: 1 })
        }
        Role::Sink => sink::sink::<T>(),
        Role::SinkGradient => backward::sinks::<Sinks>(&sink::CUT),
        Role::Merge => merge::merge::<T>(),
        Role::MergeBackward => merge::merge_backward::<T>(),
        Role::Guard => guard::offsets(),
        Role::Sign => strided::change_sign(),
        _ => return of_flash_attention::<T>(entry),
    };
    vec![member(entry, kernel)]
}

fn of_flash_attention<T: Half>(entry @ (key, _): &Entry) -> Vec<Member> {
    let is_scaled = key.scaling != Scaling::None;
    let mut all = match key.variant.as_deref() {
        None => of_variant::<T, Plain>(entry),
        Some(MIXTURE) => of_variant::<T, Mixture>(entry),
        Some(ALIBI) => of_variant::<T, Alibi>(entry),
        Some(DROPOUT) => of_variant::<T, Dropout>(entry),
        Some(SOFT_CAP) => of_variant::<T, SoftCap>(entry),
        Some(ALIGNED) if key.role == Role::Forward => with_fallbacks(entry, dense::<T, StagedBias>),
        Some(ALIGNED) => with_fallbacks(entry, dense::<bf16, FixedBias<bf16>>),
        Some(BIASED) => with_fallbacks(entry, dense::<bf16, HalfBias<bf16>>),
        Some(MASKED) if is_scaled => fp8::dense::<Masked>(entry),
        Some(GENERAL) if is_scaled => fp8::dense::<(Optional<SoftCap>, Masked)>(entry),
        Some(MASKED) => with_fallbacks(entry, dense::<T, Surveyed<Masked>>),
        Some(GENERAL) => with_fallbacks(entry, dense::<T, Surveyed<General<T, false>>>),
        Some(LEARNING) => with_fallbacks(entry, dense::<T, Surveyed<General<T, true>>>),
        Some(other) => unreachable!("no variant `{other}` is shipped"),
    };
    // The host checks the tables of the built-in options by itself, and their surveys are shared.
    let spared = [Companion::Tables, Companion::Audit, Companion::Survey];
    all.retain(|(name, ..)| spared.iter().all(|&it| *name != key.with_companion(it).to_string()));
    all
}

/// `T` does not count for FP8 inputs.
fn of_variant<T: Half, V: Variant>(entry @ (key, _): &Entry) -> Vec<Member> {
    match key.scaling {
        Scaling::None if key.is_sparse => with_fallbacks_of_its_size(entry, sparse::<T, V>),
        Scaling::None => with_fallbacks(entry, dense::<T, V>),
        Scaling::Fp8 | Scaling::Mxfp8 => fp8::forward::<V>(entry),
    }
}

/// The kernels of low precision that take no variant.
fn scaled((key, _): &Entry) -> Result<Kernel, Error> {
    let is_mx = key.scaling == Scaling::Mxfp8;
    match key.role {
        Role::Backward => backward::mxfp8(),
        Role::Annotate => low_precision::annotate(&head_dim(key)),
        Role::Quantise if is_mx => low_precision::quantise_mxfp8(),
        Role::Quantise => low_precision::quantise_fp8(&head_dim(key)),
        Role::Dequantise => low_precision::dequantise(&head_dim(key)),
        Role::Requantise => low_precision::requantise(&head_dim(key)),
        Role::RestoreDq => low_precision::restore_dq(),
        _ => unreachable!("`{key}` is no kernel of low precision"),
    }
}
