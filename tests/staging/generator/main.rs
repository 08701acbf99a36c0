//! Writes the programs that `STAGING="COUNT FIRST_SEED"` asks for, each as a plain function and as
//! a kernel.

mod expressions;
mod statements;

use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

const SAMPLE: &str = "96 0";

const NAMES: [&str; 10] = ["m", "M", "Max", "ROWS", "_x", "r#type", "Δ", "sum", "X1", "camelCase"];

/// An `I32` that the program can name.
#[derive(Clone)]
struct Place {
    variable: &'static str,
    text: String,
    is_mutable: bool,
}

struct Generator {
    random: StdRng,
    places: Vec<Place>,
    /// Whether the program changes something in a way that device control flow cannot carry.
    may_be_refused: bool,
}

impl Generator {
    fn below(&mut self, bound: usize) -> usize {
        self.random.random_range(0..bound)
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.random).expect("there is a choice").clone()
    }

    /// Puts `variable` out of reach, as it is shadowed or borrowed.
    fn hide(&mut self, variable: &str) {
        self.places.retain(|place| place.variable != variable);
    }

    /// Declares a variable, whose places are `forms` with its name for `@`.
    fn declare(&mut self, forms: &[&str], is_mutable: bool) -> &'static str {
        let variable = self.pick(&NAMES);
        self.hide(variable);
        let place = |form: &&str| Place { variable, text: form.replace('@', variable), is_mutable };
        self.places.extend(forms.iter().map(place));
        variable
    }

    fn scoped<R>(&mut self, inside: impl FnOnce(&mut Self) -> R) -> R {
        let outer = self.places.clone();
        let result = inside(self);
        self.places = outer;
        result
    }
}

fn main() {
    println!("cargo::rerun-if-changed=generator");
    println!("cargo::rerun-if-env-changed=STAGING");
    let wanted = env::var("STAGING").unwrap_or(SAMPLE.to_owned());
    let numbers: Result<Vec<u64>, _> = wanted.split_whitespace().map(str::parse).collect();
    let Ok(&[count, first]) = numbers.as_deref() else {
        return println!("cargo::error=STAGING is \"COUNT FIRST_SEED\", not {wanted:?}");
    };
    let mut text = String::from("[\n");
    for seed in first..first + count {
        let argument = |variable: &'static str| Place {
            variable,
            text: variable.to_owned(),
            is_mutable: false,
        };
        let (random, places) = (StdRng::seed_from_u64(seed), ["a", "b"].map(argument).to_vec());
        let mut generator = Generator { random, places, may_be_refused: false };
        let source = generator.program();
        let (function, may_be_refused) = (
            format!("fn program(out: Out, a: I32, b: I32) {{\n{source}}}"),
            generator.may_be_refused,
        );
        writeln!(
            text,
            "Program {{ seed: {seed}, may_be_refused: {may_be_refused}, source: {source:?},\n\
             plain: {{ use plain::*; {function} program }},\n\
             kernel: {{ use device::*; #[tlx::kernel] {function} program }} }},"
        )
        .expect("a string takes any text");
    }
    let out = env::var_os("OUT_DIR").expect("cargo runs this");
    fs::write(Path::new(&out).join("programs.rs"), text + "]").expect("OUT_DIR is writable");
}
