//! The calls and statements being traced, which give operations their sites.

use tlx_ir::{Location, Site};

/// The statement that is running in the kernel, and then in each device function that is running.
pub(crate) struct Frames(Vec<Location>);

impl Frames {
    pub fn new(kernel: Location) -> Self {
        Self(vec![kernel])
    }

    pub fn enter(&mut self) {
        self.0.push(self.statement());
    }

    pub fn depth(&self) -> usize {
        self.0.len() - 1
    }

    pub fn leave(&mut self) {
        self.0.pop();
    }

    pub fn mark(&mut self, statement: Location) {
        *self.0.last_mut().expect("the kernel has a frame") = statement;
    }

    pub fn statement(&self) -> Location {
        *self.0.last().expect("the kernel has a frame")
    }

    pub fn site(&self, location: Location) -> Site {
        Site { location, callers: self.0.iter().rev().skip(1).copied().collect() }
    }
}
