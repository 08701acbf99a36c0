//! The migration of exported variants whose bundles are of version 1, and have no key.

use crate::{Companion, KernelKey, Role};

impl KernelKey {
    /// The key of the bundle called `{variant}_{role}_{dtype}_d{head_dim}`, with perhaps a companion's
    /// word behind that.
    pub fn of_version_1(name: &str) -> Option<Self> {
        let (name, companion) = [Companion::Audit, Companion::Sinks]
            .into_iter()
            .find_map(|it| Some((without_last(name, it.name())?, Some(it))))
            .unwrap_or((name, None));
        let (name, head_dim) = name.rsplit_once("_d")?;
        let (name, dtype) = name.rsplit_once('_')?;
        let (variant, role) =
            [Role::Forward, Role::Backward, Role::BackwardPair, Role::Prepare, Role::Finish]
                .into_iter()
                .find_map(|role| Some((without_last(name, role.name())?, role)))?;
        let (dtype, head_dim) = (Some(dtype.parse().ok()?), Some(head_dim.parse().ok()?));
        Some(Self { companion, variant: Some(variant.into()), dtype, head_dim, ..Self::new(role) })
    }
}

fn without_last<'a>(name: &'a str, words: &str) -> Option<&'a str> {
    name.strip_suffix(words)?.strip_suffix('_')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_prints_the_name_that_it_came_from() {
        for (name, variant) in [
            ("decay_forward_bf16_d64", "decay"),
            ("sinks_backward_f16_d64_sinks", "sinks"),
            ("my_backward_d2_backward_pair_bf16_d128_audit", "my_backward_d2"),
        ] {
            let key = KernelKey::of_version_1(name).unwrap();
            assert_eq!((key.to_string().as_str(), key.variant.as_deref()), (name, Some(variant)));
        }
        assert_eq!(KernelKey::of_version_1("gemm_bf16_d64"), None);
    }
}
