//! Checks on single arguments, and on where they lie in memory.

use std::f32::consts::LOG2_E;
use std::fmt::Display;

use tlx_runtime::abi::TensorMap;
use tlx_runtime::{Device, Dtype, Error, Recording, Result, Tensor};

pub(crate) type Named<'a> = (&'a str, &'a Tensor<'a>);

pub(crate) fn refuse(name: &str, reason: impl Display) -> Error {
    Error::argument("attention", name, reason)
}

pub(crate) fn expect(name: &str, found: &Tensor, dtype: Dtype, shape: &[usize]) -> Result<()> {
    if found.dtype() != dtype {
        return Err(refuse(name, format!("expected {dtype}, found {}", found.dtype())));
    }
    if found.shape() != shape {
        return Err(refuse(name, format!("expected shape {shape:?}, found {:?}", found.shape())));
    }
    Ok(())
}

pub(crate) fn contiguous(name: &str, tensor: &Tensor) -> Result<()> {
    if !tensor.is_contiguous() {
        return Err(refuse(name, format!("expected a contiguous tensor, found {tensor:?}")));
    }
    if !tensor.address().is_multiple_of(tensor.dtype().bytes() as u64) {
        return Err(refuse(name, format!("it is not aligned for {}", tensor.dtype())));
    }
    Ok(())
}

pub(crate) fn on_device(device: &Device, tensors: &[Named]) -> Result<()> {
    match tensors.iter().find(|(_, tensor)| !tensor.is_on(device)) {
        Some((name, _)) => Err(refuse(name, format!("the tensor is not on {device}"))),
        None => Ok(()),
    }
}

/// Checks that TMA can copy a tensor. The launch would too, but its message would show the kernel's
/// order of axes and not the caller's.
pub(crate) fn copyable(name: &str, view: &Tensor) -> Result<()> {
    if view.is_empty() {
        return Ok(());
    }
    TensorMap::validate_tensor(view.dtype(), view.address(), view.shape(), view.strides())
        .map_err(|error| refuse(name, format!("{error}; pass a contiguous copy")))
}

/// Checks that the tensors from `first_written` on overlap neither themselves nor any other.
pub(crate) fn writable(tensors: &[Named], first_written: usize) -> Result<()> {
    let written = tensors.iter().enumerate().skip(first_written);
    for (index, (name, output)) in written.filter(|(_, (_, tensor))| !tensor.is_empty()) {
        Recording::note_written(output);
        if may_repeat_elements(output) {
            return Err(refuse(name, format!("the elements of {output:?} overlap each other")));
        }
        if let Some((other, _)) = tensors[..index].iter().find(|(_, other)| may_meet(output, other))
        {
            return Err(refuse(name, format!("it overlaps `{other}`; give it its own memory")));
        }
    }
    Ok(())
}

/// False if the two lie apart, or take turns as the parts of a packed tensor do.
pub(crate) fn may_meet(a: &Tensor, b: &Tensor) -> bool {
    let (first, second) = (a.byte_range(), b.byte_range());
    if second.is_empty() || first.end <= second.start || second.end <= first.start {
        return false;
    }
    !byte_steps(a).any(|(_, period)| {
        // Modulo the period, each tensor lies within one run of bytes.
        let width = |tensor: &Tensor| {
            let inner = byte_steps(tensor).filter(|(_, step)| !step.is_multiple_of(period));
            inner.map(|(count, step)| count * step).sum::<u64>() + tensor.dtype().bytes() as u64
        };
        let gap = (i128::from(second.start) - i128::from(first.start)).rem_euclid(period.into());
        width(a) <= gap as u64 && width(b) <= period - gap as u64
    })
}

/// The number and size of the steps along each axis that moves.
fn byte_steps(tensor: &Tensor) -> impl Iterator<Item = (u64, u64)> {
    let axes = tensor.shape().iter().zip(tensor.strides());
    let moving = axes.filter(|&(&extent, &stride)| extent > 1 && stride > 0);
    moving.map(|(extent, stride)| (*extent as u64 - 1, (stride * tensor.dtype().bytes()) as u64))
}

/// False if each axis steps over everything that the axes with shorter strides reach.
fn may_repeat_elements(tensor: &Tensor) -> bool {
    let axes = || {
        let all = tensor.shape().iter().zip(tensor.strides()).enumerate();
        all.filter(|(_, (extent, _))| **extent > 1)
    };
    axes().any(|(axis, (_, stride))| {
        let finer = axes().filter(|&(other, (_, step))| other != axis && step <= stride);
        finer.map(|(_, (extent, step))| (extent - 1) * step).sum::<usize>() >= *stride
    })
}

/// Whether the kernels can take a number as the unit of their scores. They multiply it by log2(e), and
/// flush subnormal numbers to zero.
pub(crate) fn is_unit(number: f32) -> bool {
    number >= f32::MIN_POSITIVE && (number * LOG2_E).is_finite()
}

/// How many of them are left by the `margin`.
pub(crate) fn multiprocessors(device: &Device, margin: u32) -> Result<u32> {
    let all = device.sm_count();
    if margin >= all {
        let reason = format!("{margin} leaves none of the {all} multiprocessors");
        return Err(refuse("sm_margin", reason));
    }
    Ok(all - margin)
}
