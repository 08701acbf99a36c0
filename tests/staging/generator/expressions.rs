//! Numbers, conditions and ranges. None of them panics in plain Rust, whose arithmetic wraps here.

use crate::Generator;

const NUMBERS: [&str; 10] =
    ["0", "1", "-1", "3", "250", "-7", "2_000_000_000", "i32::MAX", "(i32::MAX - 1)", "i32::MIN"];

/// Steps that cross all of `i32` in a few turns.
const STRIDES: [&str; 4] = ["1 << 30", "1_500_000_001", "i32::MAX as usize", "3usize << 30"];

impl Generator {
    pub fn atom(&mut self) -> String {
        match self.below(5) {
            0 => format!("val({})", self.pick(&NUMBERS)),
            _ => self.pick(&self.places.clone()).text,
        }
    }

    pub fn number(&mut self) -> String {
        self.arithmetic(2)
    }

    fn arithmetic(&mut self, depth: usize) -> String {
        if depth == 0 || self.below(3) == 0 {
            return self.atom();
        }
        let (x, y) = (self.arithmetic(depth - 1), self.atom());
        let unsigned = self.pick(&["u8", "u16", "u32", "u64"]);
        match self.below(13) {
            0..=2 => {
                format!("({x} {} {y})", self.pick(&["+", "-", "*", "^", "&", "|", "<<", ">>"]))
            }
            3 => format!("({x} {} {})", self.pick(&["+", "-", "*"]), self.pick(&NUMBERS)),
            4 => format!("({x} {} {y}.max(1))", self.pick(&["/", "%"])),
            5 => {
                format!("({x} {} {})", self.pick(&["/", "%"]), self.pick(&["8", "-3", "i32::MIN"]))
            }
            6 => format!("{x}.{}({y})", self.pick(&["min", "max"])),
            7 => self.pick(&["(-@)", "(!@)", "@.abs()", "@.clamp(-5, 300)"]).replace('@', &x),
            8 => {
                let narrow = self.pick(&["i8", "u8", "i16", "u32", "i64"]);
                format!("({x}.to::<{narrow}>() * {y}.to::<{narrow}>() >> 3).to::<i32>()")
            }
            9 => format!("{x}.to::<{unsigned}>().div_ceil({}).to::<i32>()", self.pick(&[8, 255])),
            10 => format!(
                "{x}.to::<{unsigned}>().div_ceil({y}.to::<{unsigned}>().max(1)).to::<i32>()"
            ),
            _ => {
                let method = self.pick(&["clamp(-1.0, 1.0)", "max(0.5)", "min(-0.5)", "abs()"]);
                format!("(({x}.to::<f32>() / {y}.to::<f32>()).{method} * 9.0).to::<i32>()")
            }
        }
    }

    fn comparison(&mut self) -> String {
        let operator = self.pick(&["<", "<=", ">", ">=", "!=", "=="]);
        format!("{} {operator} {}", self.arithmetic(1), self.atom())
    }

    pub fn condition(&mut self) -> String {
        let first = self.comparison();
        match self.below(8) {
            0 => format!("{first} && {}", self.comparison()),
            1 => format!("!({first}) || {}", self.comparison()),
            _ => first,
        }
    }

    /// A range of a few numbers, wherever its bounds lie.
    pub fn range(&mut self) -> String {
        let (x, y, dots) = (self.atom(), self.atom(), self.pick(&["..", "..="]));
        let (bounds, step) = match self.below(3) {
            0 => (format!("{x}{dots}{y}"), Some(self.pick(&STRIDES))),
            1 => (format!("{x} - 2{dots}{x}"), self.pick(&[None, None, Some("2")])),
            _ => (format!("{x}{dots}{x} + 3"), self.pick(&[None, None, Some("2")])),
        };
        let step = step.map_or(String::new(), |step| format!(".step_by({step})"));
        match self.below(5) {
            0 => format!("({bounds}).rev(){step}"),
            // Rust cannot reverse the steps of an inclusive range.
            1 if dots == ".." => format!("({bounds}){step}.rev()"),
            2 if dots == ".." => format!("({bounds}).rev(){step}.rev().step_by(2)"),
            _ => format!("({bounds}){step}"),
        }
    }
}
