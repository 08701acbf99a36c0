//! One architecture's build of a kernel, and what that has fixed.

use tlx_catalogue::{Companion, KernelKey, Role};
use tlx_runtime::abi::Param;
use tlx_runtime::{Arch, Arg, Bundle, Device, Kernel, Order, Result};

use crate::checks::refuse;
use crate::contract;
use crate::library::Library;
use crate::own::Fields;

/// The fields that the library puts before a variant's own.
const LISTS: [&str; 2] = ["variant", "tile_lists"];
const BLOCKS: [&str; 2] = ["variant", "chosen_blocks"];

#[derive(Clone, Copy)]
pub(crate) struct Build<'a> {
    kernel: &'a Kernel,
    pub bundle: &'a Bundle,
    /// Where its companions are, and its key. A caller's own kernel has neither.
    origin: Option<(&'a Library, &'a KernelKey)>,
    pub role: Role,
    /// The widest head that it takes.
    pub head_dim: usize,
    pub value_dim: usize,
    /// Each is 1 if it exports none.
    pub tile_rows: usize,
    pub block_rows: usize,
    pub cluster: u32,
}

impl<'a> Build<'a> {
    pub fn new(kernel: &'a Kernel, bundle: &'a Bundle, role: Role, dims: [usize; 2]) -> Self {
        let [head_dim, value_dim] = dims;
        let [tile_rows, block_rows] =
            ["tile_rows", "block_rows"].map(|name| contract::size(bundle, name).unwrap_or(1));
        let cluster = bundle.launch.cluster[0].max(1);
        Self {
            kernel,
            bundle,
            origin: None,
            role,
            head_dim,
            value_dim,
            tile_rows,
            block_rows,
            cluster,
        }
    }

    /// `None` if a device of `arch` cannot run `kernel`.
    pub fn of_library(
        library: &'a Library,
        key: &'a KernelKey,
        kernel: &'a Kernel,
        arch: Arch,
    ) -> Option<Self> {
        let build = Self::new(
            kernel,
            kernel.bundle(arch).ok()?,
            key.role,
            key.dims().unwrap_or([usize::MAX; 2]),
        );
        Some(Self { origin: Some((library, key)), ..build })
    }

    pub fn key(&self) -> Option<&'a KernelKey> {
        self.origin.map(|(_, key)| key)
    }

    pub fn is_sparse(&self) -> bool {
        self.key().is_some_and(|key| key.is_sparse)
    }

    /// Whether it exports this constant as true.
    pub fn exports(&self, flag: &str) -> bool {
        self.bundle.constants.get(flag) == Some(&1)
    }

    /// The small kernel of this kind that goes with it, if it has one.
    pub fn companion(&self, device: &Device, companion: Companion) -> Option<Self> {
        let (library, key) =
            self.origin.filter(|(_, key)| key.variant.is_some() || key.is_sparse)?;
        let wanted = key.with_companion(companion);
        library.builds(device.arch(), wanted.role, move |key| *key == wanted).next()
    }

    /// The same, for one that it cannot do without. The error blames the caller's `option`.
    pub fn needed(&self, device: &Device, companion: Companion, option: &str) -> Result<Self> {
        let (pass, name) = (&self.bundle.name, companion.name());
        let lack = || refuse(option, format!("`{pass}_{name}` was left out of its build"));
        self.companion(device, companion).ok_or_else(lack)
    }

    /// The fields of its variant.
    pub fn fields(&self) -> Fields<'a> {
        match self.bundle.key {
            None => Fields::new(contract::variant_params(self.bundle), ""),
            Some(_) => {
                let all = self.group(&["variant"]);
                let added = [LISTS, BLOCKS].map(|path| self.group(&path).len());
                Fields::new(&all[added[0] + added[1]..], "")
            }
        }
    }

    /// Whether a small kernel must list the blocks of each of its tiles.
    pub fn takes_lists(&self) -> bool {
        self.origin.is_some() && !self.group(&LISTS).is_empty()
    }

    /// The fields through which a sparse kernel reads its mask of blocks.
    pub fn block_fields(&self) -> Fields<'a> {
        Fields::new(self.group(&BLOCKS), "chosen_blocks_")
    }

    /// The parameters that lie within the field at `path`.
    fn group(&self, path: &[&str]) -> &'a [Param] {
        let is_within = |param: &Param| param.path.get(..path.len()).is_some_and(|it| it == path);
        let params = &self.bundle.params[..];
        let rest = &params[params.iter().position(is_within).unwrap_or(params.len())..];
        &rest[..rest.iter().take_while(|param| is_within(param)).count()]
    }

    /// Launches it with those of `args` that it declares.
    ///
    /// # Safety
    ///
    /// As for [`Kernel::launch`].
    pub unsafe fn launch(&self, device: &Device, ctas: u32, args: &[(&str, Arg)]) -> Result<()> {
        // SAFETY: the caller's promise is the one that this call needs.
        unsafe { self.launch_in(Order::After, device, ctas, args) }
    }

    /// # Safety
    ///
    /// As for [`Kernel::launch`], in this `order`.
    pub unsafe fn launch_in(
        &self,
        order: Order,
        device: &Device,
        ctas: u32,
        args: &[(&str, Arg)],
    ) -> Result<()> {
        // SAFETY: the caller's promise is the one that this call needs.
        unsafe { self.kernel.launch_with_declared(device, [ctas, 1, 1], order, args) }
    }
}
