//! Encoding a tensor map for the hardware.

use std::ptr;

use cudarc::driver::{DriverError, sys};
use tlx_abi::{Dtype, Swizzle, TensorMap};

/// With bit 85 set, a clipped copy may touch an aligned 128 KiB after the map's address, which only
/// a tensor of twice that size is sure to hold. No driver is known to leave it clear wherever that
/// is unsafe, and none can tell the size of a ragged tensor from its map.
const SMALL_TENSOR_BYTES: u64 = 256 * 1024;
const LARGE_TENSOR_BIT: u64 = 1 << (85 - 64);

/// Encodes `map` in the current context.
pub(super) fn encode(map: &TensorMap) -> Result<sys::CUtensorMap, DriverError> {
    let tile_box = map.tile_box();
    // The type is as aligned as the driver demands.
    let mut encoded = sys::CUtensorMap { opaque: [0; 16] };
    // SAFETY: each array has an entry for each of the at most five axes. The address is only
    // recorded, not followed.
    unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut encoded,
            data_type(tile_box.dtype)?,
            map.shape().len() as u32,
            ptr::without_provenance_mut(map.address() as usize),
            innermost_first(map.shape()).as_ptr(),
            innermost_first(map.byte_strides()).as_ptr(),
            innermost_first(&tile_box.extents).as_ptr(),
            [1; 5].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle(tile_box.swizzle)?,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    }
    .result()?;
    if map.last_element_offset() < SMALL_TENSOR_BYTES {
        encoded.opaque[1] &= !LARGE_TENSOR_BIT;
    }
    Ok(encoded)
}

/// Points an encoded map at another tensor of the same layout.
pub(super) fn move_to(encoded: &mut sys::CUtensorMap, address: u64) -> Result<(), DriverError> {
    let is_small = encoded.opaque[1] & LARGE_TENSOR_BIT == 0;
    // SAFETY: the map is a valid one. The address is only recorded, not followed.
    unsafe {
        sys::cuTensorMapReplaceAddress(encoded, ptr::without_provenance_mut(address as usize))
    }
    .result()?;
    if is_small {
        encoded.opaque[1] &= !LARGE_TENSOR_BIT;
    }
    Ok(())
}

fn innermost_first<T: Copy + Default>(outermost_first: &[T]) -> [T; 5] {
    let mut axes = outermost_first.iter().rev().copied();
    std::array::from_fn(|_| axes.next().unwrap_or_default())
}

const UNSUPPORTED: DriverError = DriverError(sys::CUresult::CUDA_ERROR_NOT_SUPPORTED);

fn data_type(dtype: Dtype) -> Result<sys::CUtensorMapDataType, DriverError> {
    use sys::CUtensorMapDataType as Type;
    Ok(match dtype {
        _ if dtype.bytes() == 1 => Type::CU_TENSOR_MAP_DATA_TYPE_UINT8,
        Dtype::I16 | Dtype::U16 => Type::CU_TENSOR_MAP_DATA_TYPE_UINT16,
        Dtype::I32 => Type::CU_TENSOR_MAP_DATA_TYPE_INT32,
        Dtype::U32 => Type::CU_TENSOR_MAP_DATA_TYPE_UINT32,
        Dtype::I64 => Type::CU_TENSOR_MAP_DATA_TYPE_INT64,
        Dtype::U64 => Type::CU_TENSOR_MAP_DATA_TYPE_UINT64,
        Dtype::F16 => Type::CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        Dtype::Bf16 => Type::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        Dtype::F32 => Type::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        _ => return Err(UNSUPPORTED),
    })
}

fn swizzle(swizzle: Swizzle) -> Result<sys::CUtensorMapSwizzle, DriverError> {
    use sys::CUtensorMapSwizzle as Mode;
    Ok(match swizzle {
        Swizzle::None => Mode::CU_TENSOR_MAP_SWIZZLE_NONE,
        Swizzle::Bytes32 => Mode::CU_TENSOR_MAP_SWIZZLE_32B,
        Swizzle::Bytes64 => Mode::CU_TENSOR_MAP_SWIZZLE_64B,
        Swizzle::Bytes128 => Mode::CU_TENSOR_MAP_SWIZZLE_128B,
        _ => return Err(UNSUPPORTED),
    })
}
