//! Control and direction characters in users' text never reach a terminal.

use std::process::Command;

use crate::support::*;

const UNPRINTABLE: [char; 6] = ['\r', '\u{7}', '\u{9b}', '\u{61c}', '\u{200f}', '\u{2028}'];

#[test]
fn no_argument_is_quoted_as_it_is() {
    let bad = format!("a{}b", String::from_iter(UNPRINTABLE));
    for arguments in
        [&[&*bad][..], &["check", "-f", "a", "-o", &bad], &["check", &format!("--{bad}")], &["check", "-f", &bad]]
    {
        let output = Command::new(KEELSON).env_clear().args(arguments).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(2) && said.starts_with("error: ") && !said.contains(UNPRINTABLE),
            "{said:?}"
        );
    }
}
