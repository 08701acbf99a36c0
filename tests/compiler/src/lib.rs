//! What the tests of the language and the compiler share.

/// The kernels that `build.rs` compiles.
pub mod kernels {
    include!(env!("TLX_LAUNCHERS"));
}

/// A refusal's text, without its file's name and the numbers of its lines.
pub fn unnumbered(refusal: &str) -> Vec<&str> {
    let lines =
        refusal.lines().map(|line| line.trim_start_matches(|c| matches!(c, ' ' | '0'..='9')));
    lines.filter(|line| !line.starts_with("-->") && *line != "|").collect()
}
