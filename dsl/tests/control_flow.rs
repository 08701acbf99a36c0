//! Each program is compiled as plain Rust and as device code. Both must emit the same numbers.

mod interpreter;

macro_rules! programs {
    (
        types { $($ty:item)* }
        helpers { $($helper:item)* }
        $(fn $name:ident $params:tt $body:block)*
    ) => {
        #[allow(clippy::mut_range_bound, non_snake_case, reason = "programs test those")]
        mod plain {
            pub type I32 = i32;
            pub type Out<'a> = &'a std::cell::RefCell<Vec<String>>;

            fn emit(out: Out, number: i32) {
                out.borrow_mut().push(format!("store {number}"));
            }

            fn val(number: i32) -> i32 {
                number
            }

            fn stride(number: i32) -> usize {
                number as usize
            }

            $($ty)*
            $($helper)*
            $(pub fn $name $params $body)*
        }

        #[allow(non_snake_case, reason = "a program tests that")]
        mod device {
            use tlx::{I32, val};

            pub type Out = tlx::Ptr<i32>;

            fn emit(out: Out, number: I32) {
                out.store(number);
            }

            fn stride(number: I32) -> I32 {
                number
            }

            $(#[derive(tlx::State)] $ty)*
            $(#[tlx::device] $helper)*
            $(#[tlx::kernel] pub fn $name $params $body)*
        }

        $(#[test]
        fn $name() {
            check(plain::$name, &device::$name().unwrap());
        })*
    };
}

fn check(plain: fn(plain::Out, i32, i32), kernel: &tlx::Kernel) {
    let mut emitted = 0;
    for (a, b) in (-3..=9).flat_map(|a| (-3..=9).map(move |b| (a, b))) {
        let expected = Default::default();
        plain(&expected, a, b);
        emitted += expected.borrow().len();
        assert_eq!(interpreter::run(kernel, &[0, a, b]), expected.take(), "a = {a}, b = {b}");
    }
    assert!(emitted > 0);
}

programs! {
    types {
        struct Tally { total: I32, weights: [I32; 2], scale: i32 }
        struct Pair<T>(T, T);
        enum Either { One(I32), Two { x: I32, y: I32 } }
    }

    helpers {
        impl Tally {
            fn add(&mut self, n: I32) {
                for weight in &self.weights {
                    for i in 0..n {
                        self.total += i * *weight * self.scale;
                    }
                }
            }

            fn swap_if_odd(&mut self) {
                let Self { total, weights, .. } = self;
                if *total & 1 == 1 {
                    weights.swap(0, 1);
                    *total += 1;
                }
            }
        }

        trait Counter {
            fn bump(&mut self);

            fn bump_times(&mut self, n: I32) where Self: tlx::State {
                for _ in 0..n {
                    self.bump();
                }
            }
        }

        impl Counter for I32 {
            fn bump(&mut self) {
                *self += 1;
            }
        }

        fn spread(into: &mut [I32], n: I32) {
            for i in 0..n {
                into[0] += i;
                into[1] = into[0] - into[1];
            }
        }

        fn next(counter: &mut I32) -> I32 {
            *counter += 1;
            *counter
        }

        fn repeat(n: I32, body: impl Fn(I32)) {
            for i in 0..n {
                body(i);
            }
        }

        fn first_over(limit: usize, x: I32) -> Option<I32> {
            for size in [1, 4, 16] {
                if size > limit {
                    return Some(x * size.checked_ilog2()? as i32);
                }
            }
            None
        }
    }

    fn arithmetic(out: Out, a: I32, b: I32) {
        let mut x = (a + 1).max(b).min(7) * -2 - (a ^ b) % 3 + (-b).abs() / 2;
        x <<= 3;
        x |= a & 5;
        x >>= 1;
        x ^= !b;
        x *= a.clamp(-1, 4);
        x -= b;
        x /= 3;
        x %= 11;
        x &= 0x7f;
        emit(out, x);
    }

    fn comparisons(out: Out, a: I32, b: I32) {
        for holds in [a == b, a != b, a < b, a <= b, a > b, a >= b, 2 < a, 2 >= a, 2 == b] {
            emit(out, if holds { 1 } else { 0 });
        }
    }

    fn ranges(out: Out, a: I32, b: I32) {
        let step = stride(a.abs() + 1);
        let all = [(a..b).step_by(3), (a..b).step_by(step), (a..4).step_by(1), (2..b).step_by(2)];
        for range in all {
            for i in range {
                emit(out, i);
            }
        }
        for i in (a..b).step_by(2).step_by(2) {
            emit(out, i);
        }
    }

    fn reversed_ranges(out: Out, a: I32, b: I32) {
        for i in (a..b).rev() {
            emit(out, i);
        }
        for i in (a..b).step_by(3).rev() {
            emit(out, i);
        }
        for i in (a..b).rev().step_by(stride(b.abs() / 2 + 1)) {
            emit(out, i);
        }
        for i in (a..b).rev().step_by(4).rev() {
            emit(out, i);
        }
    }

    fn a_copy_keeps_the_old_value(out: Out, a: I32, b: I32) {
        let (mut max, mut pair) = (b, [a; 2]);
        for i in 0..a {
            let old = max;
            max = max.max(i * 2);
            pair[1] += max - old;
        }
        emit(out, max * 100 + pair[0] * 10 + pair[1]);
    }

    fn bounds_are_read_once(out: Out, a: I32, b: I32) {
        let mut end = a;
        for mut i in b..end {
            end -= 1;
            i *= 2;
            emit(out, i + end);
        }
    }

    fn nested_loops_and_branches(out: Out, a: I32, b: I32) {
        let (mut x, mut y) = (val(0), val(1));
        for i in 0..a {
            for j in i..b {
                if (i + j) % 3 == 0 {
                    (x, y) = (y, x + j);
                } else if j > 4 {
                    y -= 1;
                } else {
                    emit(out, x);
                }
            }
        }
        emit(out, x - y);
    }

    fn branches_as_expressions(out: Out, a: I32, b: I32) {
        let (low, high) = if a < b { (a, b) } else { (b, a) };
        let sign = if low < 0 { -1 } else if high == 0 { 0 } else { high };
        let some = if a > 2 { Some(Pair(a, b)) } else { Some(Pair(sign, low)) };
        if let Some(Pair(x, y)) = some && some_condition_at_build_time() {
            emit(out, x * 10 + y);
        }

        fn some_condition_at_build_time() -> bool {
            "ab".len() < 3
        }
    }

    fn while_loops(out: Out, a: I32, b: I32) {
        let (mut n, mut tests) = (a.abs() + 1, val(0));
        while next(&mut tests) < 12 && n != 1 {
            n = if n % 2 == 0 { n / 2 } else { n * 3 + 1 };
            emit(out, n + b);
        }
        emit(out, tests);
    }

    fn short_circuits(out: Out, a: I32, b: I32) {
        let mut calls = val(0);
        if b != 0 && a / b > 1 || next(&mut calls) > a {
            calls += 10;
        }
        for known in [false, true] {
            if (known && a > 0) || (b > 5 && next(&mut calls) == 1) {
                calls *= 3;
            }
            if (known || next(&mut calls) < b) && a < 7 {
                calls += 100;
            }
        }
        emit(out, calls);
    }

    fn methods(out: Out, a: I32, b: I32) {
        let mut tally = Tally { total: a, weights: [b, val(3)], scale: 2 };
        for i in 0..a {
            tally.add(i);
            tally.swap_if_odd();
            tally.total.bump_times(b);
        }
        emit(out, tally.total + tally.weights[0]);
    }

    fn mutable_references(out: Out, a: I32, b: I32) {
        let mut all = vec![a, b];
        all.push(val(1));
        for _ in 0..b {
            spread(&mut all[1..], a);
        }
        for (position, x) in all.iter_mut().enumerate() {
            for _ in 0..a {
                *x += position as i32;
            }
        }
        for x in &mut all {
            while *x < b {
                x.bump();
            }
        }
        all.iter().for_each(|&x| emit(out, x));
    }

    fn mutation_behind_patterns(out: Out, a: I32, b: I32) {
        let (mut pair, mut lone) = (Pair(a, b), a);
        let borrowed = (&mut lone, 3);
        for i in 0..b {
            let Pair(ref mut first, _) = pair;
            *first += i;
            *borrowed.0 += 2;
        }
        emit(out, pair.0 + pair.1 + lone);
    }

    fn enums(out: Out, a: I32, b: I32) {
        for mut either in [Either::One(a), Either::Two { x: a, y: b }] {
            for i in 0..b {
                match &mut either {
                    Either::One(x) => *x += i,
                    Either::Two { x, y } => (*x, *y) = (*y, *x + i),
                }
            }
            let (Either::One(x) | Either::Two { x, .. }) = either;
            emit(out, x);
        }
    }

    fn variables_of_macros(out: Out, a: I32, b: I32) {
        macro_rules! declare { ($name:ident) => { let mut $name = a; }; }
        macro_rules! double { ($name:ident) => { $name *= 2 }; }
        declare!(x);
        let mut y = b;
        for i in 0..b {
            x += i;
            double!(y);
        }
        emit(out, x + y);
    }

    fn names_of_any_case(out: Out, a: I32, b: I32) {
        let (mut M, mut r#m, mut inner) = (a, a, Some(a));
        if b > a {
            M = b;
            m = b;
        }
        let ROWS = &mut M;
        for _ in 0..b {
            emit(out, next(ROWS));
        }
        match &mut inner {
            Some(Inner) => {
                if b > 2 {
                    *Inner = b;
                }
                emit(out, *Inner);
            }
            None => emit(out, if b > 0 { [None, Some(a)][1].unwrap() } else { b }),
        }
        emit(out, M * 100 + m);
    }

    fn macros_that_name_variables(out: Out, a: I32, b: I32) {
        let (mut m, mut n) = (a, a);
        macro_rules! set { () => { m = b }; }
        macro_rules! set_both { () => { set!(); n.bump() }; }
        if b > a {
            set!();
        }
        emit(out, m);
        for _ in 0..b {
            set_both!();
        }
        emit(out, m * 100 + n);
    }

    fn closures(out: Out, a: I32, b: I32) {
        let mut total = val(0);
        let mut add_below = |n: I32| {
            for i in 0..n {
                total += i;
            }
        };
        add_below(a);
        add_below(b);
        let step = |x: &mut I32| {
            if *x > b {
                *x -= 2;
            }
        };
        for _ in 0..a {
            step(&mut total);
        }
        repeat(b, |i| emit(out, i + total));
    }

    fn shadowing(out: Out, a: I32, b: I32) {
        let mut x = a;
        for i in 0..b {
            x += 1;
            let mut x = x * 2;
            if i > 2 {
                x += i;
                let x = x + 1;
                emit(out, x);
            }
            emit(out, x);
        }
        emit(out, x);
    }

    fn build_time_exits(out: Out, a: I32, b: I32) {
        let mut x = a;
        'outer: for row in 0..4 {
            let mut column = 0;
            while column < 5 {
                column += 1;
                if column == row {
                    continue 'outer;
                } else if row * column > 7 {
                    break 'outer;
                }
                x = x * 2 + column;
            }
        }
        for i in 0..b {
            for limit in 0..30 {
                let Some(y) = first_over(limit * 5, i) else { break };
                x += y;
            }
            for skips in [true] {
                if skips {
                    continue;
                }
                x = val(0);
            }
        }
        emit(out, x);
    }
}
