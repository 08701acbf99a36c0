//! Ordinary Rust that a kernel's macro might trip over works, with the meaning that Rust gives it.

mod interpreter;

use tlx::*;

#[test]
fn a_variable_that_starts_from_a_constant_is_halved_in_a_loop() {
    #[tlx::kernel]
    fn halving(out: Ptr<i32>, least: I32) {
        let mut known = 256 / 2;
        while known > 32 {
            out.store(known);
            known /= 2;
        }
        let mut stride = val(256 / 2);
        while stride > least {
            out.store(stride);
            stride /= 2;
        }
    }
    let stores = [128, 64, 128, 64, 32].map(|number| format!("store {number}"));
    assert_eq!(interpreter::run(&halving().unwrap(), &[0, 16]), stores);
}

#[test]
fn a_kernel_has_const_generics_and_passes_references() {
    #[tlx::device]
    fn add_all<const N: usize>(sum: &mut I32, terms: &[I32; N], out: &Ptr<i32>) {
        for term in terms {
            *sum += *term;
            out.store(*sum);
        }
    }

    #[tlx::kernel]
    fn sums<const N: usize>(start: &i32, out: Ptr<i32>, n: I32) {
        add_all(&mut val(*start), &[n; N], &out);
    }
    assert_eq!(interpreter::run(&sums::<2>(&10).unwrap(), &[0, 3]), ["store 13", "store 16"]);
}

#[test]
fn a_macro_keeps_its_variables_apart_from_those_that_it_is_given() {
    macro_rules! maximum {
        ($m:ident) => {
            #[tlx::kernel]
            fn maximum(out: Ptr<i32>, a: I32, b: I32) {
                let mut $m = a;
                if b > a {
                    let m = b;
                    $m = m;
                }
                out.store($m);
            }
        };
    }
    maximum!(m);
    assert_eq!(interpreter::run(&maximum().unwrap(), &[0, 7, 3]), ["store 7"]);
}

#[test]
fn shared_settings_and_functions_are_no_cells() {
    struct Settings {
        traces: std::cell::Cell<usize>,
        offset: std::rc::Rc<i32>,
        scale: Box<dyn Fn(I32) -> I32>,
    }

    struct Hidden(std::rc::Rc<dyn Fn(I32) -> I32>);

    impl Hidden {
        fn apply(&self, x: I32) -> I32 {
            self.0(x)
        }
    }

    #[tlx::kernel]
    fn scaled(settings: &Settings, out: Ptr<i32>, n: I32) {
        settings.traces.update(|traces| traces + 1);
        let hidden = &Hidden(std::rc::Rc::new(|x| x));
        for i in 0..n {
            out.store((settings.scale)(hidden.apply(i)) + *settings.offset);
        }
    }
    let settings = Settings { traces: 0.into(), offset: 5.into(), scale: Box::new(|x| x * 3) };
    assert_eq!(interpreter::run(&scaled(&settings).unwrap(), &[0, 2]), ["store 5", "store 8"]);
}

#[test]
fn the_cures_that_refusals_advise_work() {
    #[tlx::device]
    fn when(condition: Bool, m: &mut I32, action: impl Fn(&mut I32)) {
        if condition {
            action(m);
        }
    }

    #[tlx::kernel]
    fn maximum(out: Ptr<i32>, a: I32, b: I32) {
        let mut m = a;
        when(b > a, &mut m, |m| *m = b);
        out.store(m);
    }
    for (a, b) in [(7, 3), (3, 7)] {
        assert_eq!(interpreter::run(&maximum().unwrap(), &[0, a, b]), ["store 7"]);
    }

    #[tlx::kernel]
    fn strides(data: Ptr<i32>, n: I32) {
        let mut at = data + arange(8).to::<i64>();
        for _ in 0..n {
            at += arange(8);
        }
        at.store(0);
    }
    strides().unwrap();
}

#[test]
fn a_pointer_moves_back() {
    #[tlx::kernel]
    fn back(out: Ptr<i32>, n: I32) {
        let mut at = out - 1;
        at -= n;
        (at - n.to::<u8>()).store(0);
    }
    let moves = ["offset -1", "offset 2147483647", "offset -1", "store 0"];
    assert_eq!(interpreter::run(&back().unwrap(), &[0, i32::MIN + 1]), moves);
}

#[test]
fn a_struct_holds_a_closure_in_generic_code() {
    #[derive(Clone, Copy)]
    struct Twice<F>(F);

    impl<F: Fn()> Twice<F> {
        fn run(self) {
            self.0();
            self.0();
        }
    }

    #[tlx::device]
    fn repeat(n: I32, body: impl Fn(I32)) {
        let once = || body(n);
        let twice = Twice(once);
        for _ in 0..n {
            twice.run();
        }
    }

    #[tlx::kernel]
    fn kernel(out: Ptr<i32>, n: I32) {
        repeat(n, |i| out.store(i));
    }
    assert_eq!(interpreter::run(&kernel().unwrap(), &[0, 1]), ["store 1"; 2]);
}
