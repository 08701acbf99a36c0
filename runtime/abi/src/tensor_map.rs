use serde::{Deserialize, Serialize};

use crate::Dtype;

const MAX_RANK: usize = 5;

/// How the 16-byte chunks of a row are permuted in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Swizzle {
    None,
    Bytes32,
    Bytes64,
    Bytes128,
}

impl Swizzle {
    /// The width of the rows that are swizzled, if any are.
    pub fn bytes(self) -> Option<usize> {
        match self {
            Swizzle::None => None,
            Swizzle::Bytes32 => Some(32),
            Swizzle::Bytes64 => Some(64),
            Swizzle::Bytes128 => Some(128),
        }
    }
}

/// The compiler's half of a tensor map: what one TMA instruction moves.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TileBox {
    /// The element type.
    pub dtype: Dtype,
    /// Elements along each axis of the tensor, outermost first.
    pub extents: Vec<u32>,
    /// The layout in shared memory.
    pub swizzle: Swizzle,
    /// Whether the kernel stores through the map.
    #[serde(default)]
    pub written: bool,
    /// Whether the kernel takes a [ragged](TensorMap::ragged) map.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ragged: bool,
}

impl TileBox {
    /// A box; [`TileBox::validate`] says whether the hardware takes it.
    pub fn new(dtype: Dtype, extents: Vec<u32>, swizzle: Swizzle) -> Self {
        Self { dtype, extents, swizzle, written: false, ragged: false }
    }

    /// Checks the limits that `cuTensorMapEncodeTiled` puts on a box.
    pub fn validate(&self) -> Result<(), TensorMapError> {
        let extents = &self.extents;
        require((1..=MAX_RANK).contains(&extents.len()), || {
            format!("a tensor map has 1 to 5 axes, not {}", extents.len())
        })?;
        require(extents.iter().all(|extent| (1..=256).contains(extent)), || {
            format!("a TMA box has 1 to 256 elements along each axis, not {extents:?}")
        })?;
        let row = extents[extents.len() - 1] as usize * self.dtype.bytes();
        require(row.is_multiple_of(16), || {
            format!("a row of a TMA box is a multiple of 16 bytes, not {row}")
        })?;
        require(self.swizzle.bytes().is_none_or(|width| row <= width), || {
            format!("a row of {row} bytes is wider than the swizzle {:?}", self.swizzle)
        })
    }
}

/// A tensor in global memory and the box that is copied to or from it. It is always valid.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorMap {
    tile_box: TileBox,
    address: u64,
    shape: [u64; MAX_RANK],
    byte_strides: [u64; MAX_RANK],
    last_element_offset: u64,
    steps: Option<[i32; 2]>,
}

impl TensorMap {
    /// Joins `tile_box` to a tensor, under the limits of `cuTensorMapEncodeTiled`.
    ///
    /// `shape` and `strides` count elements, outermost axis first. The stride of an axis of extent
    /// 1 is never used, so it may be anything.
    pub fn new(
        tile_box: &TileBox,
        address: u64,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self, TensorMapError> {
        tile_box.validate()?;
        let rank = tile_box.extents.len();
        require(shape.len() == rank && strides.len() == rank, || {
            format!("the kernel takes a tensor of {rank} axes, not one of shape {shape:?}")
        })?;
        Self::validate_tensor(tile_box.dtype, address, shape, strides)?;
        // Loads stop at the last column, but stores only at the next 16 bytes.
        let row = shape[rank - 1] * tile_box.dtype.bytes();
        require(!tile_box.written || row.is_multiple_of(16), || {
            format!("TMA would store past the end of rows of {row} bytes; use a multiple of 16")
        })?;
        let byte_strides = padded(byte_strides(tile_box.dtype, shape, strides));
        let last_element_offset = last_element_offset(tile_box.dtype, shape, strides);
        let shape = padded(shape.iter().map(|&extent| extent as u64));
        Ok(Self {
            tile_box: tile_box.clone(),
            address,
            shape,
            byte_strides,
            last_element_offset,
            steps: None,
        })
    }

    /// A map of a `[batch, heads, rows, columns]` tensor, through which TMA clips a copy to any run
    /// of rows.
    ///
    /// With `R = 2^30`, row `r` of the `len` before row `end` is at the coordinates
    /// `(R, head, batch * steps[0] + end * steps[1], R - len + r, column)`. The fourth axis has `R`
    /// rows, so it ends where the run does. The first takes those `R` rows off again, as its stride
    /// makes the address wrap. Moving the map's address back instead would fault: a load that is
    /// clipped still touches that address.
    #[doc(hidden)]
    pub fn ragged(
        tile_box: &TileBox,
        address: u64,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self, TensorMapError> {
        const ROWS: usize = 1 << 30;
        let (&[batch, heads, rows, columns], &[_, head_stride, _, column_stride]) =
            (shape, strides)
        else {
            let reason = format!("the kernel takes a tensor of 4 axes, not one of shape {shape:?}");
            return Err(TensorMapError(reason));
        };
        let (dtype, bytes) = (tile_box.dtype, tile_box.dtype.bytes());
        Self::validate_tensor(dtype, address, shape, strides)?;
        // The stride of an axis of extent 1 may be anything.
        let batch_stride = if batch > 1 { strides[0] } else { 0 };
        let row_stride = if rows > 1 { strides[2] } else { 16 / bytes };
        let unit = num_integer::gcd(batch_stride, row_stride).max(16 / bytes);
        let steps = [batch_stride / unit, row_stride / unit];
        let last_end =
            (batch - 1).saturating_mul(steps[0]).saturating_add(rows.saturating_mul(steps[1]));
        let wrap = (1 << 34) / bytes;
        require(rows < ROWS && last_end < i32::MAX as usize && row_stride < wrap, || {
            format!("TMA cannot count the rows of the shape {shape:?} with the strides {strides:?}")
        })?;
        let map = Self::new(
            tile_box,
            address,
            &[ROWS + 1, heads, last_end + 1, ROWS, columns],
            &[wrap - row_stride, head_stride, unit, row_stride, column_stride],
        )?;
        let last_element_offset = last_element_offset(dtype, shape, strides);
        Ok(Self { last_element_offset, steps: Some(steps.map(|step| step as i32)), ..map })
    }

    /// How far a batch and a row move along the third axis, if the map is ragged.
    #[doc(hidden)]
    pub fn steps(&self) -> Option<[i32; 2]> {
        self.steps
    }

    /// Checks the limits that `cuTensorMapEncodeTiled` puts on a tensor, whatever the box.
    #[doc(hidden)]
    pub fn validate_tensor(
        dtype: Dtype,
        address: u64,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<(), TensorMapError> {
        require(shape.iter().all(|&extent| (1..=1 << 32).contains(&(extent as u64))), || {
            format!("TMA needs every extent to be 1 to 2^32, but the shape is {shape:?}")
        })?;
        require(address.is_multiple_of(16), || {
            format!("TMA needs a 16-byte aligned tensor, but this one is at {address:#x}")
        })?;
        require(strides.last() == Some(&1) || shape.last() == Some(&1), || {
            format!("TMA needs a contiguous last axis, but the strides are {strides:?}")
        })?;
        let fits = |bytes: u64| bytes.is_multiple_of(16) && bytes < 1 << 40;
        require(byte_strides(dtype, shape, strides).all(fits), || {
            format!(
                "TMA needs strides that are multiples of 16 bytes and below 2^40, \
                 but they are {strides:?} elements of {} bytes",
                dtype.bytes()
            )
        })
    }

    /// What one TMA instruction moves.
    pub fn tile_box(&self) -> &TileBox {
        &self.tile_box
    }

    /// The bytes from the tensor's first element to its last.
    #[doc(hidden)]
    pub fn last_element_offset(&self) -> u64 {
        self.last_element_offset
    }

    /// The address of the first element.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Elements along each axis, outermost first.
    pub fn shape(&self) -> &[u64] {
        &self.shape[..self.tile_box.extents.len()]
    }

    /// The stride of every axis but the last, which is contiguous; outermost first.
    pub fn byte_strides(&self) -> &[u64] {
        &self.byte_strides[..self.tile_box.extents.len() - 1]
    }
}

fn padded(mut numbers: impl Iterator<Item = u64>) -> [u64; MAX_RANK] {
    std::array::from_fn(|_| numbers.next().unwrap_or(0))
}

/// The stride of every axis but the last. The driver checks even those that are never used.
fn byte_strides(dtype: Dtype, shape: &[usize], strides: &[usize]) -> impl Iterator<Item = u64> {
    let outer_axes = shape.iter().zip(strides).take(shape.len().saturating_sub(1));
    outer_axes.map(move |(&extent, &stride)| match extent {
        1 => 16,
        _ => (stride as u64).saturating_mul(dtype.bytes() as u64),
    })
}

fn last_element_offset(dtype: Dtype, shape: &[usize], strides: &[usize]) -> u64 {
    let steps = shape
        .iter()
        .zip(strides)
        .map(|(extent, &stride)| (extent.saturating_sub(1) as u64).saturating_mul(stride as u64));
    steps.fold(0, u64::saturating_add).saturating_mul(dtype.bytes() as u64)
}

/// Why the hardware cannot take a box or a tensor.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct TensorMapError(String);

fn require(holds: bool, message: impl FnOnce() -> String) -> Result<(), TensorMapError> {
    if holds { Ok(()) } else { Err(TensorMapError(message())) }
}
