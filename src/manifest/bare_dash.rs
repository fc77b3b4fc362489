//! kubectl takes a bare dash in `[cat, -]`, which YAML forbids.
//!
//! Only the parser knows which dashes those are. So in a second reading every dash that could be one is replaced by a
//! private character, which is text anywhere, and is put back in the scalars.

const SUBSTITUTE: char = '\u{10fffd}';

/// Whether a second reading helps a parser that gave up at this byte.
pub fn is_at(text: &str, at: usize) -> bool {
    let has_substitute = || {
        let is_escape = |rest: &str| {
            let starts_with = |code: &str| rest.get(..code.len()).is_some_and(|start| start.eq_ignore_ascii_case(code));
            starts_with("U0010fffd") || starts_with("udffd")
        };
        text.contains(SUBSTITUTE) || text.split('\\').skip(1).any(is_escape)
    };
    could_be_bare(text.as_bytes(), at) && !has_substitute()
}

fn could_be_bare(text: &[u8], at: usize) -> bool {
    at > 0
        && matches!(
            text.get(at - 1..at + 2),
            Some([b' ' | b'\t' | b'\n' | b'[' | b'{' | b',' | b':', b'-', b',' | b']' | b'}'])
        )
}

pub fn replaced(text: &str) -> impl Iterator<Item = char> {
    text.char_indices().map(|(at, c)| if could_be_bare(text.as_bytes(), at) { SUBSTITUTE } else { c })
}

pub fn restored(scalar: &str) -> String {
    scalar.replace(SUBSTITUTE, "-")
}
