//! Matching the arguments of a launch to a kernel's parameters.

use tlx_abi::{Bundle, Dtype, ParamKind, TensorMap};

use crate::error::list;
use crate::{Device, Element, Error, Result, Tensor};

/// An argument of a launch. Make one with `into()` from a scalar or a [`Tensor`].
#[derive(Clone, Copy, Debug)]
pub struct Arg<'a>(Given<'a>);

#[derive(Clone, Copy, Debug)]
enum Given<'a> {
    Scalar(Scalar),
    Tensor(Tensor<'a>),
    Null,
}

impl<'a> Arg<'a> {
    /// The null pointer, for a pointer parameter that the kernel will not follow.
    pub const NULL: Self = Self(Given::Null);

    /// The tensor, if it is one.
    pub fn tensor(&self) -> Option<&Tensor<'a>> {
        match &self.0 {
            Given::Tensor(tensor) => Some(tensor),
            Given::Scalar(_) | Given::Null => None,
        }
    }
}

impl<T: Element> From<T> for Arg<'_> {
    fn from(value: T) -> Self {
        Self(Given::Scalar(Scalar::new(value)))
    }
}

impl<'a, T> From<Tensor<'a, T>> for Arg<'a> {
    fn from(tensor: Tensor<'a, T>) -> Self {
        Self(Given::Tensor(tensor.untyped()))
    }
}

impl<'a, T> From<Option<Tensor<'a, T>>> for Arg<'a> {
    /// `None` is the null pointer.
    fn from(tensor: Option<Tensor<'a, T>>) -> Self {
        tensor.map_or(Self::NULL, Self::from)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Scalar {
    dtype: Dtype,
    bytes: [u8; 8],
}

impl Scalar {
    fn new<T: Element>(value: T) -> Self {
        let mut bytes = [0; 8];
        bytes[..T::DTYPE.bytes()].copy_from_slice(bytemuck::bytes_of(&value));
        Self { dtype: T::DTYPE, bytes }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.dtype.bytes()]
    }

    pub fn padded_bytes(&self) -> [u8; 8] {
        self.bytes
    }
}

/// What a backend passes for one parameter.
#[derive(Clone)]
pub(crate) enum Value {
    Scalar(Scalar),
    Pointer(u64),
    TensorMap(Box<TensorMap>),
    Watchdog,
}

/// Checks what `args` have for the parameters of `bundle`, and returns a value for each, in order.
/// `on_tensor` hears of each tensor among them, with the index of its parameter.
pub(crate) fn bind<'a>(
    bundle: &Bundle,
    device: &Device,
    args: &[(&str, Arg<'a>)],
    mut on_tensor: impl FnMut(usize, &Tensor<'a>),
) -> Result<Vec<Value>> {
    let refuse = |name: &str, reason: &str| Error::argument(&bundle.name, name, reason);
    let mut next = 0;
    let mut steps = None::<[i32; 2]>.into_iter().flatten();
    let mut values = Vec::with_capacity(bundle.params.len());
    for (index, param) in bundle.params.iter().enumerate() {
        if !param.kind.is_given() {
            values.push(match param.kind {
                ParamKind::RaggedStep => {
                    let step = steps
                        .next()
                        .ok_or_else(|| refuse(&param.name, "it follows no ragged map"))?;
                    Value::Scalar(Scalar::new(step))
                }
                ParamKind::Timeline(_) => Value::Pointer(0),
                _ => Value::Watchdog,
            });
            continue;
        }
        // Callers mostly keep the kernel's order, so the search starts behind the last find.
        let found = (next..args.len()).chain(0..next).find(|&at| args[at].0 == param.name);
        let at = found.ok_or_else(|| refuse(&param.name, "missing"))?;
        next = at + 1;
        let (_, arg) = &args[at];
        let value = value(bundle, index, arg, device)?;
        if let Some(tensor) = arg.tensor() {
            on_tensor(index, tensor);
        }
        if let Value::TensorMap(map) = &value {
            steps = map.steps().into_iter().flatten();
        }
        values.push(value);
    }
    Ok(values)
}

/// What `arg` is to parameter number `index` of `bundle`.
pub(crate) fn value(bundle: &Bundle, index: usize, arg: &Arg, device: &Device) -> Result<Value> {
    let param = &bundle.params[index];
    convert(&param.kind, &arg.0, device)
        .map_err(|why| Error::argument(&bundle.name, &param.name, why))
}

/// Refuses an argument that is unknown, or given twice.
pub(crate) fn check_names(bundle: &Bundle, args: &[(&str, Arg)]) -> Result<()> {
    let given = || bundle.params.iter().filter(|param| param.kind.is_given());
    let expected = || given().map(|param| param.name.as_str());
    if expected().eq(args.iter().map(|(name, _)| *name)) {
        return Ok(());
    }
    for (index, (name, _)) in args.iter().enumerate() {
        let refuse = |reason: &str| Err(Error::argument(&bundle.name, name, reason));
        if !expected().any(|known| known == *name) {
            return refuse(&format!("unknown; it takes {}", list(expected())));
        }
        if args[..index].iter().any(|(earlier, _)| earlier == name) {
            return refuse("given twice");
        }
    }
    Ok(())
}

fn convert(kind: &ParamKind, given: &Given, device: &Device) -> Result<Value, String> {
    match (kind, given) {
        (_, Given::Tensor(tensor)) if !tensor.is_on(device) => {
            Err(format!("the tensor is not on {device}"))
        }
        (ParamKind::Scalar(dtype), Given::Scalar(scalar)) if scalar.dtype == *dtype => {
            Ok(Value::Scalar(*scalar))
        }
        (ParamKind::Pointer(_), Given::Null) => Ok(Value::Pointer(0)),
        (ParamKind::Pointer(dtype), Given::Tensor(tensor)) if tensor.dtype() == *dtype => {
            match tensor.address() {
                address if address % dtype.bytes() as u64 == 0 => Ok(Value::Pointer(address)),
                address => Err(format!("the address {address:#x} is not aligned for {dtype}")),
            }
        }
        (ParamKind::TensorMap(tile), Given::Tensor(tensor)) if tensor.dtype() == tile.dtype => {
            let describe = if tile.ragged { TensorMap::ragged } else { TensorMap::new };
            let map = describe(tile, tensor.address(), tensor.shape(), tensor.strides());
            map.map(|map| Value::TensorMap(map.into())).map_err(|error| error.to_string())
        }
        _ => Err(format!("expected {}, found {}", describe_kind(kind), describe_given(given))),
    }
}

fn describe_kind(kind: &ParamKind) -> String {
    match kind {
        ParamKind::Scalar(dtype) => format!("a scalar of {dtype}"),
        ParamKind::Pointer(dtype) => format!("a tensor of {dtype}"),
        ParamKind::TensorMap(tile) => format!("a tensor of {}", tile.dtype),
        other => format!("{other:?}"),
    }
}

fn describe_given(given: &Given) -> String {
    match given {
        Given::Scalar(scalar) => format!("a scalar of {}", scalar.dtype),
        Given::Tensor(tensor) => format!("a tensor of {}", tensor.dtype()),
        Given::Null => "a null pointer".into(),
    }
}
