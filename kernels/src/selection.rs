//! Choosing a kernel, and reading what its build fixed.

use std::sync::LazyLock;

use tlx_runtime::abi::ParamKind;
use tlx_runtime::{Arch, Arg, Bundle, Device, Dtype, Error, Kernel, Result};

use crate::checks::refuse;
use crate::problem::Problem;
use crate::shipped::KERNELS;

/// What a shipped kernel does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Forward,
    Prepare,
    Backward,
    BackwardPair,
    BackwardShort,
    Finish,
    Blank,
    /// With the rows of a tile.
    BlockForward(usize),
    BlockBackward(usize),
    Fp8Forward,
    Fp8Quantise,
    Mxfp8Forward,
    Mxfp8Backward,
    Mxfp8Quantise,
    Annotate,
    Dequantise,
    RestoreOutputs,
    RestoreDq,
}

/// How the names of each role's kernels start. The first that fits counts.
const PREFIXES: [(Role, &str); 20] = [
    (Role::Forward, "attention_forward_"),
    (Role::Prepare, "attention_prepare_"),
    (Role::BackwardPair, "attention_backward_pair_"),
    (Role::BackwardShort, "attention_backward_short_"),
    (Role::Blank, "attention_blank_"),
    (Role::Backward, "attention_backward_"),
    (Role::Finish, "attention_finish_"),
    (Role::BlockForward(64), "block64_forward_"),
    (Role::BlockForward(128), "block128_forward_"),
    (Role::BlockBackward(64), "block64_backward_"),
    (Role::BlockBackward(128), "block128_backward_"),
    (Role::Fp8Forward, "fp8_forward_"),
    (Role::Fp8Quantise, "fp8_quantise_"),
    (Role::Mxfp8Forward, "mxfp8_forward_"),
    (Role::Mxfp8Backward, "mxfp8_backward_"),
    (Role::Mxfp8Quantise, "mxfp8_quantise_"),
    (Role::Annotate, "fp8_annotate_"),
    (Role::Dequantise, "fp8_dequantise_"),
    (Role::RestoreOutputs, "fp8_restore_"),
    (Role::RestoreDq, "mxfp8_restore_"),
];

/// One architecture's build of a kernel.
#[derive(Clone, Copy)]
pub(crate) struct Build<'a> {
    kernel: &'a Kernel,
    pub bundle: &'a Bundle,
    pub dtype: Dtype,
    pub head_dim: usize,
    pub tile_rows: usize,
    /// 1 if it exports none.
    pub block_rows: usize,
    pub cluster: u32,
    pub has_launch_control: bool,
}

impl<'a> Build<'a> {
    fn read(kernel: &'a Kernel, bundle: &'a Bundle) -> Option<Self> {
        let size = |name: &str| {
            let value = *bundle.constants.get(name)?;
            (1..=1 << 16).contains(&value).then_some(value as usize)
        };
        let dtype = bundle.params.iter().find_map(|param| match &param.kind {
            ParamKind::TensorMap(tile) if tile.dtype != Dtype::F32 => Some(tile.dtype),
            _ => None,
        })?;
        Some(Self {
            kernel,
            bundle,
            dtype,
            head_dim: size("head_dim")?,
            tile_rows: size("tile_rows")?,
            block_rows: size("block_rows").unwrap_or(1),
            cluster: bundle.launch.cluster[0].max(1),
            has_launch_control: size("launch_control").is_some(),
        })
    }

    /// Whether it exports this constant as true.
    pub fn exports(&self, flag: &str) -> bool {
        self.bundle.constants.get(flag) == Some(&1)
    }

    /// The build of `kernel` that a device of `arch` runs, if it is that of a pass.
    pub fn on(kernel: &'a Kernel, arch: Arch) -> Option<Self> {
        Self::read(kernel, kernel.bundle(arch).ok()?)
    }

    /// A caller's kernel, given as the argument `name`, if it can take such inputs.
    pub fn substitute(name: &str, kernel: &'a Kernel, wanted: Wanted) -> Result<Self> {
        let bundle = kernel.bundle(wanted.arch)?;
        check_contract(name, bundle)?;
        let refused = |reason: String| refuse(name, format!("`{}` {reason}", bundle.name));
        let build = Self::read(kernel, bundle).ok_or_else(|| {
            refused("must take tensor maps, and export `head_dim` and `tile_rows`".into())
        })?;
        if !wanted.is_served_by(&build) {
            let (takes, given) = ((build.dtype, build.head_dim), (wanted.dtype, wanted.head_dim));
            return Err(refused(format!(
                "takes {} with a head dim up to {}, but `q` is {} with a head dim of {}",
                takes.0, takes.1, given.0, given.1
            )));
        }
        Ok(build)
    }

    /// # Safety
    ///
    /// As for [`Kernel::launch`].
    pub unsafe fn launch(&self, device: &Device, ctas: u32, args: &[(&str, Arg)]) -> Result<()> {
        // SAFETY: the caller's promise is the one that this call needs.
        unsafe { self.kernel.launch(device, [ctas, 1, 1], args) }
    }
}

/// Refuses a kernel, given as the argument `name`, that a later release has built for its own host.
pub(crate) fn check_contract(name: &str, bundle: &Bundle) -> Result<()> {
    match bundle.constants.get("contract") {
        None | Some(1) => Ok(()),
        Some(version) => {
            let keeps = format!("`{}` keeps version {version} of the launch contract", bundle.name);
            Err(refuse(name, format!("{keeps}, and this release knows only 1; upgrade it")))
        }
    }
}

/// What a kernel must be able to take.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub arch: Arch,
    pub dtype: Dtype,
    pub head_dim: usize,
}

impl Wanted {
    /// What suits the inputs of `problem`.
    pub fn of_inputs(device: &Device, problem: &Problem) -> Self {
        Self { arch: device.arch(), dtype: problem.inputs.q.dtype(), head_dim: problem.q.head_dim }
    }

    fn is_served_by(self, build: &Build) -> bool {
        build.bundle.arch.runs_on(self.arch)
            && build.dtype == self.dtype
            && build.head_dim >= self.head_dim
    }

    /// The narrowest shipped kernel that serves.
    pub fn find(self, role: Role) -> Option<Build<'static>> {
        self.best(SHIPPED.iter().filter(|(its, _)| *its == role).map(|(_, build)| *build))
    }

    /// The narrowest of `builds` that serves.
    pub fn best<'a>(self, builds: impl Iterator<Item = Build<'a>>) -> Option<Build<'a>> {
        let serving = builds.filter(|build| self.is_served_by(build));
        serving.min_by_key(|build| (build.head_dim, build.bundle.arch != self.arch))
    }

    pub fn shipped(self, role: Role) -> Result<Build<'static>> {
        self.find(role).ok_or_else(|| self.lack("q", "this build", role))
    }

    /// The same for a kernel that serves no narrower heads.
    pub fn shipped_exactly(self, role: Role) -> Result<Build<'static>> {
        let found = self.find(role).filter(|build| build.head_dim == self.head_dim);
        found.ok_or_else(|| self.lack("q", "this build", role))
    }

    /// Refuses the argument `name`, as `owner` has no kernel that serves.
    pub fn lack(self, name: &str, owner: &str, role: Role) -> Error {
        let Self { arch, dtype, head_dim } = self;
        let role = format!("{role:?}").to_lowercase();
        let lack = format!("{owner} has no {role} kernel on {arch}");
        let may_be_off = name != "variant" && !cfg!(feature = "all");
        let advice = if may_be_off { "; enable more features of `tlx-kernels`" } else { "" };
        refuse(name, format!("{lack} for {dtype} with a head dim of {head_dim}{advice}"))
    }
}

static SHIPPED: LazyLock<Vec<(Role, Build<'static>)>> = LazyLock::new(|| {
    let mut all = Vec::new();
    for &(name, kernel) in KERNELS {
        let Some(&(role, _)) = PREFIXES.iter().find(|(_, prefix)| name.starts_with(prefix)) else {
            continue;
        };
        let bundles = kernel.bundles().expect("the build wrote the bundles");
        all.extend(bundles.filter_map(|bundle| Some((role, Build::read(kernel, bundle)?))));
    }
    all
});

/// One of the small kernels that serve every type and head dim.
pub(crate) fn small_kernel(name: &str) -> Result<&'static Kernel> {
    let found = KERNELS.iter().find(|(its, _)| *its == name);
    found.map(|it| it.1).ok_or_else(|| refuse("q", format!("this build has no `{name}`")))
}
