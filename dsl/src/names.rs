//! Names storage after the variables and fields whose values are being computed when it is allocated.

use std::collections::HashSet;

use crate::trace::if_tracing;

#[derive(Default)]
pub(crate) struct Names {
    /// The `let`s and fields being evaluated, outermost first.
    receivers: Vec<Receiver>,
    storage: UniqueNames,
    rings: UniqueNames,
}

enum Receiver {
    Whole(&'static str),
    /// A pattern: each variable, after its path within the value.
    Parts {
        parts: &'static [(&'static str, &'static str)],
        calls: Option<Calls>,
    },
}

/// The calls so far at one depth, of which each gives the next element of an array.
struct Calls {
    depth: usize,
    count: usize,
}

impl Receiver {
    /// What the source calls the part of the received value that is at `path`.
    fn name_of(&self, path: String) -> String {
        let (parts, path) = match self {
            Self::Whole(name) => return join(name, &path),
            Self::Parts { parts, calls: Some(Calls { count: count @ 1.., .. }) } => {
                (parts, join(&(count - 1).to_string(), &path))
            }
            Self::Parts { parts, .. } => (parts, path),
        };
        let within = |&(key, name): &(&str, &str)| {
            let rest = path.strip_prefix(key)?;
            (rest.is_empty() || rest.starts_with('.')).then(|| format!("{name}{rest}"))
        };
        match parts.iter().find_map(within) {
            Some(name) => name,
            // Code without an attribute made it, and any of the variables may get it.
            None if path.is_empty() => Vec::from_iter(parts.iter().map(|part| part.1)).join("_or_"),
            None => path,
        }
    }
}

fn join(outer: &str, inner: &str) -> String {
    if inner.is_empty() { outer.to_owned() } else { format!("{outer}.{inner}") }
}

impl Names {
    /// Notes a call of a device function or a closure, from `depth` calls down.
    pub fn count_call(&mut self, depth: usize) {
        if let Some(Receiver::Parts { calls: Some(calls), .. }) = self.receivers.last_mut()
            && calls.depth == depth
        {
            calls.count += 1;
        }
    }

    fn current(&self, default: &str) -> String {
        let path = self.receivers.iter().rfold(String::new(), |path, outer| outer.name_of(path));
        if path.is_empty() { default.to_owned() } else { path }
    }

    /// A name for a buffer or for barriers, which is `default` if nothing receives them.
    pub fn take(&mut self, default: &str) -> String {
        self.unique(&self.current(default))
    }

    /// A ring may share the name of its buffer, as only its barriers show it.
    pub fn take_for_ring(&mut self) -> String {
        self.rings.claim(&self.current("ring"))
    }

    pub fn unique(&mut self, name: &str) -> String {
        self.storage.claim(name)
    }
}

/// Keeps a name in force until it is dropped.
pub struct Naming(());

impl Drop for Naming {
    fn drop(&mut self) {
        if_tracing(|trace| trace.names.receivers.pop());
    }
}

/// Notes that a variable or a field receives what is computed next.
pub fn name(name: &'static str) -> Naming {
    if_tracing(|trace| trace.names.receivers.push(Receiver::Whole(name)));
    Naming(())
}

/// The same for a pattern. With `by_call`, each call gives its next element.
pub fn name_parts(parts: &'static [(&'static str, &'static str)], by_call: bool) -> Naming {
    if_tracing(|trace| {
        let calls = by_call.then(|| Calls { depth: trace.frames.depth(), count: 0 });
        trace.names.receivers.push(Receiver::Parts { parts, calls });
    });
    Naming(())
}

/// Gives `value`, which is computed while the first argument lives.
pub fn after<T>(_: impl Sized, value: T) -> T {
    value
}

#[derive(Default)]
pub(crate) struct UniqueNames(HashSet<String>);

impl UniqueNames {
    /// `wanted` without spaces, and numbered from 2 if it is taken.
    pub fn claim(&mut self, wanted: &str) -> String {
        let stem = wanted.replace(char::is_whitespace, "_");
        let (mut name, mut number) = (stem.clone(), 1);
        while !self.0.insert(name.clone()) {
            number += 1;
            name = format!("{stem}_{number}");
        }
        name
    }
}
