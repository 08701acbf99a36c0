//! Text from the kernel's source, made fit for the PTX's comments.

/// ptxas refuses other characters, even in a comment.
pub(crate) fn printable(text: &str) -> String {
    text.replace(|c: char| !c.is_ascii() || c.is_ascii_control(), "?")
}

/// A name as one word, so that it can be the value of a `key=value` field.
pub(crate) fn word(name: &str) -> String {
    printable(&name.replace(char::is_whitespace, "_"))
}
