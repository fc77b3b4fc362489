//! Which boot this is, and when it began.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use jiff::Timestamp;

pub const KERNEL_BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const LONGEST_ID: usize = 128;

#[derive(Clone, Debug, PartialEq)]
pub struct Boot {
    pub id: String,
    pub began: Option<Timestamp>,
}

/// It is comparable, since the agent compares each reading with the one before.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BootIdError {
    #[error("cannot read the boot id from {}: {cause}; check --boot-id-file", .file.display())]
    Unreadable { file: PathBuf, cause: String },
    #[error("cannot read the boot id from {}: it must hold one word of at most 128 characters; check --boot-id-file", .file.display())]
    Malformed { file: PathBuf },
}

pub fn read(file: &Path) -> Result<Boot, BootIdError> {
    let text = File::open(file).and_then(|file| std::io::read_to_string(file.take(1024)));
    let text = text.map_err(|error| BootIdError::Unreadable { file: file.into(), cause: error.to_string() })?;
    let id = parse_id(&text).ok_or_else(|| BootIdError::Malformed { file: file.into() })?;
    Ok(Boot { id: id.into(), began: began(file) })
}

fn parse_id(text: &str) -> Option<&str> {
    let id = text.trim_start_matches('\u{feff}').trim();
    (!id.is_empty() && id.len() <= LONGEST_ID && id.chars().all(|c| c.is_ascii_graphic())).then_some(id)
}

/// A stand-in for the kernel's file is written at each boot, so its age is the boot's.
fn began(file: &Path) -> Option<Timestamp> {
    if file != Path::new(KERNEL_BOOT_ID) {
        return file.metadata().ok()?.modified().ok()?.try_into().ok();
    }
    let stat = std::fs::read_to_string("/proc/stat").ok()?;
    Timestamp::from_second(stat.lines().find_map(|line| line.strip_prefix("btime "))?.parse().ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_reads_the_same_however_its_file_was_saved() {
        for text in ["a-1", "a-1\n", "a-1\r\n", "\u{feff}a-1\r\n\r\n"] {
            assert_eq!(parse_id(text), Some("a-1"));
        }
        for text in ["", "\n", "a\nb", &"a".repeat(129)] {
            assert_eq!(parse_id(text), None);
        }
    }
}
