//! Tensors with NaN all around them, for tests.

use crate::{Buffer, Device, Element, Tensor, bf16, f16};

/// NaNs before the first element and after the last. It keeps the tensor aligned for TMA.
const MARGIN: usize = 256;

/// A float that converts to and from `f64`.
pub trait Float: Element + Into<f64> {
    /// `number`, rounded to this type.
    fn nearest(number: f64) -> Self;
}

impl Float for f32 {
    fn nearest(number: f64) -> Self {
        number as f32
    }
}

impl Float for bf16 {
    fn nearest(number: f64) -> Self {
        Self::from_f64(number)
    }
}

impl Float for f16 {
    fn nearest(number: f64) -> Self {
        Self::from_f64(number)
    }
}

/// A tensor whose gaps and margins hold NaN, so that a stray read spoils the result and a stray
/// write shows.
pub struct Fenced<T> {
    buffer: Buffer<T>,
    shape: Vec<usize>,
    strides: Vec<usize>,
    /// The index in the buffer of each element, in row-major order.
    places: Vec<usize>,
}

impl<T: Float> Fenced<T> {
    /// Lays out the row-major `values`, or NaN if there are none, with the axes in `order` from the
    /// outermost in, and each axis padded by `padding` indices.
    pub fn new(
        device: &Device,
        shape: &[usize],
        (order, padding): (&[usize], usize),
        values: &[f64],
    ) -> Self {
        let (mut strides, mut length) = (vec![0; shape.len()], 1);
        for &axis in order.iter().rev() {
            strides[axis] = length;
            // Strides must stay multiples of 16 bytes.
            length *= shape[axis].max(1) + if length == 1 { 8 * padding } else { padding };
        }
        let places = shape.iter().zip(&strides).fold(vec![MARGIN], |outer, (&extent, stride)| {
            outer.iter().flat_map(|start| (0..extent).map(move |i| start + i * stride)).collect()
        });
        let mut elements = vec![T::nearest(f64::NAN); length + 2 * MARGIN];
        places.iter().zip(values).for_each(|(&at, &value)| elements[at] = T::nearest(value));
        let buffer = Buffer::from_slice(device, &elements).unwrap();
        Self { buffer, shape: shape.to_vec(), strides, places }
    }

    /// A row-major tensor without gaps.
    pub fn packed(device: &Device, shape: &[usize], values: &[f64]) -> Self {
        Self::new(device, shape, (&Vec::from_iter(0..shape.len()), 0), values)
    }

    /// The tensor, without the NaNs around it.
    pub fn view(&self) -> Tensor<'_, T> {
        let inner = self.buffer.flat().slice(0, MARGIN..self.buffer.len()).unwrap();
        inner.strided(&self.shape, &self.strides).unwrap()
    }

    /// The elements in row-major order. Panics if anything around them was written.
    pub fn read(&self) -> Vec<T> {
        let mut all = self.buffer.to_vec().unwrap_or_else(|error| panic!("{error}"));
        let nan = T::nearest(f64::NAN);
        let values = self.places.iter().map(|&at| std::mem::replace(&mut all[at], nan)).collect();
        let stray = all.iter().position(|&element| !element.into().is_nan());
        assert_eq!(stray, None, "a write went outside {:?}", self.view());
        values
    }

    /// [`Fenced::read`], as `f64`s.
    pub fn read_wide(&self) -> Vec<f64> {
        self.read().into_iter().map(Into::into).collect()
    }
}
