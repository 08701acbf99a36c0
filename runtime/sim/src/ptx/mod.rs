//! PTX as text: its syntax tree, and what its comments and line directives say.

mod annotations;
mod lexer;
mod parser;
mod source;

use std::collections::HashMap;

pub use annotations::{Annotations, Bounds};
pub use parser::parse;
pub use source::Source;

use crate::numeric::Type;

#[derive(Default)]
pub struct File<'a> {
    pub target: &'a str,
    pub variables: Vec<Variable<'a>>,
    pub entries: Vec<Entry<'a>>,
}

#[derive(Default)]
pub struct Entry<'a> {
    pub name: &'a str,
    pub limits: Limits,
    /// Parameters, in order, and the variables declared in the body.
    pub variables: Vec<Variable<'a>>,
    /// The body's `{ }` blocks; the first is the body itself.
    pub scopes: Vec<Scope<'a>>,
    pub statements: Vec<Statement<'a>>,
}

/// The directives between an entry's parameters and its body.
#[derive(Clone, Copy, Default)]
pub struct Limits {
    pub required_threads: Option<[u32; 3]>,
    pub max_threads: Option<[u32; 3]>,
    pub max_registers: Option<u32>,
    pub cluster: Option<[u32; 3]>,
}

pub struct Variable<'a> {
    pub name: &'a str,
    pub space: &'a str,
    pub align: u32,
    /// `None` for an array of no stated length.
    pub bytes: Option<u32>,
}

#[derive(Default)]
pub struct Scope<'a> {
    pub parent: Option<usize>,
    pub registers: HashMap<&'a str, Type>,
    /// Declarations like `%r<9>`, by prefix.
    pub register_ranges: HashMap<&'a str, (Type, u32)>,
    /// The index of the statement that follows each label.
    pub labels: HashMap<&'a str, usize>,
    pub branch_tables: HashMap<&'a str, Vec<&'a str>>,
}

pub struct Statement<'a> {
    pub line: u32,
    pub scope: usize,
    pub guard: Option<Operand<'a>>,
    /// The opcode with its modifiers.
    pub mnemonic: &'a str,
    pub operands: Vec<Operand<'a>>,
    /// If it is that comment and no instruction. Its one operand is then the index.
    pub bounds: Option<Bounds<'a>>,
}

#[derive(Debug)]
pub enum Operand<'a> {
    Name(&'a str),
    /// `!p`
    Not(&'a str),
    Integer(u64),
    Single(f32),
    Double(f64),
    /// `{a, b}`
    Vector(Vec<Operand<'a>>),
    /// `a|b`
    Pair(Vec<Operand<'a>>),
    /// `[base + offset]`, or `[base, {coordinates}]`
    Address {
        base: Box<Operand<'a>>,
        offset: u64,
        coordinates: Vec<Operand<'a>>,
    },
}
