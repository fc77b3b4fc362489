//! Small helpers for messages that quote other people's text.

/// At most `limit` bytes, cut on a character boundary and marked as cut.
pub fn clip(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    format!("{}...", &text[..text.floor_char_boundary(limit.saturating_sub(3))])
}

/// Control characters, line and paragraph separators, and whatever changes the direction of text.
/// Joiners are not among them, since Persian and emoji need them.
pub fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{206f}')
}

/// One line with nothing unprintable, so that it cannot steer a terminal or forge a log line.
pub fn one_line(text: &str) -> String {
    text.trim_end().replace(is_unprintable, " ")
}

/// The same lines, with nothing else that is unprintable.
pub fn printable_lines(text: &str) -> String {
    text.replace(|c| c != '\n' && is_unprintable(c), " ")
}

/// With `\uXXXX` for whatever is unprintable, besides newlines and tabs. JSON keeps its value.
pub fn escaped(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match is_unprintable(c) && !matches!(c, '\n' | '\t') {
            true => escaped += &format!("\\u{:04x}", u32::from(c)),
            false => escaped.push(c),
        }
    }
    escaped
}

/// "a, b, c and 4 more".
pub fn some_of<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let named: Vec<String> = items.by_ref().take(3).map(|item| item.as_ref().to_owned()).collect();
    match items.count() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

/// "1 pod", "2 pods".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first hex digits of the text's SHA-256. Stored names are made of it, so it must never change.
pub fn digest(text: &str, digits: usize) -> String {
    let hash = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
    hash.as_ref().iter().take(digits / 2).map(|byte| format!("{byte:02x}")).collect()
}

/// An error and its causes, each said once.
pub fn causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn escape_sequences_lose_their_escape() {
        assert_eq!(one_line("a\x1b[2Jb\nc\u{202e}d\n"), "a [2Jb c d");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        // The classes are Unicode's own, so this does not repeat the list that it checks.
        #[test]
        fn nothing_unprintable_is_left_and_json_keeps_its_value(
            plain in r#"[ -~é\u{200d}א]{0,4}x"#,
            unprintable in r"\p{Cc}|\p{Bidi_Control}|[\p{Zl}\p{Zp}]",
        ) {
            let text = format!("{plain}{unprintable}{plain}");
            prop_assert_eq!(one_line(&text), format!("{plain} {plain}"));
            prop_assert_eq!(printable_lines(&text), if unprintable == "\n" { text.clone() } else { one_line(&text) });
            let value = serde_json::json!({&text: [&text]});
            let json = escaped(&value.to_string());
            prop_assert!(!json.contains(&unprintable));
            prop_assert_eq!(serde_json::from_str::<serde_json::Value>(&json).unwrap(), value);
        }

        #[test]
        fn clipped_text_fits_and_keeps_its_start(text in ".{0,40}", limit in 3usize..60) {
            let clipped = clip(&text, limit);
            prop_assert!(clipped.len() <= limit);
            prop_assert!(clipped == text || text.starts_with(clipped.strip_suffix("...").unwrap()));
        }
    }
}
