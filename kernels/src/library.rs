//! A set of kernels, and finding the one whose key fits a call.

use std::collections::HashMap;
use std::sync::LazyLock;

use tlx_catalogue::{Companion, KernelKey, Role, Scaling};
use tlx_runtime::{Arch, Dtype, Error, Kernel, Result};

use crate::built::Build;
use crate::checks::refuse;
use crate::shipped::KERNELS;

/// Kernels under their keys. Each call searches them, so they are grouped by role, narrowest first.
pub(crate) struct Library(Vec<(Role, Vec<(KernelKey, Held)>)>);

pub(crate) enum Held {
    Embedded(&'static Kernel),
    Loaded(Kernel),
}

/// The kernels that this crate embeds. A bundle is read only once a call needs it.
pub(crate) static SHIPPED: LazyLock<Library> = LazyLock::new(|| {
    let mut embedded = HashMap::<_, _>::from_iter(KERNELS.iter().copied());
    let with_companions = |(key, _): (KernelKey, _)| {
        Companion::ALL.map(|companion| key.with_companion(companion)).into_iter().chain([key])
    };
    let keys = tlx_catalogue::shipped().into_iter().flat_map(with_companions);
    let found = keys.filter_map(|key| Some((embedded.remove(&*key.to_string())?, key)));
    Library::new(found.map(|(kernel, key)| (key, Held::Embedded(kernel))).collect())
});

/// What a kernel must be able to take.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    pub arch: Arch,
    pub variant: Option<&'a str>,
    pub is_sparse: bool,
    pub scaling: Scaling,
    pub dtype: Dtype,
    pub head_dim: usize,
    pub value_dim: usize,
}

impl Library {
    pub fn new(mut kernels: Vec<(KernelKey, Held)>) -> Self {
        kernels
            .sort_by_key(|(key, _)| key.dims().map_or(usize::MAX, |[keys, values]| keys + values));
        let mut by_role = Vec::new();
        while let Some(role) = kernels.first().map(|(key, _)| key.role) {
            by_role.push((role, kernels.extract_if(.., |(key, _)| key.role == role).collect()));
        }
        Self(by_role)
    }

    pub fn all(&self) -> impl Iterator<Item = &Kernel> {
        self.0.iter().flat_map(|(_, of_role)| of_role).map(|(_, held)| held.kernel())
    }

    /// The narrowest kernel that serves.
    pub fn find(&self, role: Role, wanted: Wanted) -> Option<Build<'_>> {
        let serves = |key: &KernelKey| wanted.is_served_by(key);
        self.builds(wanted.arch, role, serves).next()
    }

    /// What a device of `arch` runs of the kernels for `role` whose key `fits`, from the narrowest.
    pub fn builds(
        &self,
        arch: Arch,
        role: Role,
        fits: impl Fn(&KernelKey) -> bool,
    ) -> impl Iterator<Item = Build<'_>> {
        let of_role = self.0.iter().find(|(its, _)| *its == role).map_or(&[][..], |(_, all)| all);
        let fitting = of_role.iter().filter(move |(key, _)| fits(key));
        fitting.filter_map(move |(key, held)| Build::of_library(self, key, held.kernel(), arch))
    }
}

impl Held {
    pub fn kernel(&self) -> &Kernel {
        match self {
            Held::Embedded(kernel) => kernel,
            Held::Loaded(kernel) => kernel,
        }
    }
}

impl Wanted<'_> {
    /// A kernel of plain, dense attention on 16-bit floats.
    pub fn plain(arch: Arch, dtype: Dtype, head_dim: usize) -> Self {
        let (variant, scaling) = (None, Scaling::None);
        Self { arch, variant, is_sparse: false, scaling, dtype, head_dim, value_dim: head_dim }
    }

    fn is_served_by(self, key: &KernelKey) -> bool {
        (key.companion, key.is_sparse, key.scaling) == (None, self.is_sparse, self.scaling)
            && key.dtype.is_none_or(|dtype| dtype == self.dtype)
            && (key.dims())
                .is_none_or(|[keys, values]| keys >= self.head_dim && values >= self.value_dim)
            && key.variant.as_deref() == self.variant
    }

    pub fn shipped(self, role: Role) -> Result<Build<'static>> {
        SHIPPED.find(role, self).ok_or_else(|| self.lack("q", role))
    }

    /// As [`Wanted::shipped`], for a kernel that serves no narrower heads.
    pub fn shipped_exactly(self, role: Role) -> Result<Build<'static>> {
        let found = SHIPPED.find(role, self).filter(|build| build.head_dim == self.head_dim);
        found.ok_or_else(|| self.lack("q", role))
    }

    /// Refuses the argument `name`, as no kernel serves.
    pub fn lack(self, name: &str, role: Role) -> Error {
        let Self { arch, dtype, .. } = self;
        let kind = self.is_sparse.then_some("sparse").into_iter().chain(self.scaling.name());
        let kind = Vec::from_iter(kind.chain([role.name()])).join(" ");
        let (owner, advice) = match self.variant.filter(|_| name == "variant") {
            Some(variant) => (format!("`{variant}`"), self.builder(role)),
            None if cfg!(feature = "all") => ("this build".into(), ""),
            None => ("this build".into(), "; enable more features of `tlx-kernels`"),
        };
        let lack = format!("{owner} has no {kind} kernel on {arch}");
        refuse(name, format!("{lack} for {dtype} with {}{advice}", self.dims()))
    }

    /// Its head dims, for a message.
    pub fn dims(self) -> String {
        match self.value_dim == self.head_dim {
            true => format!("a head dim of {}", self.head_dim),
            false => format!("a head dim of {} and values of {}", self.head_dim, self.value_dim),
        }
    }

    /// Names the function that builds a variant's kernel for `role`, unless that is the usual one.
    fn builder(self, role: Role) -> &'static str {
        match (self.scaling, self.is_sparse) {
            (Scaling::None, false) => "",
            (Scaling::None, true) => "; `sparse_kernels` builds those",
            _ if role.is_backward() => "; in FP8 and MXFP8 a variant has only a forward pass",
            (_, false) => "; `fp8_kernels` builds those",
            (_, true) => "; `sparse_fp8_kernels` builds those",
        }
    }
}
