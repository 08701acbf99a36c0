//! Cuts bulk copies and wide accesses, which know nothing of layouts, into runs of plain bytes.

use tlx_ir::{Access, Error, Kernel, View, ensure};

use super::{Digit, Layout, SharedLayout};

const ALIGNMENT: usize = 16;

/// Bytes that lie together at both ends of a copy. Offsets count from the start of a stage.
pub(crate) struct Run {
    pub from: usize,
    pub to: usize,
    pub bytes: usize,
}

/// The most elements that one load or store of global memory may move.
pub(crate) fn widest_access(kernel: &Kernel, access: Access) -> usize {
    access.run.min(ALIGNMENT / kernel.types[access.pointer].dtype().bytes())
}

/// The offset of a view whose elements follow one another in row-major order.
pub(crate) fn only_run(kernel: &Kernel, view: View) -> Result<usize, Error> {
    let buffer = &kernel.buffers[view.buffer];
    let (name, dtype, shape) = (&buffer.name, buffer.dtype, buffer.shape);
    let runs = matching_runs(kernel, view, view)?;
    ensure!(
        runs.len() == 1 && SharedLayout::of(buffer).swizzle.is_none(),
        "a bulk copy takes elements that lie in order, which these of `{name}`, a {dtype}{shape}, do not";
        "use a buffer of one axis, or copy through a descriptor"
    );
    Ok(runs[0].from)
}

/// The runs that copy one view to another of the same type.
pub(crate) fn matching_runs(kernel: &Kernel, from: View, to: View) -> Result<Vec<Run>, Error> {
    let [source, target] = [from, to].map(|view| &kernel.buffers[view.buffer]);
    let [near, far] = [source, target].map(SharedLayout::of);
    let (extents, last) = (from.extents, from.extents.len() - 1);
    let columns = if near.swizzle.is_some() { near.panel_columns } else { extents[last] };
    let steps = |axis: usize| if axis == last { columns } else { 1 };
    let rows: Layout = (0..=last)
        .map(|axis| Digit::new(extents[axis].div_ceil(steps(axis)), axis, steps(axis)))
        .collect();
    let mut runs = Vec::from_iter((0..rows.size()).map(|row| {
        let corner = rows.apply(row, extents.origin());
        Run {
            from: near.unswizzled(from.origin.plus(corner)),
            to: far.unswizzled(to.origin.plus(corner)),
            bytes: columns * near.element_bytes,
        }
    }));
    runs.sort_by_key(|run| run.from);
    runs.dedup_by(|next, run| {
        let follows = (run.from + run.bytes, run.to + run.bytes) == (next.from, next.to);
        run.bytes += if follows { next.bytes } else { 0 };
        follows
    });

    let whole_panels = |view: View| {
        [view.origin[last], extents[last]].iter().all(|count| count.is_multiple_of(columns))
    };
    let permuted_alike = |run: &Run| run.from % near.alignment() == run.to % near.alignment();
    ensure!(
        near.swizzle == far.swizzle
            && (near.swizzle.is_none()
                || whole_panels(from) && whole_panels(to) && runs.iter().all(permuted_alike)),
        "a bulk copy moves bytes as they are, but these parts of `{}` and `{}` are not stored alike",
        source.name, target.name;
        "use buffers of one shape, sliced at multiples of 8 rows and of {columns} columns"
    );
    if let Some(Run { from, to, bytes }) =
        runs.iter().find(|run| !(run.from | run.to | run.bytes).is_multiple_of(ALIGNMENT))
    {
        let (name, start) =
            if to % ALIGNMENT == 0 { (&source.name, from) } else { (&target.name, to) };
        let message =
            format!("a bulk copy cannot move the bytes {start}..{} of `{name}`", start + bytes);
        return Err(
            Error::new(message).help(format!("start and end on multiples of {ALIGNMENT} bytes"))
        );
    }
    Ok(runs)
}
