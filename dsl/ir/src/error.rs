//! Source locations, and refusals that read like rustc's.

use std::{env, fmt, fs};

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};

/// A place in a Rust source file. Lines and columns count from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Location {
    pub file: &'static str,
    pub line: u32,
    pub column: u32,
}

impl Location {
    #[track_caller]
    pub fn caller() -> Self {
        let caller = std::panic::Location::caller();
        Self { file: caller.file(), line: caller.line(), column: caller.column() }
    }

    /// rustc names files from the workspace root, and a build script may run below it.
    fn source(&self) -> Option<String> {
        let here = env::current_dir().ok()?;
        here.ancestors().find_map(|folder| fs::read_to_string(folder.join(self.file)).ok())
    }

    fn annotate<'a>(&self, group: Group<'a>) -> Group<'a> {
        let line = self.line as usize;
        let text = self.source().and_then(|all| Some(all.lines().nth(line - 1)?.to_owned()));
        let start = text.as_ref().and_then(|t| t.char_indices().nth(self.column as usize - 1));
        let (Some(text), Some((start, first))) = (text.clone(), start) else {
            let origin = Origin::path(self.file).line(line).char_column(self.column as usize);
            return group.element(origin);
        };
        let word = text[start..].find(|c: char| !c.is_alphanumeric() && c != '_');
        let length = word.unwrap_or(text.len() - start).max(first.len_utf8());
        let mark = AnnotationKind::Primary.span(start..start + length);
        group.element(Snippet::source(text).path(self.file).line_start(line).annotation(mark))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.file, self.line, self.column)
    }
}

/// Where something was written, and the calls of device functions that led there.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Site {
    pub location: Location,
    /// Innermost first.
    pub callers: Vec<Location>,
}

impl From<Location> for Site {
    fn from(location: Location) -> Self {
        Self { location, callers: Vec::new() }
    }
}

/// Why a kernel was refused. It displays as rustc's errors do, with the lines of source;
/// `{:#}` leaves their numbers out, for snapshots.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    message: String,
    site: Option<Site>,
    notes: Vec<(String, Option<Location>)>,
    help: Option<String>,
}

impl Error {
    pub fn new(message: impl Into<String>) -> Self {
        Self(Box::new(Details { message: message.into(), site: None, notes: vec![], help: None }))
    }

    /// Places the error, unless it has a place already.
    #[doc(hidden)]
    pub fn at(mut self, site: &Site) -> Self {
        self.0.site.get_or_insert_with(|| site.clone());
        self
    }

    /// Adds a fact.
    pub fn note(mut self, note: impl Into<String>) -> Self {
        self.0.notes.push((note.into(), None));
        self
    }

    /// Points at a second line.
    #[doc(hidden)]
    pub fn note_at(mut self, note: impl Into<String>, location: Location) -> Self {
        self.0.notes.push((note.into(), Some(location)));
        self
    }

    /// Says what to do.
    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.0.help = Some(help.into());
        self
    }

    /// The first line, without the source.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The offending line.
    #[doc(hidden)]
    pub fn location(&self) -> Option<Location> {
        self.0.site.as_ref().map(|site| site.location)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { message, site, notes, help } = &*self.0;
        let mut first = Group::with_title(Level::ERROR.primary_title(message));
        if let Some(site) = site {
            first = site.location.annotate(first);
        }
        let plain = notes.iter().filter(|(_, location)| location.is_none());
        first = first.elements(plain.map(|(note, _)| Level::NOTE.message(note)));
        first = first.elements(help.iter().map(|help| Level::HELP.message(help)));

        let placed = notes.iter().filter_map(|(note, location)| Some((&**note, (*location)?)));
        let callers = site.iter().flat_map(|site| &site.callers).map(|&at| ("called from", at));
        let mut groups = vec![first];
        for (note, location) in placed.chain(callers) {
            groups.push(location.annotate(Group::with_title(Level::NOTE.secondary_title(note))));
        }
        let renderer = Renderer::plain()
            .anonymized_snippet_line_numbers(f.alternate())
            .anonymized_origin_line_numbers(f.alternate());
        f.write_str(&renderer.render(&groups))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}

impl std::error::Error for Error {}

/// Returns an [`Error`] with a formatted message, and an optional `; help`, unless `$holds`.
#[macro_export]
macro_rules! ensure {
    ($holds:expr, $message:literal $(, $argument:expr)* $(; $help:literal)?) => {
        if !$holds {
            return Err($crate::Error::new(format!($message $(, $argument)*))$(.help(format!($help)))?);
        }
    };
}
