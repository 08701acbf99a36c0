//! Loading a kernel onto a GPU.

use std::borrow::Cow;
use std::ffi::{CStr, CString, c_void};
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::result;
use cudarc::driver::sys::{self, CUfunction_attribute as Attribute, CUjit_option as JitOption};
use tlx_abi::{Bundle, ParamKind};

use super::Gpu;
use super::capture::RelaxedCapture;
use super::context::{describe, release};
use super::watchdog::Watchdog;
use crate::cache::KernelCache;
use crate::kernel::{Build, Code};
use crate::{Error, Result};

/// An older driver refuses the cubins of ptxas 13, though that for CUDA 12.9 can compile their PTX.
const CUBIN_DRIVER: i32 = 13_000;

/// The kernels that one GPU has loaded. None is ever unloaded, so equal ones share their code.
#[derive(Default)]
pub(super) struct Functions {
    by_build: KernelCache<Function>,
    distinct: Mutex<Vec<(Source, Function)>>,
}

/// All that a [`Function`] is made from.
#[derive(PartialEq)]
struct Source {
    bundle: Arc<Bundle>,
    overriding_ptx: Option<String>,
}

impl Functions {
    pub fn get_or_load(&self, gpu: &Gpu, build: &Build) -> Result<Arc<Function>> {
        self.by_build.get_or_load(build, || {
            let code = build.code()?;
            let overriding_ptx = matches!(code.ptx, Cow::Owned(_)).then(|| code.ptx.to_string());
            let source = Source { bundle: build.bundle.clone(), overriding_ptx };
            let mut distinct = self.distinct.lock().unwrap_or_else(PoisonError::into_inner);
            if let Some((_, function)) = distinct.iter().find(|(known, _)| *known == source) {
                return Ok(function.clone());
            }
            let function = Function::load(gpu, &build.bundle, code)?;
            distinct.push((source, function.clone()));
            Ok(function)
        })
    }
}

/// A kernel that one GPU has loaded.
#[derive(Clone)]
pub(super) struct Function {
    pub handle: sys::CUfunction,
    /// For a debug build, and a kernel that asserts or prints.
    pub watchdog: Option<Arc<Watchdog>>,
}

// SAFETY: the driver lets any thread use a function's handle.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Function {
    /// Loads the code of `bundle` into the current context, which is `gpu`'s.
    fn load(gpu: &Gpu, bundle: &Bundle, Code { ptx, cubin }: Code) -> Result<Self> {
        let _relaxed = RelaxedCapture::begin();
        let mut module = load_module(gpu, &bundle.name, &ptx, cubin);
        if module.is_err() && cubin.is_some() && gpu.driver_version < CUBIN_DRIVER {
            module = load_module(gpu, &bundle.name, &ptx, None);
        }
        let module = module?;
        let refused = |error| Error::load(&bundle.name, describe(error));
        let name = CString::new(&*bundle.name).map_err(|error| Error::load(&bundle.name, error))?;
        // SAFETY: the module is never unloaded.
        let handle = unsafe { result::module::get_function(module, name) }.map_err(refused)?;
        let limit = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let shared_bytes = bundle.launch.shared_bytes as i32;
        // SAFETY: the driver has just given us `handle`.
        unsafe { result::function::set_function_attribute(handle, limit, shared_bytes) }
            .map_err(refused)?;
        let watchdog = if bundle.params.iter().any(|param| param.kind == ParamKind::Watchdog) {
            Some(gpu.check("allocate a watchdog", gpu.watchdogs.add(bundle))?)
        } else {
            None
        };
        Ok(Self { handle, watchdog })
    }
}

fn load_module(gpu: &Gpu, kernel: &str, text: &str, cubin: Option<&[u8]>) -> Result<sys::CUmodule> {
    let ptx;
    let image: *const c_void = match cubin {
        Some(cubin) => cubin.as_ptr().cast(),
        None => {
            ptx = CString::new(text).map_err(|error| Error::load(kernel, error))?;
            ptx.as_ptr().cast()
        }
    };
    let mut log = [0u8; 4096];
    let mut options =
        [JitOption::CU_JIT_ERROR_LOG_BUFFER, JitOption::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len() - 1)];
    let mut module = ptr::null_mut();
    // SAFETY: the image is a cubin, which the launch's caller vouches for, or text that ends in a
    // zero. Both arrays have two entries, and the log is as long as they say.
    let status = unsafe {
        sys::cuModuleLoadDataEx(&mut module, image, 2, options.as_mut_ptr(), values.as_mut_ptr())
    };
    status.result().map(|()| module).map_err(|error| {
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        let (reason, driver) = (describe(error), release(gpu.driver_version));
        let advice = if gpu.driver_version < CUBIN_DRIVER { "; upgrade to driver 580" } else { "" };
        let reason = format!("{reason}, with a driver for CUDA {driver}{advice}\n{log}");
        Error::load(kernel, reason.trim_end())
    })
}
