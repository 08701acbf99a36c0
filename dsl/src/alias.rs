//! Buffers that share storage, and views of the same bytes in other shapes and types.

use std::marker::PhantomData;

use tlx_ir::{Alias, Buffer, Error, Location, Overlap, Placement, Shape};

use crate::buffer::allocate;
use crate::trace::{TraceId, accept, refuse, with};
use crate::{Buffers, Element, Memory, Smem, View};

/// One storage in the memory `S`, which the buffers allocated from it share as peers.
#[derive(Clone, Copy, Debug)]
pub struct StorageAliasSpec<S> {
    index: usize,
    trace: TraceId,
    memory: PhantomData<S>,
}

/// A storage as large as its buffers need. Each of them starts at its beginning, with its stages
/// back to back, unless [`set_buffer_overlap`](StorageAliasSpec::set_buffer_overlap) says otherwise.
/// Keeping their uses apart is up to the kernel.
///
/// TLX's `storage_alias_spec`; only offsets in PTX.
///
/// ```
/// use tlx::*;
///
/// /// Each stage of the scores is later reused for two halves of the weights and the row sums.
/// #[tlx::kernel]
/// fn overlapping() {
///     let storage = storage_alias_spec::<Tensor>();
///     let scores = storage.local_alloc::<f32>([128, 128], 2);
///     let weights = storage.local_alloc::<bf16>([128, 64], 4);
///     let sums = storage.local_alloc::<f32>([128, 1], 2);
///     let halves = ReuseGroup::from(weights).group_size(2);
///     let later = ReuseGroup::distinct([halves, sums.into()]);
///     storage.set_buffer_overlap(ReuseGroup::shared([scores.into(), later]));
/// }
/// # overlapping().unwrap();
/// ```
#[track_caller]
pub fn storage_alias_spec<S: Memory>() -> StorageAliasSpec<S> {
    let location = Location::caller();
    with(|trace| {
        let site = trace.site_id(location);
        let aliases = trace.builder.aliases();
        aliases.push(Alias { members: Vec::new(), size: None, overlap: None, site });
        StorageAliasSpec { index: aliases.len() - 1, trace: trace.id, memory: PhantomData }
    })
}

impl<S: Memory> StorageAliasSpec<S> {
    /// Fixes the storage's size, in bytes of shared memory or 32-bit columns of tensor memory, and
    /// refuses buffers that do not fit. TLX's `buffer_size_bytes=`.
    pub fn buffer_size(self, size: usize) -> Self {
        self.edit(|alias| alias.size = Some(size));
        self
    }

    /// Allocates `stages` tiles of `shape` in this storage. TLX's `local_alloc(.., reuse=spec)`.
    #[track_caller]
    pub fn local_alloc<T: Element>(self, shape: impl Into<Shape>, stages: usize) -> Buffers<T, S> {
        if self.edit(|alias| alias.overlap.is_some()) {
            let error = Error::new("this storage's buffers have been arranged already");
            refuse(error.help("allocate them all before `set_buffer_overlap`"));
        }
        let first = self.edit(|alias| alias.members.first().copied());
        let placement = first.map_or(Placement::Own, Placement::Reuse);
        let buffers = allocate::<T, S>(S::SPACE, shape.into(), stages, placement);
        let id = buffers.id();
        self.edit(|alias| alias.members.push(id));
        buffers
    }

    /// Cuts the storage into equal slots, of which number `i` holds stage `i` of every buffer, laid
    /// out as `group` says. It names each buffer once. TLX's `set_buffer_overlap`.
    #[track_caller]
    pub fn set_buffer_overlap(self, group: ReuseGroup) {
        let (listed, alias) = (group.0.buffers(), self.edit(|alias| alias.clone()));
        if alias.overlap.is_some() {
            refuse(Error::new("this storage's buffers have been arranged already"));
        }
        for &id in listed.iter().chain(&alias.members) {
            let fault = match listed.iter().filter(|&&other| other == id).count() {
                _ if !alias.members.contains(&id) => "is from another storage",
                0 => "is missing from the group",
                1 => continue,
                _ => "is in the group more than once",
            };
            let name = with(|trace| trace.builder.kernel().buffers[id].name.clone());
            let error = Error::new(format!("`{name}` {fault}"));
            refuse(error.help("name each buffer of this storage once, and no other"));
        }
        self.edit(|alias| alias.overlap = Some(group.0));
    }

    fn edit<R>(self, change: impl FnOnce(&mut Alias) -> R) -> R {
        self.trace.check();
        with(|trace| change(&mut trace.builder.aliases()[self.index]))
    }
}

/// How buffers lie in one slot of their storage: a tree whose leaves are [`Buffers`], by `into()`.
///
/// TLX's `reuse_group`. [`storage_alias_spec`] has an example.
#[derive(Clone, Debug)]
#[must_use]
pub struct ReuseGroup(Overlap);

impl<T, S> From<Buffers<T, S>> for ReuseGroup {
    fn from(buffers: Buffers<T, S>) -> Self {
        Self(Overlap::Buffer(buffers.id()))
    }
}

impl ReuseGroup {
    /// Parts that start together, for use at different times.
    pub fn shared(parts: impl IntoIterator<Item = Self>) -> Self {
        Self(Overlap::Shared(parts.into_iter().map(|part| part.0).collect()))
    }

    /// Parts that follow one another, for use at the same time.
    pub fn distinct(parts: impl IntoIterator<Item = Self>) -> Self {
        Self(Overlap::Distinct(parts.into_iter().map(|part| part.0).collect()))
    }

    /// Puts `stages` consecutive stages of each of these buffers in one slot, back to back.
    #[track_caller]
    pub fn group_size(self, stages: usize) -> Self {
        if !(1..=64).contains(&stages) {
            refuse(Error::new(format!("a slot holds 1 to 64 stages of a buffer, not {stages}")));
        }
        Self(Overlap::Grouped(Box::new(self.0), stages))
    }
}

/// A whole stage in another shape, with its elements in the same row-major order. No data moves, so
/// a matrix that is stored swizzled keeps its last axis.
///
/// TLX's `local_reshape`; nothing in PTX.
///
/// ```
/// use tlx::*;
///
/// #[tlx::kernel]
/// fn stack(out: Desc<f32>) {
///     let heads = local_alloc([2, 64, 32], 1)[0];
///     local_store(heads, zeros([2, 64, 32]));
///     async_descriptor_store(out, local_reshape(heads, [128, 32]), (0, 0));
/// }
/// # stack().unwrap();
/// ```
#[track_caller]
pub fn local_reshape<T: Element>(view: Smem<T>, shape: impl Into<Shape>) -> Smem<T> {
    let (from, to) = (view.shape(), shape.into());
    if from.elements() != to.elements() {
        refuse(Error::new(format!(
            "the shapes {from} and {to} differ in their numbers of elements"
        )));
    }
    recast(view, to, Placement::Reshape(view.get().buffer))
}

/// The memory of a whole stage as a tile of another type and shape, which must fit in it. If the rows
/// keep their number and their bytes, each row keeps its bits; otherwise the storage is just reused.
///
/// TLX's `local_reinterpret`; nothing in PTX.
///
/// ```
/// use tlx::*;
///
/// #[tlx::kernel]
/// fn bytes(out: Desc<u8>) {
///     let floats = local_alloc::<f32>([64, 32], 1)[0];
///     local_store(floats, full([64, 32], 1.0));
///     async_descriptor_store(out, local_reinterpret(floats, [64, 128]), (0, 0));
/// }
/// # bytes().unwrap();
/// ```
#[track_caller]
pub fn local_reinterpret<U: Element, S>(
    view: View<impl Element, S>,
    shape: impl Into<Shape>,
) -> View<U, S> {
    recast(view, shape.into(), Placement::Overlay { of: view.get().buffer, offset: 0 })
}

#[track_caller]
fn recast<U: Element, S>(
    view: View<impl Element, S>,
    shape: Shape,
    placement: Placement,
) -> View<U, S> {
    let (part, location) = (view.get(), Location::caller());
    let host = with(|trace| trace.builder.kernel().buffers[part.buffer].clone());
    if part.extents != host.shape || part.transposed {
        let error = Error::new(format!("this takes a whole stage of `{}`, as it is", host.name));
        refuse(error.help("slice or transpose the result instead"));
    }
    // One buffer serves all like calls, so that their views count as the same in a device loop.
    let buffer = accept(with(|trace| {
        let is_like = |b: &Buffer| (b.placement, b.dtype, b.shape) == (placement, U::DTYPE, shape);
        if let Some((id, _)) = trace.builder.kernel().buffers.iter().find(|(_, b)| is_like(b)) {
            return Ok(id);
        }
        let name = trace.names.unique(&format!("{}.{}", host.name, U::DTYPE));
        let site = trace.site_id(location);
        trace.builder.buffer(Buffer { name, dtype: U::DTYPE, shape, placement, site, ..host })
    }));
    view.of_buffer(buffer, shape)
}

/// `size` columns of a view, from `offset` on; short for [`View::slice`].
///
/// TLX's `subslice`; address arithmetic in PTX.
///
/// ```
/// use tlx::*;
///
/// #[tlx::kernel]
/// fn clear_right_half() {
///     let sums = tmem_alloc::<f32>([128, 128], 1)[0];
///     local_store(subslice(sums, 64, 64), zeros([128, 64]));
/// }
/// # clear_right_half().unwrap();
/// ```
#[track_caller]
pub fn subslice<T: Element, S>(view: View<T, S>, offset: usize, size: usize) -> View<T, S> {
    let (shape, last) = (view.shape(), view.shape().len() - 1);
    view.slice(shape.origin().with(last, offset), shape.with(last, size))
}
