//! The leaner configurations in which the build may take a pass, if its variant does not fit the usual.

use tlx::Configuration;
use tlx_catalogue::{Entry, Role};

use super::{Member, applies_variant};
use crate::registers::Thrift;

/// Traces a kernel, and after it its companions.
pub(super) type Tracer = fn(&Entry, Thrift) -> Vec<Member>;

/// A kernel in its usual configuration, which carries the others if it is a pass or decodes.
pub(super) fn with_fallbacks(entry: &Entry, trace: Tracer) -> Vec<Member> {
    carrying(entry, trace, down_to(Thrift::Leanest, entry, trace))
}

/// The same for a pass whose tiles and blocks must keep their sizes.
pub(super) fn with_fallbacks_of_its_size(entry: &Entry, trace: Tracer) -> Vec<Member> {
    let leanest = if entry.0.role.is_backward() { Thrift::Leanest } else { Thrift::Lean };
    carrying(entry, trace, down_to(leanest, entry, trace))
}

/// The same for a variant's own build. A pass that is only a faster way for some calls is left out
/// once it would have to give up that speed.
pub(super) fn with_own_fallbacks(entry: &Entry, trace: Tracer) -> Vec<Member> {
    if matches!(entry.0.role, Role::Forward | Role::Backward) {
        return with_fallbacks(entry, trace);
    }
    let mut configurations = down_to(Thrift::Lean, entry, trace);
    configurations.push(Configuration::new("none", Vec::new));
    carrying(entry, trace, configurations)
}

fn down_to(leanest: Thrift, entry: &Entry, trace: Tracer) -> Vec<Configuration> {
    Vec::from_iter(Thrift::ALL.into_iter().filter(|&it| it <= leanest).map(|thrift| {
        let entry = entry.clone();
        Configuration::new(thrift.name(), move || {
            trace(&entry, thrift).into_iter().map(|(name, _, kernel)| (name, kernel)).collect()
        })
    }))
}

fn carrying(entry: &Entry, trace: Tracer, configurations: Vec<Configuration>) -> Vec<Member> {
    let mut all = trace(entry, Thrift::Usual);
    if let Some(pass) = all[0].2.as_mut().ok().filter(|_| applies_variant(&entry.0)) {
        pass.configurations = configurations;
    }
    all
}
