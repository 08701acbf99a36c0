//! A stand-in for NVIDIA's driver that runs no code, but logs what each thread asks of it.
//!
//! It has four GPUs: H100s, but for an A100 at 2. Their memory is the host's. Like the real
//! driver, it needs a current context, and fails every call in a context after a trap.

#![allow(non_snake_case)]

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, Ordering};
use std::{ptr, slice};

const INVALID_VALUE: u32 = 1;
const INVALID_CONTEXT: u32 = 201;
const INVALID_PTX: u32 = 218;
const LAUNCH_FAILED: u32 = 719;
const CAPTURE_UNSUPPORTED: u32 = 900;
const RELAXED_CAPTURE: u32 = 2;

static VERSION: AtomicI32 = AtomicI32::new(13_000);
static START_STATUS: AtomicU32 = AtomicU32::new(0);
static TRAPPED: [AtomicBool; 4] = [const { AtomicBool::new(false) }; 4];

thread_local! {
    static LOG: RefCell<String> = const { RefCell::new(String::new()) };
    /// In milliseconds. A kernel advances it by the number in its `// takes` comment.
    static CLOCK: Cell<f32> = const { Cell::new(0.0) };
    /// Whether a graph is being captured, and the thread's mode.
    static CAPTURE: Cell<(bool, u32)> = const { Cell::new((false, 0)) };
    /// A primary context's handle is its GPU's ordinal plus one. Other contexts add a multiple of 4.
    static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

fn log(line: String) {
    LOG.with_borrow_mut(|log| *log += &(line + "\n"));
}

fn context() -> Option<usize> {
    CONTEXTS.with_borrow(|stack| stack.last().copied())
}

/// Exports functions that return success unless their body returns something else.
macro_rules! export {
    ($check:expr; $(fn $name:ident($($arg:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($arg: $type),*) -> u32 {
            if let Some(status) = $check {
                return status;
            }
            unsafe { $body };
            0
        }
    )*};
}

export! { None::<u32>;
    fn mockTakeLog(out: *mut *mut c_char) { *out = CString::new(LOG.take()).unwrap().into_raw() }
    fn mockSetVersion(version: i32) { VERSION.store(version, Ordering::SeqCst) }
    fn mockFailToStart(status: u32) { START_STATUS.store(status, Ordering::SeqCst) }
    fn mockCapture(is_on: bool) { CAPTURE.set((is_on, CAPTURE.get().1)) }
    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32) {
        *mode = CAPTURE.replace((CAPTURE.get().0, *mode)).1
    }
    fn cuInit(_flags: u32) {
        if let status @ 1.. = START_STATUS.load(Ordering::SeqCst) {
            return status;
        }
    }
    fn cuDriverGetVersion(version: *mut i32) { *version = VERSION.load(Ordering::SeqCst) }
    fn cuGetErrorString(_error: u32, text: *mut *const c_char) { *text = c"mock error".as_ptr() }
    fn cuDeviceGetCount(count: *mut i32) { *count = 4 }
    fn cuDeviceGet(device: *mut i32, ordinal: i32) { *device = ordinal }
    fn cuDeviceGetName(name: *mut c_char, _len: i32, device: i32) {
        name.copy_from(if device == 2 { c"A100" } else { c"H100" }.as_ptr(), 5)
    }
    fn cuDeviceGetAttribute(value: *mut i32, attribute: u32, device: i32) {
        *value = match attribute {
            16 => 132,                            // multiprocessors
            36 => 2_619_000,                      // memory clock in kHz
            37 => 5120,                           // bits of the memory bus
            75 => if device == 2 { 8 } else { 9 } // major
            76 => 0,                              // minor
            115 => 1,                             // memory pools
            _ => return INVALID_VALUE,
        }
    }
    fn cuDevicePrimaryCtxRetain(context: *mut usize, device: i32) { *context = device as usize + 1 }
    fn cuCtxGetCurrent(current: *mut usize) { *current = context().unwrap_or(0) }
    fn cuCtxGetDevice(device: *mut i32) { *device = (context().unwrap() as i32 - 1) % 4 }
    // A stream's handle counts contexts in hundreds.
    fn cuStreamGetCtx(stream: usize, context: *mut usize) { *context = stream / 100 + 1 }
    fn cuCtxPushCurrent_v2(context: usize) { CONTEXTS.with_borrow_mut(|stack| stack.push(context)) }
    fn cuCtxPopCurrent_v2(popped: *mut usize) {
        *popped = CONTEXTS.with_borrow_mut(Vec::pop).unwrap()
    }
}

fn context_error() -> Option<u32> {
    match context() {
        None => Some(INVALID_CONTEXT),
        Some(context) => TRAPPED[context - 1].load(Ordering::SeqCst).then_some(LAUNCH_FAILED),
    }
}

fn garbage(bytes: usize) -> *mut u8 {
    vec![u128::MAX; bytes.div_ceil(16)].leak().as_mut_ptr().cast()
}

#[repr(C)]
struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: usize,
    attributes: *const [u32; 18],
    attribute_count: u32,
}

export! { context_error();
    fn cuStreamSynchronize(stream: usize) { log(format!("synchronize stream={stream}")) }
    // An event's handle points to its time.
    fn cuEventCreate(event: *mut *mut f32, _flags: u32) { *event = garbage(4).cast() }
    fn cuEventRecord(event: *mut f32, _stream: usize) { *event = CLOCK.get() }
    fn cuEventElapsedTime(time: *mut f32, start: &f32, end: &f32) { *time = end - start }
    fn cuEventDestroy_v2(_event: usize) { log("destroy event".into()) }
    fn cuMemAllocAsync(address: *mut *mut u8, bytes: usize, _stream: usize) {
        if bytes == 0 {
            return INVALID_VALUE;
        }
        *address = garbage(bytes)
    }
    fn cuMemFreeAsync(_address: usize, stream: usize) { log(format!("free stream={stream}")) }
    fn cuMemsetD8Async(to: *mut u8, byte: u8, bytes: usize, _stream: usize) {
        to.write_bytes(byte, bytes)
    }
    fn cuMemcpyHtoDAsync_v2(to: *mut u8, from: *const u8, bytes: usize, _stream: usize) {
        to.copy_from(from, bytes)
    }
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: *const u8, bytes: usize, _stream: usize) {
        to.copy_from(from, bytes)
    }
    fn cuMemHostAlloc(host: *mut *mut u8, bytes: usize, flags: u32) {
        if matches!(CAPTURE.get(), (true, mode) if mode != RELAXED_CAPTURE) {
            return CAPTURE_UNSUPPORTED;
        }
        log(format!("pin bytes={bytes} flags={flags}"));
        *host = garbage(bytes)
    }
    fn cuMemHostGetDevicePointer_v2(device: *mut usize, host: usize, _flags: u32) { *device = host }

    // A module's handle, and its function's, is its text.
    fn cuModuleLoadDataEx(
        module: *mut *mut c_char, image: *const c_char, _count: u32, _options: *const u32,
        values: *const *mut c_char
    ) {
        let text = CStr::from_ptr(image);
        let kind = match text.to_str().unwrap() {
            cubin if cubin.starts_with("\x7fELF") && VERSION.load(Ordering::SeqCst) >= 13_000 => "cubin",
            ptx if ptx.contains(".entry") => "ptx",
            _ => {
                (*values).copy_from(c"line 1: syntax".as_ptr(), 15);
                return INVALID_PTX;
            }
        };
        log(format!("load {kind} gpu={}", context().unwrap() - 1));
        *module = CString::from(text).into_raw()
    }
    fn cuModuleGetFunction(function: *mut usize, module: usize, _name: *const c_char) {
        *function = module
    }
    fn cuFuncSetAttribute(_function: usize, attribute: u32, value: i32) {
        log(format!("attribute {attribute}={value}"))
    }
    fn cuTensorMapEncodeTiled(
        map: *mut [u64; 2], dtype: u32, rank: u32, address: u64, shape: *const u64,
        strides: *const u64, tile: *const u32, steps: *const u32, _interleave: u32, swizzle: u32,
        _l2: u32, _fill: u32
    ) {
        let rank = rank as usize;
        if map.addr() % 64 != 0 || slice::from_raw_parts(steps, rank) != vec![1; rank] {
            return INVALID_VALUE;
        }
        let (shape, tile) = (slice::from_raw_parts(shape, rank), slice::from_raw_parts(tile, rank));
        let strides = slice::from_raw_parts(strides, rank - 1);
        log(format!("map type={dtype} {shape:?} strides={strides:?} box={tile:?} swizzle={swizzle}"));
        *map = [address, 0xff_ffff]
    }
    fn cuTensorMapReplaceAddress(map: *mut [u64; 2], address: u64) {
        log(format!("move map to {address:x}"));
        *map = [address, 0xff_ffff]
    }
    fn cuLaunchKernelEx(
        config: &LaunchConfig, function: *const c_char, params: *const *const c_void, _extra: usize
    ) {
        let text = CStr::from_ptr(function).to_str().unwrap();
        if text.contains("trap;") {
            let watchdog = ptr::read_unaligned((*params).cast::<*mut u32>());
            *watchdog.add(1) = 1;
            TRAPPED[context().unwrap() - 1].store(true, Ordering::SeqCst);
            return 0;
        }
        let time = text.lines().find_map(|line| line.strip_prefix("// takes "));
        CLOCK.set(CLOCK.get() + time.map_or(0.0, |time| time.parse().unwrap()));
        let declared = text.lines().filter(|line| line.trim_start().starts_with(".param"));
        let values = declared.enumerate().map(|(index, line)| match *params.add(index) {
            at if line.contains("[128]") => format!("{:x?}", at.cast::<[u64; 2]>().read()),
            at if line.contains("64") => format!("{:x}", at.cast::<u64>().read_unaligned()),
            at => format!("{:x}", at.cast::<u32>().read_unaligned()),
        });
        let LaunchConfig { grid, block, shared_bytes, stream, .. } = config;
        let attributes = slice::from_raw_parts(config.attributes, config.attribute_count as usize);
        let attributes = Vec::from_iter(attributes.iter().map(|attribute| &attribute[..5]));
        let values = values.collect::<Vec<_>>().join(" ");
        log(format!("launch {grid:?} {block:?} {shared_bytes} stream={stream} {attributes:?}: {values}"))
    }
}
