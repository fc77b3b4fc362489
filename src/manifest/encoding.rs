//! From a file's bytes to text: UTF-8, or UTF-16 if a byte order mark says so. Nothing is guessed.

use super::error::{LineError, ParseError};

/// Lines end in `\n` in the result.
pub fn decode(bytes: &[u8]) -> Result<String, LineError> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // Files that were joined with `cat` have a byte order mark at the start of a later line, too.
    let text = text.replace("\r\n", "\n").replace('\r', "\n").replace("\n\u{feff}", "\n");
    let line_of = |wanted: char| text.split('\n').position(|line| line.contains(wanted)).map(|index| index + 1);
    if is_malformed {
        return Err((line_of(char::REPLACEMENT_CHARACTER).unwrap_or(1), ParseError::Encoding(encoding.name())));
    }
    // Neither YAML nor JSON allows a NUL. If it were read as the end, the objects after it would be pruned.
    if let Some(line) = line_of('\0') {
        return Err((line, ParseError::Nul));
    }
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches('\u{1a}').into())
}
