//! Opens LLVM at run time, so that users neither install nor link one.
//!
//! Each function of LLVM's C API is linked to a stub that jumps through [`SLOTS`]. [`load`] fills
//! the slots from the first suitable library: the one inside the Rust toolchain, else the system's.

use std::ffi::{OsString, c_uint};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{env, fs, iter, mem};

use libloading::Library;

/// The environment variable that names the one library to use.
pub(crate) const OVERRIDE: &str = "TLX_LLVM";

/// LLVM 21 lacks the scoped mbarrier intrinsics; releases after 23 are untried.
const SUPPORTED: RangeInclusive<c_uint> = 22..=23;

const FUNCTIONS: &str = include_str!("functions.txt");
const FUNCTION_COUNT: usize = match usize::from_str_radix(env!("TLX_LLVM_FUNCTION_COUNT"), 10) {
    Ok(count) => count,
    Err(_) => panic!("the build script prints a number"),
};

/// Where each stub jumps, in the order of [`FUNCTIONS`].
static SLOTS: [AtomicPtr<()>; FUNCTION_COUNT] =
    [const { AtomicPtr::new(unresolved as *mut ()) }; FUNCTION_COUNT];

std::arch::global_asm!(include_str!(concat!(env!("OUT_DIR"), "/stubs.s")), slots = sym SLOTS);

extern "C" fn unresolved() -> ! {
    panic!("an LLVM function was called before `load`, or the loaded library lacks it");
}

#[derive(Debug)]
struct Llvm {
    library: Library,
    release: Release,
}

#[derive(Debug)]
struct Release {
    major: c_uint,
    /// Such as `LLVM 22.1.2`.
    name: String,
}

/// Makes LLVM callable. Call it before anything in inkwell; only the first call does any work.
pub(crate) fn load() -> Result<(), String> {
    version().map(drop)
}

/// Loads LLVM, and says which release it is.
pub(crate) fn version() -> Result<&'static str, String> {
    release().map(|release| &*release.name)
}

/// Whether the LLVM in use is release `major` or a later one.
pub(crate) fn is_at_least(major: c_uint) -> bool {
    release().is_ok_and(|release| release.major >= major)
}

fn release() -> Result<&'static Release, String> {
    static LOADED: OnceLock<Result<Release, String>> = OnceLock::new();
    let load = || match env::var_os(OVERRIDE).filter(|path| !path.is_empty()) {
        Some(path) => open_first([path.into()]).map(bind),
        None => open_first(candidates()).map(bind),
    };
    LOADED.get_or_init(load).as_ref().map_err(String::clone)
}

/// The libraries to try, best first. An installed program outlives the toolchain that built it,
/// so today's rustc is asked too.
fn candidates() -> impl Iterator<Item = PathBuf> {
    let sysroots = iter::once(PathBuf::from(env!("TLX_RUSTC_SYSROOT")))
        .chain(iter::once_with(current_sysroot).flatten());
    let system = SUPPORTED.map(|major| PathBuf::from(format!("libLLVM.so.{major}.1")));
    sysroots.flat_map(|sysroot| libraries_in(&sysroot.join("lib"))).chain(system)
}

fn current_sysroot() -> Option<PathBuf> {
    let rustc = env::var_os("RUSTC").unwrap_or_else(|| OsString::from("rustc"));
    let output = Command::new(rustc).args(["--print", "sysroot"]).output().ok()?;
    let sysroot = String::from_utf8(output.stdout).ok().filter(|_| output.status.success())?;
    Some(sysroot.trim().into())
}

fn libraries_in(folder: &Path) -> Vec<PathBuf> {
    // The prefix leaves out `libLLVM-*.so`, which is a linker script.
    let mut paths: Vec<_> = (fs::read_dir(folder).into_iter().flatten().flatten())
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("libLLVM.so."))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}

fn open_first(paths: impl IntoIterator<Item = PathBuf>) -> Result<Llvm, String> {
    let mut refusals = Vec::new();
    for path in paths {
        match open(&path) {
            Ok(llvm) => return Ok(llvm),
            Err(reason) => refusals.push(format!("{} {reason}", path.display())),
        }
    }
    refusals.dedup();
    let (oldest, newest) = SUPPORTED.into_inner();
    Err(format!(
        "tlx needs LLVM {oldest} or {newest}: use rustup's Rust 1.95, which includes it, run `apt \
         install libllvm{oldest}`, or set {OVERRIDE} to the path of such a libLLVM.so ({})",
        refusals.join("; ")
    ))
}

fn open(path: &Path) -> Result<Llvm, String> {
    type GetVersion = unsafe extern "C" fn(*mut c_uint, *mut c_uint, *mut c_uint);

    // SAFETY: the path is that of an LLVM, whose initialisers touch only its own state.
    let library = unsafe { Library::new(path) }.map_err(|_| "cannot be opened")?;
    // SAFETY: this is the function's type in every release that has it.
    let get_version = unsafe { library.get::<GetVersion>("LLVMGetVersion") }
        .map_err(|_| "is not LLVM 16 or later")?;
    let [mut major, mut minor, mut patch] = [0; 3];
    // SAFETY: the three pointers are to live integers.
    unsafe { get_version(&mut major, &mut minor, &mut patch) };
    let name = format!("LLVM {major}.{minor}.{patch}");
    if !SUPPORTED.contains(&major) {
        return Err(format!("is {name}"));
    }
    // SAFETY: the symbol is only looked up.
    unsafe { library.get::<*mut ()>("LLVMInitializeNVPTXTarget") }
        .map_err(|_| format!("is {name} without the NVPTX target"))?;
    Ok(Llvm { library, release: Release { major, name } })
}

/// Aims the stubs at `library`, and returns its release.
fn bind(Llvm { library, release }: Llvm) -> Release {
    for (slot, name) in SLOTS.iter().zip(FUNCTIONS.lines()) {
        // SAFETY: only the address is taken; callers supply the type, from llvm-sys.
        if let Ok(address) = unsafe { library.get::<*mut ()>(name) } {
            slot.store(*address, Ordering::Release);
        }
    }
    // The slots point into the library for the rest of the process.
    mem::forget(library);
    release
}

#[cfg(test)]
mod tests {
    use inkwell::OptimizationLevel;
    use inkwell::context::Context;
    use inkwell::targets::{
        CodeModel, FileType, InitializationConfig, RelocMode, Target, TargetTriple,
    };

    use super::*;

    #[test]
    fn the_loaded_llvm_emits_ptx() {
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| load().unwrap());
            }
        });
        Target::initialize_nvptx(&InitializationConfig::default());
        let triple = TargetTriple::create("nvptx64-nvidia-cuda");
        let (level, reloc, model) =
            (OptimizationLevel::None, RelocMode::Default, CodeModel::Default);
        let machine = (Target::from_triple(&triple).unwrap())
            .create_target_machine(&triple, "sm_100a", "+ptx88", level, reloc, model)
            .unwrap();
        let context = Context::create();
        let module = context.create_module("empty");
        let ptx = machine.write_to_memory_buffer(&module, FileType::Assembly).unwrap();
        assert!(String::from_utf8_lossy(ptx.as_slice()).contains(".target sm_100a"));
    }

    #[test]
    fn unsuitable_libraries_are_named_with_the_cure() {
        let error = open_first(["/no/libLLVM.so".into(), "libm.so.6".into()]).unwrap_err();
        assert!(
            error.contains("/no/libLLVM.so cannot be opened; libm.so.6 is not LLVM"),
            "{error}"
        );
        assert!(error.contains("apt install libllvm22") && error.contains(OVERRIDE), "{error}");
    }

    #[test]
    fn other_releases_and_builds_without_nvptx_are_refused() {
        let folder = tempfile::tempdir().unwrap();
        let (oldest, newest) = SUPPORTED.into_inner();
        for (major, lack) in
            [(oldest - 1, ""), (newest + 1, ""), (oldest, " without the NVPTX target")]
        {
            let [source, library] =
                ["rs", "so"].map(|it| folder.path().join(format!("v{major}.{it}")));
            let function = format!("fn LLVMGetVersion(major: &mut u32) {{ *major = {major} }}");
            fs::write(&source, format!("#[no_mangle] extern \"C\" {function}")).unwrap();
            let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
            rustc.args(["--crate-type=cdylib", "-o"]).args([&library, &source]);
            assert!(rustc.status().unwrap().success());
            let error = open_first([library]).unwrap_err();
            assert!(error.starts_with("tlx needs LLVM 22 or 23: use rustup's Rust"), "{error}");
            let reason = format!("v{major}.so is LLVM {major}.0.0{lack})");
            assert!(error.ends_with(&reason), "{error}");
        }
    }
}
