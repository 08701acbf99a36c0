//! Tensors as the small kernels' `Strided` takes them: rows of 16-bit words.

use tlx_runtime::{Arg, Result, Tensor};

use crate::problem::heads_first;

/// The names of the parameters of a `Strided` that is called `$name`.
macro_rules! names {
    ($name:literal) => {
        [
            concat!($name, "_data"),
            concat!($name, "_strides0"),
            concat!($name, "_strides1"),
            concat!($name, "_strides2"),
            concat!($name, "_heads"),
            concat!($name, "_words"),
        ]
    };
}
pub(crate) use names;

/// The default stands for no tensor.
#[derive(Clone, Copy, Default)]
pub(crate) struct Strided<'a> {
    data: Option<Tensor<'a, u16>>,
    strides: [i64; 3],
    heads: i32,
    words: i32,
}

impl<'a> Strided<'a> {
    /// A tensor with a vector for each row, in the caller's order of axes.
    pub fn vectors(tensor: Tensor<'a>) -> Result<Self> {
        Self::new(heads_first(tensor)?)
    }

    /// A contiguous tensor with a number for each row, such as the LSE.
    pub fn statistic(tensor: Tensor<'a>) -> Result<Self> {
        let shape = [&[1], tensor.shape(), &[1]].concat();
        Self::new(tensor.reshape(&shape[shape.len() - 4..])?)
    }

    fn new(tensor: Tensor<'a>) -> Result<Self> {
        if tensor.is_empty() {
            return Ok(Self::default());
        }
        let (size, bytes) = (tensor.dtype().bytes(), tensor.byte_range());
        let all = tensor.strided(&[(bytes.end - bytes.start) as usize / size], &[1])?;
        let words = |elements: usize| elements.wrapping_mul(size) / 2;
        Ok(Self {
            data: Some(all.cast()?),
            strides: [0, 1, 2].map(|axis| words(tensor.strides()[axis]) as i64),
            heads: tensor.shape()[1] as i32,
            words: words(tensor.shape()[3]) as i32,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.data.is_none()
    }

    pub fn arguments(self, names: [&'static str; 6]) -> [(&'static str, Arg<'a>); 6] {
        let [batch, head, row] = self.strides.map(Arg::from);
        let values = [self.data.into(), batch, head, row, self.heads.into(), self.words.into()];
        std::array::from_fn(|index| (names[index], values[index]))
    }
}
