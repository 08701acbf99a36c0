//! What device branches and loops share: threading the captured variables through their blocks.

use tlx_ir::{self as ir, Block, Error, Location, Op, Type};

use super::capture::{Capture, declared_by_macro};
use super::cells::refuse_use;
use crate::Visitor;
use crate::state::Part;
use crate::trace::{build, statement, with};

/// A device branch or loop that is being recorded.
pub(super) struct Region {
    pub location: Location,
    /// The parts of each carried variable on entry.
    entry: Vec<Vec<Part>>,
    is_open: bool,
}

impl Region {
    pub fn start(location: Location, captures: &mut [Capture]) -> Self {
        captures.iter().for_each(|capture| capture.check(location));
        with(|trace| trace.control.push(location));
        let carried = captures.iter_mut().filter_map(Capture::visit);
        Self { location, entry: carried.map(Visitor::parts_of).collect(), is_open: true }
    }

    pub fn entry_values(&self) -> Vec<ir::Value> {
        self.entry.iter().flat_map(|parts| device_values(parts)).collect()
    }

    /// The device values of the variables now. Everything else must be as it was on entry.
    pub fn current_values(&self, captures: &mut [Capture]) -> Vec<ir::Value> {
        let (mut values, mut entry) = (Vec::new(), self.entry.iter());
        for capture in captures {
            let Some(visit) = capture.visit() else { continue };
            let (parts, name) = (Visitor::parts_of(visit), capture.name);
            let before = entry.next().expect("each edge captures the same variables");
            let error = match Difference::between(before, &parts) {
                None => {
                    values.extend(device_values(&parts));
                    continue;
                }
                Some(_) if capture.is_watched() => declared_by_macro(name),
                Some(Difference::BuildTime(old, new)) => Error::new(format!(
                    "`{name}` changes at build time ({old} to {new}) under device control flow"
                ))
                .help("only device values can change there; start a number from `val(..)`"),
                // Only the offsets of a tile of addresses have no fixed element type.
                Some(Difference::Type(old, new)) if old.dtype() != new.dtype() => {
                    Error::new(format!(
                        "the offsets of `{name}` change their type ({old} to {new}) under device control flow"
                    ))
                    .note("adding a tile to a tile of addresses widens its offsets to 64 bits")
                    .help("start it as `pointer + offsets.to::<i64>()`")
                }
                Some(Difference::Type(old, new)) => Error::new(format!(
                    "`{name}` changes its type ({old} to {new}) under device control flow"
                ))
                .help("give it its final type and shape before the loop or branch"),
            };
            refuse_use(error, capture.location, self.location);
        }
        values
    }

    /// Puts `values` in the variables.
    pub fn assign(&self, captures: &mut [Capture], values: Vec<ir::Value>) {
        let mut visitor = Visitor::replacing(values);
        for visit in captures.iter_mut().filter_map(Capture::visit) {
            visit(&mut visitor);
        }
    }

    /// Opens a block that takes values like `arguments`, and returns its parameters.
    pub fn open(&self, arguments: &[ir::Value]) -> Vec<ir::Value> {
        build(self.location, |builder| {
            let types: Vec<Type> = arguments.iter().map(|&v| builder.kernel().types[v]).collect();
            Ok(builder.open(&types))
        })
    }

    pub fn close(&self, yields: Vec<ir::Value>) -> Block {
        build(self.location, |builder| builder.close(yields))
    }

    /// Records the finished `If` or `Loop`, and returns its results.
    pub fn finish(&mut self, op: Op) -> Vec<ir::Value> {
        self.is_open = false;
        with(|trace| trace.control.pop());
        build(self.location, |builder| builder.push(op))
    }
}

/// Catches every early exit, even one that a macro hides.
impl Drop for Region {
    fn drop(&mut self) {
        if self.is_open && !std::thread::panicking() {
            let error = Error::new(
                "`break`, `continue`, `return` and `?` cannot leave device control flow",
            )
            .help("put the rest under an `if`, or the condition in a `while`");
            refuse_use(error, statement(), self.location);
        }
    }
}

pub(super) fn device_values(parts: &[Part]) -> impl Iterator<Item = ir::Value> {
    parts.iter().filter_map(|part| match part {
        Part::Device(handle) => Some(handle.get()),
        Part::BuildTime(_) => None,
    })
}

/// Why one state cannot take the place of another.
pub(super) enum Difference {
    BuildTime(String, String),
    Type(Type, Type),
}

impl Difference {
    pub fn between(a: &[Part], b: &[Part]) -> Option<Self> {
        let describe = |part: Option<&Part>| match part {
            Some(Part::Device(handle)) => handle.ty().to_string(),
            Some(Part::BuildTime(text)) => text.clone(),
            None => "nothing".to_owned(),
        };
        (0..a.len().max(b.len())).find_map(|index| match (a.get(index), b.get(index)) {
            (Some(Part::Device(a)), Some(Part::Device(b))) => {
                (a.ty() != b.ty()).then(|| Self::Type(a.ty(), b.ty()))
            }
            (Some(Part::BuildTime(a)), Some(Part::BuildTime(b))) if a == b => None,
            (a, b) => Some(Self::BuildTime(describe(a), describe(b))),
        })
    }
}
