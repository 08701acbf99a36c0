//! LLVM's optimiser and NVPTX backend.

use std::ffi::CStr;
use std::sync::Once;

use inkwell::OptimizationLevel;
use inkwell::context::Context;
use inkwell::memory_buffer::MemoryBuffer;
use inkwell::module::Module;
use inkwell::passes::PassBuilderOptions;
use inkwell::support::LLVMString;
use inkwell::targets::{
    CodeModel, FileType, InitializationConfig, RelocMode, Target, TargetMachine, TargetTriple,
};
use llvm_sys::support::LLVMParseCommandLineOptions;
use tlx_abi::Arch;

use super::{failures, loader};

/// These options are process-wide, with no other switch.
const OPTIONS: [&CStr; 4] = [
    c"tlx",
    // Shared pointers take 32 bits.
    c"-nvptx-short-ptr",
    // Lowering pairs elements itself, and the vectoriser takes minutes over bytes.
    c"-vectorize-slp=false",
    // The parser would verify the module, and abort where `verify` returns an error.
    c"-disable-auto-upgrade-debug-info",
];

pub(crate) struct Machine {
    pub context: Context,
    arch: Arch,
    target: TargetMachine,
}

impl Machine {
    pub fn new(arch: Arch) -> Result<Self, String> {
        static SET_UP: Once = Once::new();
        loader::load()?;
        SET_UP.call_once(|| {
            Target::initialize_nvptx(&InitializationConfig::default());
            let (count, options) = (OPTIONS.len() as i32, OPTIONS.map(CStr::as_ptr));
            // SAFETY: LLVM is loaded, and these are so many C strings that live for ever.
            unsafe { LLVMParseCommandLineOptions(count, options.as_ptr(), c"".as_ptr()) };
        });
        Ok(Self { context: Context::create(), arch, target: target_machine(arch)? })
    }

    pub(super) fn module(&self, name: &str) -> Module<'_> {
        let module = self.context.create_module(name);
        module.set_triple(&self.target.get_triple());
        module.set_data_layout(&self.target.get_target_data().get_data_layout());
        module
    }

    /// Optimises `module`, and returns it as LLVM IR and as PTX.
    pub fn compile(&self, module: Module<'_>) -> Result<(String, String), String> {
        // Line tables would mark the PTX as a debug target, which ptxas does not optimise. The C
        // API cannot ask for bare directives, so the request goes through the text.
        let text = module
            .to_string()
            .replace("emissionKind: LineTablesOnly", "emissionKind: DebugDirectivesOnly");
        self.compile_text(text)
    }

    fn compile_text(&self, text: String) -> Result<(String, String), String> {
        let arch = self.arch;
        failures::contained(move |context| {
            let target = target_machine(arch)?;
            let buffer =
                MemoryBuffer::create_from_memory_range_copy((text + "\0").as_bytes(), "kernel");
            let module = context.create_module_from_ir(buffer).map_err(|it| it.to_string())?;
            check_intrinsics(&module)?;
            optimise_and_emit(&module, &target).map_err(|error| error.to_string())
        })
    }
}

fn target_machine(arch: Arch) -> Result<TargetMachine, String> {
    let triple = TargetTriple::create("nvptx64-nvidia-cuda");
    let (level, model) = (OptimizationLevel::Aggressive, CodeModel::Default);
    Target::from_triple(&triple)
        .map_err(|error| error.to_string())?
        .create_target_machine(&triple, arch.name(), "+ptx88", level, RelocMode::Default, model)
        .ok_or_else(|| format!("this LLVM cannot compile for {arch}"))
}

/// LLVM would take an intrinsic that it does not know for a function defined elsewhere.
fn check_intrinsics(module: &Module<'_>) -> Result<(), String> {
    let mut declared = module.get_functions().filter(|it| it.count_basic_blocks() == 0);
    match declared.find(|function| function.get_intrinsic_id() == 0) {
        Some(unknown) => Err(format!("it has no `{}`", unknown.get_name().to_string_lossy())),
        None => Ok(()),
    }
}

fn optimise_and_emit(
    module: &Module<'_>,
    target: &TargetMachine,
) -> Result<(String, String), LLVMString> {
    module.verify()?;
    module.run_passes("default<O3>", target, PassBuilderOptions::create())?;
    let optimised = module.to_string();
    let ptx = target.write_to_memory_buffer(module, FileType::Assembly)?;
    let ptx = String::from_utf8_lossy(ptx.as_slice());
    Ok((optimised, without_inline_positions(ptx.trim_end_matches('\0'))))
}

/// LLVM 23 counts the source line up within inline PTX, but our lines are the numbers of sites.
fn without_inline_positions(ptx: &str) -> String {
    let mut is_inline = false;
    String::from_iter(ptx.split_inclusive('\n').filter(|line| {
        match line.trim() {
            "// begin inline asm" => is_inline = true,
            "// end inline asm" => is_inline = false,
            _ => {}
        }
        !(is_inline && line.starts_with("\t.loc\t"))
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compile(declaration: &str, body: &str) -> Result<(String, String), String> {
        Machine::new(Arch::Sm90a)?.compile_text(format!(
            "target triple = \"nvptx64-nvidia-cuda\"\n{declaration}
             define ptx_kernel void @k(ptr %p) {{ {body}\nret void }}
             !llvm.module.flags = !{{!0}}\n!0 = !{{i32 2, !\"Debug Info Version\", i32 3}}"
        ))
    }

    #[test]
    fn inline_ptx_keeps_the_position_before_it() {
        let ptx = |inner: &str| {
            format!(
                "\t.loc\t1 7 2\n\t// begin inline asm\n{inner}exit;\n\t// end inline asm\n\t.loc\t1 9 2\n"
            )
        };
        assert_eq!(without_inline_positions(&ptx("\t.loc\t1 8 2\n")), ptx(""));
    }

    #[test]
    fn what_llvm_cannot_compile_is_an_error_and_it_still_serves_afterwards() {
        let call = |name: &str, arguments: &str| {
            let function = format!("void @llvm.nvvm.{name}");
            let types = arguments.split(' ').next().unwrap();
            compile(
                &format!("declare {function}({types})"),
                &format!("call {function}({arguments})"),
            )
        };
        for (outcome, says) in [
            (call("nanosleep", "i8 1"), "llvm.nvvm.nanosleep"),
            (call("absent", ""), "it has no `llvm.nvvm.absent`"),
            (call("tcgen05.wait.ld", ""), "Cannot select"),
            (compile("", "call void asm sideeffect \"\", \"Z\"(ptr %p)"), "constraint"),
        ] {
            let error = outcome.unwrap_err();
            assert!(error.contains(says), "{error}");
        }
        assert!(call("nanosleep", "i32 1").unwrap().1.contains("nanosleep.u32"));
    }
}
