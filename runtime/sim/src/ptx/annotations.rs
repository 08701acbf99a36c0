use std::collections::HashMap;
use std::ops::Range;

use crate::error::{Error, Result, error};

/// The names that `.file` directives and `// tlx.` comments give to things.
#[derive(Default)]
pub struct Annotations {
    files: HashMap<u32, String>,
    tasks: Vec<(String, Range<u32>)>,
    shared: Vec<Array>,
    tensor: Vec<Array>,
    named_barriers: Vec<(String, u32)>,
}

/// The stages of a buffer, or a row of mbarriers.
struct Array {
    name: String,
    offset: u32,
    stride: u32,
    size: u32,
    len: u32,
}

/// A comment which says that, where it stands, the register `index` is below `count`.
#[derive(Clone, Copy)]
pub struct Bounds<'a> {
    pub name: &'a str,
    /// What `name` has `count` of, in the singular.
    pub unit: &'a str,
    pub count: u32,
    pub index: &'a str,
}

impl<'a> Bounds<'a> {
    pub const COMMENT: &'static str = "// tlx.bounds ";

    pub fn parse(comment: &'a str) -> Result<Self> {
        let fields = fields(comment.split_whitespace());
        let field = |key| fields.get(key).copied();
        let read = || {
            let count = field("count")?.parse().ok()?;
            Some(Self { name: field("name")?, unit: field("unit")?, count, index: field("index")? })
        };
        read().ok_or_else(|| malformed("tlx.bounds"))
    }
}

impl Annotations {
    /// Takes note of one line of PTX. Unknown `tlx.` comments and keys are for other tools.
    pub fn read(&mut self, line: &str) -> Result<()> {
        let mut words = line.split_whitespace();
        match (words.next(), words.next()) {
            (Some(".file"), Some(number)) => {
                let parts: Vec<_> = line.split('"').skip(1).step_by(2).collect();
                self.files.extend(number.parse().ok().map(|number| (number, parts.join("/"))));
                Ok(())
            }
            (Some("//"), Some(kind)) if kind.starts_with("tlx.") => {
                self.comment(kind, &fields(words)).ok_or_else(|| malformed(kind))
            }
            _ => Ok(()),
        }
    }

    fn comment(&mut self, kind: &str, fields: &HashMap<&str, &str>) -> Option<()> {
        let name = || fields.get("name").map(|&name| name.to_owned());
        let number = |key: &str| fields.get(key)?.parse::<u32>().ok();
        let array = |stride, size, len| {
            Some(Array { name: name()?, offset: number("offset")?, stride, size, len })
        };
        match kind {
            "tlx.task" => {
                let (first, end) = fields.get("warps")?.split_once("..")?;
                self.tasks.push((name()?, first.parse().ok()?..end.parse().ok()?));
            }
            "tlx.buffer" => {
                let buffer = array(number("stride")?, number("size")?, number("stages")?)?;
                match *fields.get("space")? {
                    "shared" => self.shared.push(buffer),
                    "tensor" => self.tensor.push(buffer),
                    _ => return None,
                }
            }
            "tlx.barrier" => self.shared.push(array(8, 8, number("count")?)?),
            "tlx.named_barrier" => {
                let (first, count) = (number("id")?, number("count")?.min(16));
                for index in 0..count {
                    let name = element_name(&name()?, index, count);
                    self.named_barriers.push((name, first.checked_add(index)?));
                }
            }
            _ => {}
        }
        Some(())
    }

    pub fn file(&self, number: u32) -> Option<&str> {
        self.files.get(&number).map(String::as_str)
    }

    pub fn task(&self, warp: u32) -> Option<&str> {
        self.tasks.iter().find(|(_, warps)| warps.contains(&warp)).map(|(name, _)| name.as_str())
    }

    /// How many warps of its task come before `warp`. PTX that names no task is all one.
    pub fn place_in_task(&self, warp: u32) -> Option<u32> {
        let own = self.tasks.iter().find(|(_, warps)| warps.contains(&warp));
        own.map(|(_, warps)| warp - warps.start).or(self.tasks.is_empty().then_some(warp))
    }

    pub fn named_barrier(&self, id: u32) -> Option<&str> {
        self.named_barriers.iter().find(|(_, found)| *found == id).map(|(name, _)| name.as_str())
    }

    /// The buffers or mbarrier at a byte of dynamic shared memory, each in backticks.
    pub fn shared(&self, offset: u32) -> Option<String> {
        names_at(&self.shared, offset)
    }

    /// The buffers at a column of the tensor-memory allocation, each in backticks.
    pub fn tensor(&self, column: u32) -> Option<String> {
        names_at(&self.tensor, column)
    }
}

fn fields<'a>(words: impl Iterator<Item = &'a str>) -> HashMap<&'a str, &'a str> {
    words.filter_map(|word| word.split_once('=')).collect()
}

fn malformed(kind: &str) -> Error {
    error!(Parse, "this `{kind}` comment lacks a valid field")
}

fn names_at(arrays: &[Array], offset: u32) -> Option<String> {
    let name = |array: &Array| {
        let within = offset.checked_sub(array.offset)?;
        let index = within.checked_div(array.stride).unwrap_or(0).min(array.len.checked_sub(1)?);
        (within - index * array.stride < array.size)
            .then(|| format!("`{}`", element_name(&array.name, index, array.len)))
    };
    let mut names = Vec::from_iter(arrays.iter().filter_map(name));
    names.dedup();
    names.into_iter().reduce(|all, next| format!("{all} or {next}"))
}

fn element_name(name: &str, index: u32, len: u32) -> String {
    if len == 1 { name.to_owned() } else { format!("{name}[{index}]") }
}
