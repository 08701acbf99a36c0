//! What a read of a table does besides loading, while the library runs a variant's method.

use std::cell::Cell;

use crate::guard::Coverage;

thread_local! {
    static CURRENT: Cell<Reading> = const { Cell::new(Reading::Plain) };
}

#[derive(Clone, Copy)]
#[expect(clippy::large_enum_variant, reason = "there is one for each thread")]
pub(crate) enum Reading {
    Plain,
    /// Refuses a learned table, as this method is not differentiated.
    WithoutGradient(&'static str),
    Checked(Coverage),
}

impl Reading {
    pub fn current() -> Self {
        CURRENT.get()
    }

    pub fn during<R>(self, method: impl FnOnce() -> R) -> R {
        // A refusal unwinds, and the thread then traces other kernels.
        struct Restore(Reading);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0);
            }
        }
        let _outer = Restore(CURRENT.replace(self));
        method()
    }
}
