//! Scales of 0 and below.
//!
//! The kernels take a row's greatest product for its greatest score, so their scale is positive. Its
//! sign goes into a copy of `q`, and afterwards into `dq`.

use tlx_catalogue::Role;
use tlx_runtime::{Buffer, Device, Result, Tensor};

use crate::Attention;
use crate::checks::{self, refuse};
use crate::library::Wanted;
use crate::problem::Problem;
use crate::strided::{Strided, names};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sign {
    Negative,
    Zero,
    Positive,
}

impl Sign {
    /// The sign of `scale`, and a size that the kernels can take. A subnormal scale counts as 0.
    pub fn split(scale: f32) -> Result<(Self, f32)> {
        match scale.abs() {
            ..f32::MIN_POSITIVE => Ok((Self::Zero, 1.0)),
            size if !checks::is_unit(size) => {
                Err(refuse("scale", format!("expected a finite f32 below 2^127, found {scale:?}")))
            }
            size => Ok((if scale < 0.0 { Self::Negative } else { Self::Positive }, size)),
        }
    }
}

impl Problem<'_> {
    /// The caller's scale.
    pub fn signed_scale(&self) -> f32 {
        match self.sign {
            Sign::Negative => -self.scale,
            Sign::Zero => 0.0,
            Sign::Positive => self.scale,
        }
    }

    /// Runs `pass` on a problem that has the same scores, and a positive scale.
    pub fn with_positive_scale(
        &self,
        device: &Device,
        pass: impl FnOnce(&Problem) -> Result<()>,
    ) -> Result<()> {
        let q = self.inputs.q;
        if self.sign == Sign::Positive || q.is_empty() {
            return pass(self);
        }
        // It is freed in stream order, after the kernels that `pass` enqueues.
        let bytes = self.q.all_rows() * self.q.head_dim * q.dtype().bytes();
        let buffer = Buffer::<u8>::unwritten(device, bytes)?;
        let copy = buffer.flat().cast_to(q.dtype())?.reshape(q.shape())?;
        self.multiply_by_sign(device, q, copy)?;
        let mut positive = Attention { q: copy, ..*self.inputs }.scale(self.scale);
        positive.options.former_sign = Some(self.signed_scale() / self.scale);
        pass(&Problem::of(&positive)?)
    }

    /// Turns the `dq` of that problem into this one's.
    pub fn restore_sign(&self, device: &Device, dq: Tensor) -> Result<()> {
        match self.sign {
            Sign::Positive => Ok(()),
            Sign::Negative | Sign::Zero => self.multiply_by_sign(device, dq, dq),
        }
    }

    fn multiply_by_sign(&self, device: &Device, from: Tensor, to: Tensor) -> Result<()> {
        let kernel =
            Wanted::plain(device.arch(), self.dtype, self.q.head_dim).shipped(Role::Sign)?;
        let sign_bits: u16 = if from.dtype().bytes() == 1 { 0x8080 } else { 0x8000 };
        let kept = if self.sign == Sign::Zero { 0 } else { u16::MAX };
        let rest = [
            ("rows", (self.q.rows as i32).into()),
            ("flipped", sign_bits.into()),
            ("kept", kept.into()),
        ];
        let from = Strided::vectors(from)?.arguments(names!("tensors0"));
        let to = Strided::vectors(to)?.arguments(names!("tensors1"));
        // SAFETY: both tensors are shaped like `q`, whose rows the grid covers.
        unsafe {
            kernel.launch(device, self.q.tiles(kernel.tile_rows), &[&from[..], &to, &rest].concat())
        }
    }
}
