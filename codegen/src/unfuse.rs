//! Keeps ptxas from fusing two signed minima or maxima into one instruction.
//!
//! ptxas 12.9 to 13.3, and the compiler in driver 580, turn `max(max(a, -b), c)` into a `VIMNMX3`
//! of `a`, `b` and `c`: the negation is lost. They find negations in many forms, so it is the
//! fusion that is prevented, by a `prmt` that changes nothing and that they do not see through.
//! This works on the PTX, as LLVM makes such chains of other code, and inline PTX may hold them.

use std::collections::{HashMap, HashSet};

/// `ptx`, with a guard after each signed `min` or `max` whose result may go into another.
pub(crate) fn unfuse_extrema(ptx: &str) -> String {
    let code = without_comments(ptx).replace("::", "__");
    let all = instructions(&code);
    let fused = ["min", "max"].map(|kind| (kind, possible_operands(&all, kind)));
    let (mut text, mut copied) = (String::new(), 0);
    for instruction in &all {
        let [result] = instruction.results[..] else { continue };
        let may_fuse = fused.iter().any(|(kind, of)| instruction.is(kind) && of.contains(result));
        if let Some(guard) = may_fuse.then(|| instruction.guard(result)).flatten() {
            text.extend([&ptx[copied..instruction.end], "\n\t", &guard]);
            copied = instruction.end;
        }
    }
    text + &ptx[copied..]
}

/// The registers that ptxas may find to be an operand of a `min` or a `max`, as `kind` says.
fn possible_operands<'a>(all: &[Instruction<'a>], kind: &str) -> HashSet<&'a str> {
    let mut writers = HashMap::<_, Vec<_>>::new();
    for instruction in all {
        for &result in &instruction.results {
            writers.entry(result).or_default().push(instruction);
        }
    }
    // A choice between two values may be one too, be it by `selp` or by branches.
    let chooses = |it: &&Instruction| it.is(kind) || it.is("selp") || it.is("slct");
    let merged = writers.iter().filter(|(_, writers)| writers.len() > 1).map(|(&name, _)| name);
    let chosen = all.iter().filter(chooses).flat_map(|it| it.sources.iter().copied());
    let (mut pending, mut found) = (Vec::from_iter(chosen.chain(merged)), HashSet::new());
    while let Some(register) = pending.pop() {
        if found.insert(register) {
            let copies = writers.get(register).into_iter().flatten().filter(|it| it.may_copy());
            pending.extend(copies.flat_map(|it| &it.sources));
        }
    }
    found
}

struct Instruction<'a> {
    /// Such as `@!%p1`, or nothing.
    predicate: &'a str,
    opcode: &'a str,
    results: Vec<&'a str>,
    /// Without addresses.
    sources: Vec<&'a str>,
    /// The offset after its `;`.
    end: usize,
}

impl<'a> Instruction<'a> {
    fn parse(statement: &'a str, end: usize) -> Option<Self> {
        // Labels, braces and line directives may come first.
        let statement = statement.rsplit(':').next()?;
        let (before, rest) = statement.split_at(statement.find(starts_instruction())?);
        if before.contains(".reg") {
            return None;
        }
        let split_word = |text: &'a str| text.trim_start().split_once(char::is_whitespace);
        let (predicate, rest) = if rest.starts_with('@') { split_word(rest)? } else { ("", rest) };
        let (opcode, operands) = split_word(rest)?;
        let operands = operands.split('[').next()?.trim_start();
        let (results, sources) =
            operands.split_once(if operands.starts_with('{') { '}' } else { ',' })?;
        let names = |list: &'a str| {
            let is_separator = |c: char| c.is_whitespace() || ",{}|".contains(c);
            list.split(is_separator).filter(|name| !name.is_empty()).collect()
        };
        Some(Self { predicate, opcode, results: names(results), sources: names(sources), end })
    }

    fn is(&self, name: &str) -> bool {
        self.opcode.split('.').next() == Some(name)
    }

    fn has(&self, modifiers: &[&str]) -> bool {
        self.opcode.split('.').any(|modifier| modifiers.contains(&modifier))
    }

    /// Whether ptxas may reduce it to a move, as it would an addition of what it knows to be 0.
    fn may_copy(&self) -> bool {
        let is_float = self.has(&["f16", "f16x2", "bf16", "bf16x2", "f32", "f32x2", "f64"]);
        self.is("mov") || !(is_float || self.is("setp") || self.is("min") || self.is("max"))
    }

    /// Unsigned, 64-bit and floating-point instructions keep their negations, and need none.
    fn guard(&self, result: &str) -> Option<String> {
        let when = format!("{} ", self.predicate);
        let when = when.trim_start();
        if self.has(&["s32", "s16x2"]) {
            return Some(format!("{when}prmt.b32 {result}, {result}, 0, 0x3210;"));
        }
        self.has(&["s16"]).then(|| {
            format!(
                "{{ .reg .b32 %unfused; {when}cvt.u32.u16 %unfused, {result}; \
                 {when}prmt.b32 %unfused, %unfused, 0, 0x3210; \
                 {when}cvt.u16.u32 {result}, %unfused; }}"
            )
        })
    }
}

/// Finds the first letter or `@` that starts a word.
fn starts_instruction() -> impl FnMut(char) -> bool {
    let mut previous = ' ';
    move |c| {
        let starts_word = previous.is_whitespace() || "{}".contains(previous);
        previous = c;
        starts_word && (c == '@' || c.is_ascii_alphabetic())
    }
}

fn instructions(code: &str) -> Vec<Instruction<'_>> {
    let mut end = 0;
    Vec::from_iter(code.split(';').filter_map(|statement| {
        end += statement.len() + 1;
        Instruction::parse(statement, end).filter(|_| end <= code.len())
    }))
}

/// `ptx` with spaces in place of its comments, so that offsets stay.
fn without_comments(ptx: &str) -> String {
    let (mut code, mut rest) = (String::new(), ptx);
    while let Some((before, after)) = rest.split_once('/') {
        let through = |end: &str| after[1..].find(end).map_or(after.len(), |at| 1 + at + end.len());
        let length = match after.chars().next() {
            Some('/') => through("\n"),
            Some('*') => through("*/"),
            _ => 0,
        };
        code.extend([before, &" ".repeat(1 + length)]);
        rest = &after[length..];
    }
    code + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guards(ptx: &str) -> usize {
        unfuse_extrema(ptx).matches("0x3210").count()
    }

    #[test]
    fn chains_are_broken_however_they_are_written() {
        for outer in [
            "max.s32 r, c, t;",
            "max.relu.s32 r,t,c;",
            "\n.loc 1 2 3\nnext: @!p max.s32 r, t, c;",
            "// a; b\n/* c; d */ { .reg .b32 u; mov.b32 u, t; max.s32 r, u, c; }",
            "add.s32 u, t, zero; max.s32 r, u, c;",
            "mov.b64 w, {t, c}; mov.b64 {u, v}, w; max.s32 r, u, v;",
            "setp.gt.s32 p, t, c; selp.b32 r, t, c, p;",
            "setp.gt.s32 p, t, c; mov.b32 r, c; @p mov.b32 r, t;",
        ] {
            assert_eq!(guards(&format!("max.s32 t, a, b; {outer}")), 1, "{outer}");
        }
        assert_eq!(guards("again: min.s16 t, t, b; bra again;"), 1);
        assert_eq!(guards("min.s16x2 t, a, b; min.s16x2 r, t, c;"), 1);
    }

    #[test]
    fn a_guard_shares_the_predicate_and_leaves_the_rest_of_the_line() {
        assert_eq!(
            unfuse_extrema("@!p min.s32 t, a, b; min.s32 r, t, c;"),
            "@!p min.s32 t, a, b;\n\t@!p prmt.b32 t, t, 0, 0x3210; min.s32 r, t, c;"
        );
    }

    #[test]
    fn clamps_masks_and_other_types_cost_nothing() {
        for ptx in [
            "max.s32 t, a, 0; min.s32 u, t, n; sub.s32 v, u, b; max.s32 r, v, -1;",
            "max.s32 t, a, -1; setp.gt.s32 p, t, 8; selp.f32 x, y, z, p;",
            "max.s32 t, a, b; ld.shared::cta.u32 u, [t]; max.s32 r, u, c;",
            "max.u32 t, a, b; max.u32 r, t, c;",
            "max.f32 t, a, b; max.f32 r, t, c;",
            "// max.s32 t, a, b;\nmax.s32 r, t, c;",
        ] {
            assert_eq!(unfuse_extrema(ptx), ptx);
        }
    }
}
