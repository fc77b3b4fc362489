//! From a file's bytes to text: UTF-8, or UTF-16 if a byte order mark says so. Nothing is guessed.

use std::borrow::Cow;

use super::error::{LineError, ParseError};

/// Lines end in `\n` in the result. It is copied only if it has to change.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, LineError> {
    let (mut text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let line_of = |wanted: char| {
        let before = &text[..text.find(wanted)?];
        Some(1 + before.matches(['\r', '\n']).count() - before.matches("\r\n").count())
    };
    if is_malformed {
        return Err((line_of(char::REPLACEMENT_CHARACTER).unwrap_or(1), ParseError::Encoding(encoding.name())));
    }
    // Neither YAML nor JSON allows a NUL. If it were read as the end, the objects after it would be pruned.
    if let Some(line) = line_of('\0') {
        return Err((line, ParseError::Nul));
    }
    // Files that were joined with `cat` have a byte order mark at the start of a later line, too.
    for line_end in ["\r\n", "\r", "\n\u{feff}"] {
        if text.contains(line_end) {
            text = text.replace(line_end, "\n").into();
        }
    }
    let trimmed = text.trim_start_matches('\u{feff}').trim_end_matches('\u{1a}');
    Ok(if trimmed.len() == text.len() { text } else { trimmed.to_owned().into() })
}
