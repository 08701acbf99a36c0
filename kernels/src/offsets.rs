//! Finding faults in offsets and used lengths, on the host.

use std::ops::Range;

use tlx_runtime::{Device, Result, Tensor};

use crate::Blocks;
use crate::checks::refuse;
use crate::problem::{Problem, Side};

/// The rows of each sequence on one side.
#[derive(Clone, Copy)]
pub(crate) struct Sequences<'a> {
    rows: usize,
    offsets: Option<&'a [i32]>,
}

impl<'a> Sequences<'a> {
    /// Checks `offsets`, the argument `name`, which a side has if and only if it is jagged.
    pub fn new(name: &str, offsets: Option<&'a [i32]>, side: Side, batch: usize) -> Result<Self> {
        let Side { rows, .. } = side;
        match (offsets, side.batch) {
            (None, Some(_)) => {}
            (Some(_), Some(_)) => return Err(refuse(name, "this side is dense; pass `None`")),
            (Some(offsets), None) if offsets.len() == batch + 1 => {
                check_order(name, offsets, rows)?
            }
            (_, None) => return Err(refuse(name, format!("expected {} offsets", batch + 1))),
        }
        Ok(Self { rows, offsets })
    }

    pub fn rows(self, sequence: usize) -> Range<usize> {
        self.offsets.map_or(0..self.rows, |at| at[sequence] as usize..at[sequence + 1] as usize)
    }
}

fn check_order(name: &str, offsets: &[i32], rows: usize) -> Result<()> {
    let mut earlier = 0;
    for (index, &offset) in offsets.iter().enumerate() {
        let fault = match offset {
            ..0 => "is negative".to_owned(),
            _ if offset < earlier => format!("falls from {earlier}"),
            _ if offset as usize > rows => format!("overruns the {rows} rows"),
            _ => {
                earlier = offset;
                continue;
            }
        };
        return Err(refuse(name, format!("offset {index} is {offset}, which {fault}")));
    }
    Ok(())
}

/// The checking mode. It waits for `device`.
pub(crate) fn check_if_asked(device: &Device, problem: &Problem, has_one_side: bool) -> Result<()> {
    let options = problem.options();
    if !options.check_offsets {
        return Ok(());
    }
    let read = |tensor: Option<Tensor>| {
        tensor.and_then(Tensor::typed::<i32>).map(|tensor| device.read(tensor)).transpose()
    };
    let (q_offsets, k_offsets) = (read(options.q_offsets)?, read(options.k_offsets)?);
    let name = if has_one_side { "offsets" } else { "q_offsets" };
    let queries = Sequences::new(name, q_offsets.as_deref(), problem.out, problem.batch)?;
    let keys = Sequences::new("k_offsets", k_offsets.as_deref(), problem.k, problem.batch)?;
    for (index, used) in read(options.k_used)?.into_iter().flatten().enumerate() {
        let held = keys.rows(index).len();
        if !(0..=held as i32).contains(&used) {
            let reason = format!("length {index} is {used}, but that sequence has {held} keys");
            return Err(refuse("k_used", reason));
        }
    }
    let covers = options.blocks.iter().flat_map(Blocks::covered_rows);
    for (cover, side) in covers.zip([queries, keys]) {
        let longest = (0..problem.batch).map(|sequence| side.rows(sequence).len()).max();
        if let Some(longest) = longest.filter(|&longest| longest > cover) {
            let reason = format!("they cover {cover} rows, but a sequence has {longest}");
            return Err(refuse("blocks", reason));
        }
    }
    match options.plan {
        Some(plan) if read(plan.q_offsets().map(Tensor::untyped))? != q_offsets => {
            Err(refuse("plan", "it was made for other query offsets"))
        }
        _ => Ok(()),
    }
}
