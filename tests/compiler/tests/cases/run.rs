//! Launches cases, and compares what they wrote with what they should have.

use tlx_cases::{Argument, Case, Contents, Number};
use tlx_compiler_tests::kernels::KERNELS;
use tlx_harness::Target;
use tlx_runtime::{Arg, Buffer, Device, Dtype, Element, bf16, f16};

/// A missing barrier shows only under some schedules.
const SEEDS: u64 = 4;

/// Runs all the cases of a group, and then reports each one that failed.
pub fn group(target: Target, group: &str) {
    let arch = target.device().arch();
    let specs =
        Vec::from_iter(tlx_cases::all().into_iter().filter(|s| s.group == group && s.arch == arch));
    assert!(!specs.is_empty(), "`{group}` has no case for {arch}");
    let faults = Vec::from_iter(specs.iter().filter_map(|spec| {
        let (case, _) = spec.trace();
        (0..SEEDS).find_map(|seed| {
            let fault = launch(&target.device_with(seed, 2), &spec.name, &case).err()?;
            Some(format!("`{}`, with seed {seed}:\n{fault}", spec.name))
        })
    }));
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
}

fn launch(device: &Device, name: &str, case: &Case) -> Result<(), String> {
    let arguments = case.arguments.borrow();
    let uploads = Vec::from_iter(arguments.iter().map(|argument| upload(device, argument)));
    let args = Vec::from_iter(arguments.iter().zip(&uploads).map(|(a, on)| (&*a.name, on.arg())));
    let (_, kernel) = KERNELS.iter().find(|(built, _)| *built == name).ok_or("it was not built")?;
    // SAFETY: a case makes its tensors to fit its accesses.
    let launched = unsafe { kernel.launch(device, case.grid.get(), &args) };
    launched.and_then(|()| device.synchronize()).map_err(|error| error.to_string())?;
    let faults =
        Vec::from_iter(arguments.iter().zip(&uploads).filter_map(|(argument, on)| {
            Some(format!("  {}: {}", argument.location, on.fault()?))
        }));
    if faults.is_empty() { Ok(()) } else { Err(faults.join("\n")) }
}

/// An argument on the device, whatever its element type.
trait Upload {
    fn arg(&self) -> Arg<'_>;
    fn fault(&self) -> Option<String>;
}

impl<T: Number + Element> Upload for (&Contents<T>, Buffer<T>) {
    fn arg(&self) -> Arg<'_> {
        let (Contents { before, .. }, buffer) = self;
        match *before.shape {
            [] => before.elements[0].into(),
            _ => buffer.view(&before.shape).unwrap().into(),
        }
    }

    fn fault(&self) -> Option<String> {
        let (contents, buffer) = self;
        contents.fault(&buffer.to_vec().unwrap())
    }
}

fn upload<'a>(device: &Device, argument: &'a Argument) -> Box<dyn Upload + 'a> {
    fn of<'a, T: Number + Element>(
        device: &Device,
        argument: &'a Argument,
    ) -> Box<dyn Upload + 'a> {
        let contents: &Contents<T> = argument.contents.downcast_ref().unwrap();
        Box::new((contents, Buffer::from_slice(device, &contents.before.elements).unwrap()))
    }
    let typed = match argument.dtype {
        Dtype::Bool => of::<bool>,
        Dtype::U8 => of::<u8>,
        Dtype::I32 => of::<i32>,
        Dtype::U32 => of::<u32>,
        Dtype::I64 => of::<i64>,
        Dtype::U64 => of::<u64>,
        Dtype::F16 => of::<f16>,
        Dtype::Bf16 => of::<bf16>,
        Dtype::F32 => of::<f32>,
        other => panic!("no case can hold {other}"),
    };
    typed(device, argument)
}
