//! Which of its tensors a kernel may write, for autograd's sake.
//!
//! Each parameter is followed through the PTX, to every register that is computed from it. It counts as
//! written if a store takes one of those, or if the bundle says so.

use std::collections::{HashMap, HashSet};

use tlx_runtime::Bundle;
use tlx_runtime::abi::ParamKind;

/// The names of those parameters.
pub fn written_params(bundle: &Bundle) -> impl Iterator<Item = String> {
    let uncommented = bundle.ptx.lines().map(|line| line.split("//").next().unwrap_or_default());
    let ptx = Vec::from_iter(uncommented).join("\n");
    let entry = ptx.split(".entry").find(|it| words(it).next() == Some(&*bundle.name));
    let (declarations, body) = entry.and_then(|it| it.split_once(')')).unwrap_or_default();
    let flow = Flow::of(body);
    let names = declarations.split(',').map(|it| words(it).last().unwrap_or_default());
    let written = bundle.params.iter().zip(names).filter(|(param, name)| match &param.kind {
        ParamKind::TensorMap(tile) => tile.written || flow.reaches_a_store(name),
        ParamKind::Pointer(_) => flow.reaches_a_store(name),
        _ => false,
    });
    Vec::from_iter(written.map(|(param, _)| param.name.clone())).into_iter()
}

#[derive(Default)]
struct Flow<'a> {
    /// The registers that are computed from each register or parameter.
    results: HashMap<&'a str, Vec<&'a str>>,
    stored: HashSet<&'a str>,
}

impl<'a> Flow<'a> {
    fn of(body: &'a str) -> Self {
        let (mut flow, has_bulk_store) = (Self::default(), body.contains(".global.shared::cta."));
        for (opcode, operands) in body.split(';').filter_map(instruction) {
            let first_end = if operands.starts_with('{') { '}' } else { ',' };
            let (first, rest) = operands.split_once(first_end).unwrap_or((operands, ""));
            match opcode.split('.').next().unwrap_or_default() {
                // A pointer that is stored as data may be written through later.
                "st" | "red" | "atom" | "call" | "multimem" => flow.stored.extend(words(operands)),
                // So may one that goes into a tensor map, in a kernel that stores through any.
                "tensormap" if has_bulk_store => flow.stored.extend(words(rest)),
                "cp" if !opcode.contains("prefetch") => flow.stored.extend(words(first)),
                "ld" | "ldu" if !opcode.contains(".param") => {}
                "setp" | "isspacep" => {}
                _ => words(rest)
                    .for_each(|it| flow.results.entry(it).or_default().extend(words(first))),
            }
        }
        flow
    }

    fn reaches_a_store(&self, parameter: &'a str) -> bool {
        let (mut seen, mut open) = (HashSet::from([parameter]), vec![parameter]);
        while let Some(name) = open.pop() {
            open.extend(
                self.results.get(name).into_iter().flatten().filter(|it| seen.insert(**it)),
            );
        }
        !seen.is_disjoint(&self.stored)
    }
}

/// The opcode and the operands, behind any braces, labels, line numbers and predicate.
fn instruction(statement: &str) -> Option<(&str, &str)> {
    let mut rest = statement;
    loop {
        rest = rest.trim_start_matches(|c: char| c.is_whitespace() || "{}".contains(c));
        let (word, after) = rest.split_once(char::is_whitespace)?;
        rest = match word {
            _ if word.starts_with('.') => rest.split_once('\n')?.1,
            _ if word.starts_with('@') || word.ends_with(':') => after,
            _ => return Some((word, after.trim_start())),
        };
    }
}

/// The names in `text`, without its numbers and directives.
fn words(text: &str) -> impl Iterator<Item = &str> {
    let all = text.split(|c: char| !c.is_alphanumeric() && !"%_$.".contains(c));
    all.filter(|word| word.starts_with(|c: char| !c.is_ascii_digit() && c != '.'))
}
