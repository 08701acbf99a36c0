//! Statements, all of which borrow as rustc allows.

use crate::{Generator, Place};

/// How deep statements nest.
const DEPTH: usize = 2;

impl Generator {
    /// Declares variables, changes them, and emits them all.
    pub fn program(&mut self) -> String {
        let mut lines = vec![self.declaration(), self.declaration()];
        lines.extend((0..2).map(|_| self.compound(DEPTH)));
        let changed = self.places.iter().filter(|place| place.is_mutable);
        lines.extend(changed.map(|place| format!("emit(out, {});", place.text)));
        lines.join("\n") + "\n"
    }

    fn declaration(&mut self) -> String {
        let (x, y) = (self.number(), self.atom());
        match self.below(7) {
            0 => format!("let mut {} = ({x}, {y});", self.declare(&["@.0", "@.1"], true)),
            1 => format!("let mut {} = [{x}, {y}];", self.declare(&["@[0]", "@[1]"], true)),
            2 => {
                let name = self.declare(&["@.low", "@.High"], true);
                format!("let mut {name} = Pair {{ low: {x}, High: {y} }};")
            }
            3 => format!("let (_, mut {}) = ({y}, {x});", self.declare(&["@"], true)),
            _ => format!("let mut {} = {x};", self.declare(&["@"], true)),
        }
    }

    fn target(&mut self) -> Option<Place> {
        let mutable = Vec::from_iter(self.places.iter().filter(|it| it.is_mutable).cloned());
        (!mutable.is_empty()).then(|| self.pick(&mutable))
    }

    fn simple(&mut self) -> String {
        let (x, target) = (self.number(), self.target().filter(|_| self.below(6) > 0));
        let Some(Place { text, .. }) = target else { return format!("emit(out, {x});") };
        match self.below(6) {
            0 => format!("{text} {}= {x};", self.pick(&["+", "-", "^"])),
            1 => format!("{text} = {text} * 3 + {x};"),
            // These make no new value, so only what is carried shows them.
            2 | 3 => format!("{text} = {};", self.pick(&["a", "b"])),
            _ => format!("{text} = {x};"),
        }
    }

    fn block(&mut self, depth: usize) -> String {
        self.scoped(|this| {
            let first = match this.below(6) {
                0 => this.declaration(),
                1 => this.simple(),
                _ => String::new(),
            };
            let is_deep = depth > 1 && this.below(2) == 0;
            let rest = if is_deep { this.compound(depth - 1) } else { this.simple() };
            format!("{{ {first} {rest} }}")
        })
    }

    fn compound(&mut self, depth: usize) -> String {
        match (self.below(16), self.target()) {
            (0..=2, Some(target)) => self.scoped(|this| this.borrowing(target, depth)),
            (3, Some(target)) => self.macro_call(target),
            (4 | 5, Some(target)) => self.hiding(target),
            (6, Some(Place { text, .. })) => {
                format!("{text} = if {} {{ {} }} else {{ {} }};", self.condition(), self.number(), self.atom())
            }
            (7, _) => self.scoped(|this| {
                let (x, name) = (this.atom(), this.declare(&["@"], false));
                format!("{{ let it = {x}; let mut Run = |{name}: I32| {}; Run(it); Run(a); }}", this.block(depth))
            }),
            (8, _) => self.scoped(|this| {
                let (condition, body) = (this.condition(), this.block(depth));
                format!("{{ let mut Turn = val(0); while Turn < 3 && ({condition}) {{ Turn += 1; {body} }} }}")
            }),
            (9, _) => format!("for _ in 0..2 {}", self.block(depth)),
            (10..=12, _) => self.scoped(|this| {
                let (range, name) = (this.range(), this.declare(&["@"], false));
                format!("for {name} in {range} {{ emit(out, {name}); {} }}", this.block(depth))
            }),
            (13, _) => {
                format!("if {} {} else {}", self.condition(), self.block(depth), self.block(depth))
            }
            _ => format!("if {} {}", self.condition(), self.block(depth)),
        }
    }

    /// Changes `target` through a `&mut`.
    fn borrowing(&mut self, target: Place, depth: usize) -> String {
        self.hide(target.variable);
        let (place, condition) = (target.text, self.condition());
        let form = self.below(5);
        if form == 0 {
            let body = format!("if {condition} {{ *Slot = {} }}", self.number());
            return format!("if let Some(Slot) = Some(&mut {place}) {{ {body} }}");
        }
        if form == 1 {
            let x = self.number();
            return format!("change_if({condition}, &mut {place}, |it| *it = {x});");
        }
        let name = self.declare(&["(*@)"], true);
        let body = format!("if {} {}", self.condition(), self.block(depth));
        match form {
            2 => format!("{{ let ref mut {name} = {place}; {body} }}"),
            3 => format!("(|{name}: &mut I32| {{ {body} }})(&mut {place});"),
            _ => format!("{{ let {name} = &mut {place}; {body} }}"),
        }
    }

    fn macro_call(&mut self, Place { text, .. }: Place) -> String {
        let (x, condition) = (self.atom(), self.condition());
        let (rule, call) = match self.below(3) {
            0 => (format!("($to:expr) => {{ $to = {x} }}"), format!("set!({text})")),
            1 => (format!("($from:expr) => {{ {text} = $from }}"), format!("set!({x})")),
            _ => (format!("() => {{ {text} = {x} }}"), "set!()".to_owned()),
        };
        format!("{{ macro_rules! set {{ {rule} }} if {condition} {{ {call}; }} }}")
    }

    /// Changes `target` in a way that cannot be carried.
    fn hiding(&mut self, Place { text, .. }: Place) -> String {
        self.may_be_refused = true;
        let (condition, x) = (self.condition(), self.pick(&["a", "b"]));
        let (make, set, get) = match self.below(9) {
            0..=2 => return format!("when({condition}, || {text} = {x});"),
            3 => {
                let call = format!("let mut Set = || {text} = {x}; if it {{ Set() }}");
                return format!("{{ let it = {condition}; {call} }}");
            }
            4 => ("&Cell::new", "Kept.set(@)", "Kept.get()"),
            5 => ("Cell::new", "Cell::set(&Kept, @)", "Kept.get()"),
            6 => ("&RefCell::new", "*Kept.borrow_mut() = @", "*Kept.borrow()"),
            7 => ("&Mutex::new", "*Kept.lock().unwrap() = @", "*Kept.lock().unwrap()"),
            _ => ("&Holder::new", "Kept.put(@)", "Kept.get()"),
        };
        let set = set.replace('@', x);
        let change = match self.below(4) {
            0 => format!("repeat(a & 1, |_| {set});"),
            1 => format!("for _ in 0..b & 3 {{ emit(out, {get}); {set}; }}"),
            2 => format!("{set};"),
            _ => format!("if {condition} {{ {set}; }}"),
        };
        format!("{{ let Kept = {make}({text}); {change} {text} = {get}; }}")
    }
}
