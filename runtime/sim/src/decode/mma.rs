use super::Reader;
use crate::error::Result;
use crate::numeric::{Format, Type};
use crate::program::{Mma, Op};

pub fn mma(r: &mut Reader) -> Result<Op> {
    r.aligned()?;
    r.require(&["m16n8k16", "row", "col", "f32", "f32"])?;
    let inputs = [("f16", Format::F16), ("bf16", Format::Bf16)];
    let (format, other) = (r.one_from(&inputs)?, r.one_from(&inputs)?);
    r.only_if(format == other)?;
    let (d, a) = (r.outputs(Type::F32, 4)?, r.inputs(Type::B32, 4)?);
    let (b, c) = (r.inputs(Type::B32, 2)?, r.inputs(Type::F32, 4)?);
    Ok(Op::Mma(Box::new(Mma { format, d, a, b, c })))
}
