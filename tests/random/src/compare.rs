//! Launches a compiled program, and holds its result to the plain evaluation.

use tlx_runtime::{Buffer, Bundle, Device, Dtype, Kernel, Result, Tensor};

use crate::Outcome;
use crate::evaluate::evaluate;
use crate::number::Number;
use crate::program::Program;

pub fn compare(program: &Program, bundle: Bundle, device: &Device) -> Outcome<()> {
    let (dtype, wanted) = (program.result.dtype, evaluate(program).repeat(program.replicas));
    let mut memories = Vec::new();
    for (index, input) in program.inputs.iter().enumerate() {
        let bits = input.elements.iter().map(|x| x.bits(input.dtype));
        memories.push(Memory::new(device, format!("input{index}"), input.dtype, bits)?);
    }
    // Every bit of the result starts out wrong.
    let poison = wanted.iter().map(|x| !x.bits(dtype));
    memories.push(Memory::new(device, "result".into(), dtype, poison)?);
    launch(&Kernel::from(bundle), device, &memories)?;

    let found = memories.last().expect("it was pushed").elements()?;
    match (0..wanted.len()).find(|&index| !found[index].is(wanted[index])) {
        Some(i) => Err(format!("element {i} is {:?}, not {:?}", found[i], wanted[i]).into()),
        None => Ok(()),
    }
}

/// The elements of an argument.
struct Memory {
    name: String,
    dtype: Dtype,
    bytes: Buffer<u8>,
}

impl Memory {
    fn new(
        device: &Device,
        name: String,
        dtype: Dtype,
        bits: impl Iterator<Item = u64>,
    ) -> Result<Self> {
        let bytes =
            Vec::from_iter(bits.flat_map(|x| x.to_le_bytes().into_iter().take(dtype.bytes())));
        Ok(Self { name, dtype, bytes: Buffer::from_slice(device, &bytes)? })
    }

    fn elements(&self) -> Result<Vec<Number>> {
        let bits = |bytes: &[u8]| bytes.iter().rfold(0, |high, &low| high << 8 | u64::from(low));
        let element = |bytes| Number::from_bits(self.dtype, bits(bytes));
        let bytes = self.bytes.to_vec()?;
        Ok(bytes.chunks(self.dtype.bytes()).map(element).collect())
    }
}

fn launch(kernel: &Kernel, device: &Device, memories: &[Memory]) -> Result<()> {
    let mut args = Vec::new();
    for Memory { name, dtype, bytes } in memories {
        let (address, length) = (bytes.flat().address(), bytes.len() / dtype.bytes());
        // SAFETY: the buffer holds that many elements, and outlives the launch.
        let tensor = unsafe { Tensor::from_raw_parts(device, *dtype, address, &[length], &[1]) }?;
        args.push((name.as_str(), tensor.into()));
    }
    // SAFETY: a program touches the elements of its inputs and its result, and no others.
    unsafe { kernel.launch(device, [1; 3], &args) }?;
    device.synchronize()
}
