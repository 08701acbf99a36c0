//! How rows of any head dim lie in shared memory.

/// The 16-bit columns that TMA copies as one box, and that one swizzle covers.
pub(super) const PANEL: usize = 64;
/// The most columns that a buffer has. Longer rows pass through it in chunks.
pub(super) const CHUNK: usize = 256;

/// The columns of a buffer for rows of `dim`. TMA is slow with narrow boxes, so it fills whole panels
/// with zeros, and the products leave those out.
pub(super) fn padded(dim: usize) -> usize {
    dim.next_multiple_of(if dim > PANEL / 2 { PANEL } else { PANEL / 2 })
}

/// The chunks of a row, given the head dims of the keys and of the values.
pub(super) fn chunks(dims: [usize; 2]) -> usize {
    let step = if dims[0].max(dims[1]) > 2 * PANEL { PANEL } else { 16 };
    let fits = |dim: &usize| (1..=CHUNK).contains(dim) && dim.is_multiple_of(step);
    assert!(
        dims.iter().all(fits) || dims == [2 * CHUNK; 2],
        "head dims are multiples of 16 up to 128, or of 64 up to 256, or both 512; not {dims:?}"
    );
    dims[0].div_ceil(CHUNK)
}
