//! What the host runs, from the files that Flatcar's update agent reads.

use std::{fs::File, io::Read, path::Path};

use keelson_api::node_agent::Os;

use crate::text::{clip, one_line};

const LONGEST_FILE: u64 = 64 << 10;
/// A later file overrides an earlier one.
const RELEASES: [&str; 2] = ["usr/lib/os-release", "etc/os-release"];
const UPDATE_SETTINGS: [&str; 4] = [
    "usr/share/coreos/update.conf",
    "usr/share/flatcar/update.conf",
    "etc/coreos/update.conf",
    "etc/flatcar/update.conf",
];

pub fn read(root: &Path) -> Os {
    let text = |file: &&str| {
        let mut bytes = Vec::new();
        File::open(root.join(file)).and_then(|file| file.take(LONGEST_FILE).read_to_end(&mut bytes)).ok()?;
        String::from_utf8(bytes).ok()
    };
    let joined = |files: &[&str]| Vec::from_iter(files.iter().filter_map(text)).join("\n");
    let (release, settings) = (joined(&RELEASES), joined(&UPDATE_SETTINGS));
    let find = |text, key| value(text, key).unwrap_or_default();
    Os { id: find(&release, "ID"), version: find(&release, "VERSION"), group: find(&settings, "GROUP") }
}

fn value(text: &str, key: &str) -> Option<String> {
    let written = text
        .lines()
        .rev()
        .find_map(|line| line.trim_start_matches('\u{feff}').trim().strip_prefix(key)?.strip_prefix('='))?;
    Some(clip(&one_line(&shlex::split(written).map_or_else(|| written.into(), |words| words.join(" "))), 128))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_reads_as_a_shell_would_read_it() {
        let text = "VERSION_ID=12\r\n#ID=no\r\nID=old\r\n ID='debian' # now\r\nVERSION=\"12 (bookworm)\"\r\n";
        assert_eq!(
            ["ID", "VERSION", "GROUP"].map(|key| value(text, key)),
            [Some("debian".into()), Some("12 (bookworm)".into()), None]
        );
    }
}
