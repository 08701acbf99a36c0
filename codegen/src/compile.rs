//! The whole way from a traced kernel to PTX.

use tlx_abi::{Arch, Bundle, LaunchShape, Param, ParamKind};
use tlx_ir::{Error, Kernel, Op, Type};

use crate::annotate::{annotate, annotate_llvm};
use crate::dtype::abi_dtype;
use crate::layout::WARP;
use crate::llvm::{Machine, loader};
use crate::lower::{Emitted, Mode, log_entries, lower_kernel};
use crate::plan::{DescriptorPlan, Plan, check_registers};
use crate::program::Program;
use crate::unfuse::unfuse_extrema;
use crate::{backends, passes};

pub(crate) struct Lowered {
    /// Without a cubin.
    pub bundle: Bundle,
    /// The tile IR after all passes, and the LLVM IR after optimisation.
    pub ir: String,
    pub llvm: String,
    /// The barriers and layout conversions that the compiler added.
    pub notes: Vec<String>,
    pub tensor_memory_columns: u32,
}

/// Runs the passes and shares out the CTA's resources, which needs no LLVM.
pub(crate) fn fit(kernel: &Kernel, arch: Arch, debug: bool) -> Result<(Program, Plan), Error> {
    let target = backends::for_arch(arch)?;
    let program = passes::run(kernel, target)?;
    let plan = Plan::new(&program.kernel, arch, debug)?;
    check_registers(&program, &plan.warps, target)?;
    Ok((program, plan))
}

/// Compiles `kernel` to an entry point called `name`.
pub(crate) fn lower(kernel: &Kernel, name: &str, arch: Arch, mode: Mode) -> Result<Lowered, Error> {
    let (program, plan) = fit(kernel, arch, mode.debug)?;
    let (kernel, target) = (&program.kernel, backends::for_arch(arch)?);
    let mut params = params(kernel, &plan.descriptors)?;
    let log = log_entries(kernel);

    let machine = Machine::new(arch).map_err(Error::new)?;
    let Emitted { module, marks, wait_sites, timeline_sites } =
        lower_kernel(&machine, name, &program, &plan, target, mode);
    params.extend(timeline_sites.map(|sites| Param::new("timeline", ParamKind::Timeline(sites))));
    let reports = mode.debug || !log.is_empty();
    params.extend(reports.then(|| Param::new("watchdog", ParamKind::Watchdog)));
    let (llvm, ptx) = machine.compile(module).map_err(|complaint| {
        let llvm = loader::version().unwrap_or("LLVM");
        Error::new(format!("{llvm} refused the compiler's output; please report this"))
            .note(complaint)
            .at(&kernel.sites[kernel.site])
    })?;
    let ptx = unfuse_extrema(&ptx);

    let mut launch =
        LaunchShape::new((plan.warps.warps * WARP) as u32, plan.memory.shared_bytes as u32);
    launch.cluster = kernel.cluster.map(|ctas| ctas as u32);
    let mut bundle = Bundle::new(name, arch, params, launch, annotate(&ptx, kernel, &plan, &marks));
    (bundle.constants, bundle.wait_sites, bundle.log) = (kernel.constants.clone(), wait_sites, log);
    bundle.key = kernel.key.as_ref().map(|key| key.parse().expect("a key is JSON"));
    let tensor_memory_columns = plan.memory.tensor_columns as u32;
    Ok(Lowered {
        bundle,
        ir: kernel.to_string(),
        llvm: annotate_llvm(&llvm, kernel, &marks),
        notes: program.notes,
        tensor_memory_columns,
    })
}

fn params(kernel: &Kernel, descriptors: &DescriptorPlan) -> Result<Vec<Param>, Error> {
    let declare = |param: &tlx_ir::Param| {
        let kind = match kernel.types[param.value] {
            Type::Pointer(dtype) => ParamKind::Pointer(abi_dtype(dtype)),
            Type::Descriptor(_) => {
                let mut tile_box = descriptors.tile_box(param.value).cloned().ok_or_else(|| {
                    let name = &param.name;
                    Error::new(format!("no copy uses the descriptor `{name}`, so it has no box"))
                        .help("remove the parameter")
                        .at(&kernel.sites[param.site])
                })?;
                tile_box.written = kernel.body.walk().iter().any(|inst| {
                    matches!(inst.op, Op::DescriptorStore { descriptor, .. } if descriptor == param.value)
                });
                tile_box.ragged = kernel.params.iter().any(|it| it.step_of == Some(param.value));
                ParamKind::TensorMap(tile_box)
            }
            _ if param.step_of.is_some() => ParamKind::RaggedStep,
            scalar => ParamKind::Scalar(abi_dtype(scalar.dtype())),
        };
        let mut declared = Param::new(&param.name, kind);
        declared.path.clone_from(&param.path);
        Ok(declared)
    };
    kernel.params.iter().map(declare).collect()
}
