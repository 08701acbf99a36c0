//! A model's arguments on a device, in the types that its variant takes.

use tlx_kernels::{Field, Variant};
use tlx_reference::{Argument, Model};
use tlx_runtime::{Arg, Buffer, Device, Dtype, Element, Result, Tensor, bf16, f16};

use crate::Fenced;

pub struct Arguments<'a> {
    given: Vec<(&'a Argument, Value)>,
    /// For each learned table.
    pub gradients: Vec<(&'a str, Fenced<f32>)>,
}

enum Value {
    Scalar(Arg<'static>),
    Table(Box<dyn Memory>),
}

trait Memory {
    fn tensor(&self, shape: &[usize]) -> Result<Tensor<'_>>;
}

impl<T: Element> Memory for Buffer<T> {
    fn tensor(&self, shape: &[usize]) -> Result<Tensor<'_>> {
        Ok(self.view(shape)?.untyped())
    }
}

impl<'a> Arguments<'a> {
    pub fn new(device: &Device, variant: &Variant, model: &'a Model) -> Result<Self> {
        let (fields, mut given, mut gradients) = (variant.fields(), Vec::new(), Vec::new());
        for argument @ Argument { name, shape, .. } in &model.arguments {
            let field = fields.iter().find(|field| field.name == *name);
            let field = field.unwrap_or_else(|| panic!("the variant has no field `{name}`"));
            given.push((argument, upload(device, field, &argument.values)?));
            if field.is_learned {
                gradients.push((&**name, Fenced::packed(device, shape, &[])));
            }
        }
        Ok(Self { given, gradients })
    }

    pub fn given(&self) -> Result<Vec<(&str, Arg<'_>)>> {
        let all = self.given.iter().map(|(Argument { name, shape, .. }, value)| match value {
            Value::Scalar(scalar) => Ok((&**name, *scalar)),
            Value::Table(memory) => Ok((&**name, memory.tensor(shape)?.into())),
        });
        all.collect()
    }
}

fn upload(device: &Device, field: &Field, values: &[f64]) -> Result<Value> {
    fn typed<T: Element>(
        device: &Device,
        field: &Field,
        values: impl Iterator<Item = T>,
    ) -> Result<Value> {
        let values = Vec::from_iter(values);
        Ok(match field.is_tensor {
            true => Value::Table(Box::new(Buffer::from_slice(device, &values)?)),
            false => Value::Scalar(values[0].into()),
        })
    }
    let values = values.iter().copied();
    match field.dtype {
        Dtype::F32 => typed(device, field, values.map(|x| x as f32)),
        Dtype::F16 => typed(device, field, values.map(f16::from_f64)),
        Dtype::Bf16 => typed(device, field, values.map(bf16::from_f64)),
        Dtype::Bool => typed(device, field, values.map(|x| x != 0.0)),
        Dtype::U8 => typed(device, field, values.map(|x| x as u8)),
        Dtype::I32 => typed(device, field, values.map(|x| x as i32)),
        Dtype::U32 => typed(device, field, values.map(|x| x as u32)),
        Dtype::I64 => typed(device, field, values.map(|x| x as i64)),
        Dtype::U64 => typed(device, field, values.map(|x| x as u64)),
        other => panic!("a model cannot give `{}` elements of {other}", field.name),
    }
}
