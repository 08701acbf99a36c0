use super::lexer::{Token, tokenize};
use super::{Bounds, Entry, File, Operand, Scope, Source, Statement, Variable};
use crate::error::{Result, bail, ensure, error};
use crate::numeric::Type;

/// Larger variables fit no state space, and refusing them keeps sums of sizes small.
const MAX_VARIABLE_BYTES: u32 = 1 << 24;

pub fn parse(source: &Source) -> Result<File<'_>> {
    let mut parser = Parser { tokens: tokenize(source)?, next: 0 };
    parser.file().map_err(|error| source.blame(parser.line(), error))
}

struct Parser<'a> {
    tokens: Vec<Token<'a>>,
    next: usize,
}

impl<'a> Parser<'a> {
    fn file(&mut self) -> Result<File<'a>> {
        let mut file = File::default();
        while self.next < self.tokens.len() {
            match self.take()? {
                ".version" | ".file" | ".pragma" => self.skip_line(),
                ".target" => {
                    file.target = self.name()?;
                    self.skip_line();
                }
                ".address_size" => self.expect("64")?,
                ".section" => self.skip_past("}")?,
                ".visible" | ".extern" | ".weak" => {}
                ".entry" => file.entries.push(self.entry()?),
                space @ (".shared" | ".global" | ".const") => {
                    file.variables.push(self.variable(space)?);
                    self.skip_past(";")?;
                }
                ".func" => bail!(Parse, "device functions are not simulated; inline them"),
                other => bail!(Parse, "expected a directive, found `{other}`"),
            }
        }
        Ok(file)
    }

    fn entry(&mut self) -> Result<Entry<'a>> {
        let mut entry = Entry { name: self.name()?, ..Entry::default() };
        if self.eat("(") && !self.eat(")") {
            entry.variables = self.list(|parser| {
                parser.expect(".param")?;
                parser.variable(".param")
            })?;
            self.expect(")")?;
        }
        loop {
            match self.take()? {
                "{" => break,
                ".reqntid" => entry.limits.required_threads = Some(self.extents()?),
                ".maxntid" => entry.limits.max_threads = Some(self.extents()?),
                ".reqnctapercluster" => entry.limits.cluster = Some(self.extents()?),
                ".maxnreg" => entry.limits.max_registers = Some(self.count()?),
                ".minnctapersm" | ".maxclusterrank" => _ = self.count()?,
                ".explicitcluster" => {}
                ".pragma" => self.skip_past(";")?,
                other => bail!(Parse, "unknown directive `{other}`"),
            }
        }
        self.body(&mut entry)?;
        Ok(entry)
    }

    fn body(&mut self, entry: &mut Entry<'a>) -> Result<()> {
        entry.scopes.push(Scope::default());
        let mut current = Some(0);
        while let Some(scope) = current {
            match self.take()? {
                "{" => {
                    current = Some(entry.scopes.len());
                    entry.scopes.push(Scope { parent: Some(scope), ..Scope::default() });
                }
                "}" => current = entry.scopes[scope].parent,
                ";" => {}
                ".loc" => self.skip_line(),
                ".pragma" => self.skip_past(";")?,
                ".reg" => self.registers(&mut entry.scopes[scope])?,
                space @ (".shared" | ".local") => entry.variables.push(self.variable(space)?),
                other if other.starts_with('.') => bail!(Parse, "unknown directive `{other}`"),
                comment if comment.starts_with(Bounds::COMMENT) => {
                    entry.statements.push(self.bounds(comment, scope)?);
                }
                label if self.eat(":") => {
                    let scope = &mut entry.scopes[scope];
                    if self.eat(".branchtargets") {
                        scope.branch_tables.insert(label, self.list(Self::name)?);
                    } else if scope.labels.insert(label, entry.statements.len()).is_some() {
                        bail!(Parse, "the label `{label}` is defined twice");
                    }
                }
                first => entry.statements.push(self.statement(first, scope)?),
            }
        }
        Ok(())
    }

    fn registers(&mut self, scope: &mut Scope<'a>) -> Result<()> {
        let word = self.take()?;
        let ty = directive_type(word).or((word == ".b128").then_some(Type::B128));
        let ty = ty.ok_or_else(|| error!(Parse, "unknown type `{word}`"))?;
        self.list(|parser| {
            let name = parser.name()?;
            if parser.eat("<") {
                scope.register_ranges.insert(name, (ty, parser.count()?));
                parser.expect(">")
            } else {
                scope.registers.insert(name, ty);
                Ok(())
            }
        })?;
        self.expect(";")
    }

    fn variable(&mut self, space: &'a str) -> Result<Variable<'a>> {
        let (mut align, mut element, mut is_pointer) = (None, None, false);
        while self.peek().starts_with('.') {
            match self.take()? {
                // What follows `.ptr` describes the memory pointed to.
                ".ptr" => is_pointer = true,
                ".global" | ".shared" | ".const" | ".local" if is_pointer => {}
                ".align" if is_pointer => _ = self.count()?,
                ".align" => align = Some(self.count()?),
                word => match directive_type(word) {
                    Some(ty) => element = Some(ty.bytes() as u32),
                    None => bail!(Parse, "unknown type `{word}`"),
                },
            }
        }
        let name = self.name()?;
        let element = element.ok_or_else(|| error!(Parse, "`{name}` has no type"))?;
        let mut bytes = Some(element);
        while self.eat("[") {
            let length = if self.peek() == "]" { None } else { Some(self.count()?) };
            bytes = bytes.zip(length).map(|(bytes, length)| bytes.saturating_mul(length));
            self.expect("]")?;
        }
        let align = align.unwrap_or(element);
        ensure!(align.is_power_of_two(), Parse, "the alignment {align} is no power of two");
        ensure!(
            bytes.unwrap_or(0).max(align) <= MAX_VARIABLE_BYTES,
            Parse,
            "`{name}` is too large"
        );
        Ok(Variable { name, space, align, bytes })
    }

    fn statement(&mut self, first: &'a str, scope: usize) -> Result<Statement<'a>> {
        let line = self.line();
        let (guard, mnemonic) = match first {
            "@" => (Some(self.scalar()?), self.name()?),
            _ => (None, first),
        };
        let operands = if self.peek() == ";" { Vec::new() } else { self.list(Self::operand)? };
        self.expect(";")?;
        Ok(Statement { line, scope, guard, mnemonic, operands, bounds: None })
    }

    fn bounds(&self, comment: &'a str, scope: usize) -> Result<Statement<'a>> {
        let (line, bounds) = (self.line(), Bounds::parse(comment)?);
        let operands = vec![Operand::Name(bounds.index)];
        Ok(Statement { line, scope, guard: None, mnemonic: "", operands, bounds: Some(bounds) })
    }

    fn operand(&mut self) -> Result<Operand<'a>> {
        if self.peek() == "{" {
            return self.vector().map(Operand::Vector);
        }
        if self.eat("[") {
            let base = Box::new(self.scalar()?);
            let offset = if self.eat("+") || self.peek() == "-" { self.integer()? } else { 0 };
            let coordinates = if self.eat(",") { self.vector()? } else { Vec::new() };
            self.expect("]")?;
            return Ok(Operand::Address { base, offset, coordinates });
        }
        let first = self.scalar()?;
        Ok(if self.eat("|") { Operand::Pair(vec![first, self.scalar()?]) } else { first })
    }

    fn vector(&mut self) -> Result<Vec<Operand<'a>>> {
        self.expect("{")?;
        let elements = self.list(Self::scalar)?;
        self.expect("}")?;
        Ok(elements)
    }

    fn scalar(&mut self) -> Result<Operand<'a>> {
        if self.eat("!") {
            return self.name().map(Operand::Not);
        }
        let negative = self.eat("-");
        if !negative && !self.peek().starts_with(|first: char| first.is_ascii_digit()) {
            return self.name().map(Operand::Name);
        }
        let text = self.take()?;
        Ok(match number(text).ok_or_else(|| error!(Parse, "`{text}` is not a number"))? {
            Operand::Integer(value) if negative => Operand::Integer(value.wrapping_neg()),
            Operand::Single(value) if negative => Operand::Single(-value),
            Operand::Double(value) if negative => Operand::Double(-value),
            literal => literal,
        })
    }

    fn integer(&mut self) -> Result<u64> {
        match self.scalar()? {
            Operand::Integer(value) => Ok(value),
            _ => bail!(Parse, "expected an integer"),
        }
    }

    fn count(&mut self) -> Result<u32> {
        u32::try_from(self.integer()?).map_err(|_| error!(Parse, "the number is out of range"))
    }

    fn extents(&mut self) -> Result<[u32; 3]> {
        let given = self.list(Self::count)?;
        ensure!(given.len() <= 3, Parse, "expected at most three extents");
        Ok(std::array::from_fn(|axis| given.get(axis).copied().unwrap_or(1)))
    }

    fn name(&mut self) -> Result<&'a str> {
        let text = self.take()?;
        let starts_name = |first: char| first.is_ascii_alphabetic() || "_$%".contains(first);
        ensure!(text.starts_with(starts_name), Parse, "expected a name, found `{text}`");
        Ok(text)
    }

    /// One or more items, with commas between.
    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// The line of the token taken last.
    fn line(&self) -> u32 {
        self.tokens.get(self.next.saturating_sub(1)).map_or(1, |token| token.line)
    }

    fn peek(&self) -> &'a str {
        self.tokens.get(self.next).map_or("", |token| token.text)
    }

    fn take(&mut self) -> Result<&'a str> {
        let token =
            self.tokens.get(self.next).ok_or_else(|| error!(Parse, "the PTX ends early"))?;
        self.next += 1;
        Ok(token.text)
    }

    fn eat(&mut self, text: &str) -> bool {
        let found = self.peek() == text;
        self.next += usize::from(found);
        found
    }

    fn expect(&mut self, text: &str) -> Result<()> {
        ensure!(self.eat(text), Parse, "expected `{text}` before `{}`", self.peek());
        Ok(())
    }

    fn skip_line(&mut self) {
        let line = self.line();
        self.next += self.tokens[self.next..].iter().take_while(|token| token.line == line).count();
    }

    fn skip_past(&mut self, text: &str) -> Result<()> {
        while self.take()? != text {}
        Ok(())
    }
}

fn directive_type(word: &str) -> Option<Type> {
    Type::parse(word.strip_prefix('.')?)
}

fn number(text: &str) -> Option<Operand<'static>> {
    let integer = |digits: &str, radix| {
        u64::from_str_radix(digits.trim_end_matches('U'), radix).ok().map(Operand::Integer)
    };
    match text.split_at_checked(2) {
        Some(("0f" | "0F", digits)) => {
            Some(Operand::Single(f32::from_bits(u32::from_str_radix(digits, 16).ok()?)))
        }
        Some(("0d" | "0D", digits)) => {
            Some(Operand::Double(f64::from_bits(u64::from_str_radix(digits, 16).ok()?)))
        }
        Some(("0x" | "0X", digits)) => integer(digits, 16),
        Some(("0b" | "0B", digits)) => integer(digits, 2),
        _ if text.contains('.') => text.parse().ok().map(Operand::Double),
        _ if text.starts_with('0') => integer(text, 8),
        _ => integer(text, 10),
    }
}
