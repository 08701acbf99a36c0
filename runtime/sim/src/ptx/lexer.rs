use super::{Bounds, Source};
use crate::error::{Result, error};

/// A word, a number, a string with its quotes, one punctuation mark, or a `tlx.bounds` comment.
#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub text: &'a str,
    pub line: u32,
}

pub fn tokenize(source: &Source) -> Result<Vec<Token<'_>>> {
    let mut tokens = Vec::new();
    let mut line = 1;
    let mut rest = source.text();
    while let Some(first) = rest.chars().next() {
        let unclosed = |what| source.blame(line, error!(Parse, "this {what} is never closed"));
        let (len, is_token) = match first {
            _ if first.is_whitespace() => (first.len_utf8(), false),
            '/' if rest.starts_with("//") => {
                (rest.find('\n').unwrap_or(rest.len()), rest.starts_with(Bounds::COMMENT))
            }
            '/' if rest.starts_with("/*") => {
                (rest[2..].find("*/").ok_or_else(|| unclosed("comment"))? + 4, false)
            }
            '"' => (rest[1..].find('"').ok_or_else(|| unclosed("string"))? + 2, true),
            _ if first.is_ascii_alphanumeric() || "_$%.".contains(first) => (word_len(rest), true),
            _ => (first.len_utf8(), true),
        };
        let (text, tail) = rest.split_at(len);
        if is_token {
            tokens.push(Token { text, line });
        }
        line += text.bytes().filter(|&byte| byte == b'\n').count() as u32;
        rest = tail;
    }
    Ok(tokens)
}

/// An opcode keeps its dotted modifiers, but `.reg.b32` is two directives.
fn word_len(text: &str) -> usize {
    let bytes = text.as_bytes();
    let mut len = 1;
    loop {
        len += match bytes[len..] {
            [b':', b':', ..] => 2,
            [b'.', ..] if bytes[0] != b'.' => 1,
            [next, ..] if next.is_ascii_alphanumeric() || next == b'_' || next == b'$' => 1,
            _ => return len,
        };
    }
}
