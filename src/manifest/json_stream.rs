//! Reads one JSON value after another, as `kubectl get -o json` prints them.

use serde_json::Value;

use super::{
    error::{LineError, ParseError},
    parsed::Parsed,
    scalar,
};

/// `None` if it is not JSON from its start: YAML can begin with a brace too.
pub fn documents(text: &str) -> Option<Vec<Result<Parsed, LineError>>> {
    if !text.trim_start().starts_with('{') || text.contains("\n---") {
        return None;
    }
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let (mut parsed, mut line, mut counted) = (Vec::new(), 1, 0);
    loop {
        let start = text.len() - text[stream.byte_offset()..].trim_start().len();
        line += text[counted..start].matches('\n').count();
        counted = start;
        match stream.next() {
            Some(Ok(mut value)) => {
                scalar::make_whole(&mut value);
                parsed.push(Ok(Parsed { value, line, item_lines: Vec::new() }));
            }
            Some(Err(_)) if parsed.is_empty() => return None,
            Some(Err(error)) => {
                parsed.push(Err((error.line(), ParseError::Json(error))));
                return Some(parsed);
            }
            None => return Some(parsed),
        }
    }
}
