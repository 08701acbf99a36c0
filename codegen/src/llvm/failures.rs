//! Turns the failures at which LLVM would end the process into errors.

use std::cell::OnceCell;
use std::ffi::{CStr, c_char, c_void};
use std::sync::mpsc;
use std::{ptr, thread};

use inkwell::context::Context;
use llvm_sys::LLVMDiagnosticSeverity::LLVMDSError;
use llvm_sys::core as sys;
use llvm_sys::error_handling::LLVMInstallFatalErrorHandler;
use llvm_sys::prelude::LLVMDiagnosticInfoRef;

/// LLVM recurses deeply, and expects no less than a main thread's stack.
const STACK_BYTES: usize = 16 << 20;

thread_local! {
    /// Hands a failure to the thread that waits for this one.
    static REPORT: OnceCell<Box<dyn Fn(String)>> = const { OnceCell::new() };
}

/// Runs `work` with a context and a thread of its own. LLVM must be loaded.
///
/// LLVM can neither go on after a fatal error nor be unwound, so that thread then sleeps for good.
pub(super) fn contained<T: Send + 'static>(
    work: impl FnOnce(&Context) -> Result<T, String> + Send + 'static,
) -> Result<T, String> {
    let (sender, outcome) = mpsc::channel();
    let run = move || {
        let failures = sender.clone();
        REPORT.with(|report| _ = report.set(Box::new(move |why| _ = failures.send(Err(why)))));
        let context = Context::create();
        // SAFETY: the context is live, and both handlers are plain functions.
        unsafe {
            LLVMInstallFatalErrorHandler(Some(on_fatal_error));
            sys::LLVMContextSetDiagnosticHandler(
                context.raw(),
                Some(on_diagnostic),
                ptr::null_mut(),
            );
        }
        let result = work(&context);
        // The process may end once it has the result, and LLVM must be idle by then.
        drop(context);
        let _ = sender.send(result);
    };
    thread::Builder::new().stack_size(STACK_BYTES).spawn(run).map_err(|error| error.to_string())?;
    outcome.recv().unwrap_or_else(|_| Err("its thread panicked".into()))
}

extern "C" fn on_fatal_error(reason: *const c_char) {
    // SAFETY: LLVM passes a C string.
    let reason = unsafe { CStr::from_ptr(reason) }.to_string_lossy().into_owned();
    REPORT.with(|report| match report.get() {
        Some(report) => {
            report(reason);
            loop {
                thread::park();
            }
        }
        None => eprintln!("LLVM failed: {reason}"),
    });
}

extern "C" fn on_diagnostic(diagnostic: LLVMDiagnosticInfoRef, _: *mut c_void) {
    // SAFETY: LLVM passes a live diagnostic.
    unsafe {
        if sys::LLVMGetDiagInfoSeverity(diagnostic) == LLVMDSError {
            on_fatal_error(sys::LLVMGetDiagInfoDescription(diagnostic));
        }
    }
}
