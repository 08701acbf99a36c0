//! What the programs call, in plain Rust and on the device.

/// The items that both sides have, with the attributes that the device needs.
macro_rules! shared_items {
    ($(#[$staged:meta])? ; $(#[$carried:meta])?) => {
        pub use std::cell::{Cell, RefCell};
        pub use std::sync::Mutex;

        $(#[$carried])?
        #[allow(non_snake_case)]
        pub struct Pair {
            pub low: I32,
            pub High: I32,
        }

        /// A cell that neither its type's name nor any staged code shows.
        pub struct Holder(Cell<I32>);

        impl Holder {
            pub fn new(number: I32) -> Self {
                Self(Cell::new(number))
            }

            pub fn put(&self, number: I32) {
                self.0.set(number);
            }

            pub fn get(&self) -> I32 {
                self.0.get()
            }
        }

        $(#[$staged])?
        pub fn when(condition: Bool, action: impl FnOnce()) {
            if condition {
                action();
            }
        }

        $(#[$staged])?
        pub fn change_if(condition: Bool, number: &mut I32, change: impl Fn(&mut I32)) {
            if condition {
                change(number);
            }
        }

        $(#[$staged])?
        pub fn repeat(count: I32, body: impl Fn(I32)) {
            for i in 0..count {
                body(i);
            }
        }
    };
}

pub mod device {
    pub use tlx::{Bool, I32, val};

    pub type Out = tlx::Ptr<i32>;

    pub fn emit(out: Out, number: I32) {
        out.store(number);
    }

    shared_items!(#[tlx::device]; #[derive(tlx::State)]);
}

pub mod plain {
    pub type Bool = bool;
    pub type I32 = i32;
    pub type Out<'a> = &'a RefCell<Vec<String>>;

    pub fn emit(out: Out, number: i32) {
        out.borrow_mut().push(format!("store {number}"));
    }

    pub fn val(number: i32) -> i32 {
        number
    }

    shared_items!(;);

    pub trait As<T> {
        fn cast(self) -> T;
    }

    /// `as`, spelled as the language spells it.
    pub trait To: Sized {
        fn to<T>(self) -> T
        where
            Self: As<T>,
        {
            self.cast()
        }
    }

    macro_rules! casts {
        ($($ty:ty),*) => {$(
            impl To for $ty {}
            casts!($ty => i8, u8, i16, u16, i32, u32, i64, u64, f32);
        )*};
        ($from:ty => $($to:ty),*) => {$(
            impl As<$to> for $from {
                fn cast(self) -> $to {
                    self as $to
                }
            }
        )*};
    }

    casts!(i8, u8, i16, u16, i32, u32, i64, u64, f32);
}
