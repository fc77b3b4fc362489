//! Commands given as flags. They are split into words as a shell would split them, but no shell runs them.

use std::{
    fmt,
    process::{ExitStatus, Stdio},
    str::FromStr,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncReadExt;

use super::host::{self, HostCommandError};
use crate::text::{clip, one_line};

pub const LONGEST_CHECK: Duration = Duration::from_secs(60);
const OUTPUT_KEPT: u64 = 4096;
const SHELL_WORDS: [&str; 9] = ["!", "&", "&&", "|", "||", ";", "<", ">", ">>"];

#[derive(Clone, Debug)]
pub struct CommandLine {
    program: String,
    arguments: Vec<String>,
    is_on_host: bool,
    /// As it was given.
    shown: String,
}

#[derive(Debug, thiserror::Error)]
pub enum CommandLineError {
    #[error("it is empty")]
    Empty,
    #[error("it has an unclosed quote")]
    UnclosedQuote,
    #[error("no shell runs it, so {0:?} would mean nothing; write it as sh -c '...'")]
    ShellOperator(String),
}

#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error("cannot run {command}: {source}")]
    Spawn { command: String, source: std::io::Error },
    #[error("cannot wait for {command}: {source}")]
    Wait { command: String, source: std::io::Error },
    #[error("cannot run {command} on the host: {source}")]
    OnHost { command: String, source: HostCommandError },
}

impl FromStr for CommandLine {
    type Err = CommandLineError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut words = shlex::split(text).ok_or(CommandLineError::UnclosedQuote)?;
        // Quoted, such a word is an argument. Bare, it would silently become one.
        let is_operator =
            |word: &&String| SHELL_WORDS.contains(&word.as_str()) && text.split_whitespace().any(|raw| raw == *word);
        if let Some(operator) = words.iter().find(is_operator) {
            return Err(CommandLineError::ShellOperator(operator.clone()));
        }
        if words.is_empty() {
            return Err(CommandLineError::Empty);
        }
        let shown = clip(&shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default(), 160);
        Ok(Self { program: words.remove(0), arguments: words, is_on_host: false, shown })
    }
}

impl fmt::Display for CommandLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`", self.shown)
    }
}

pub struct FinishedCommand {
    pub status: ExitStatus,
    pub stderr: String,
}

impl fmt::Display for FinishedCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ended with {}", self.status)?;
        if self.stderr.is_empty() { Ok(()) } else { write!(f, ": {}", clip(&self.stderr, 256)) }
    }
}

/// Kills a command's whole process group when dropped.
struct KillOnDrop(Option<Pid>);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        if let Some(group) = self.0 {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

fn without_silencing(mut command: &str) -> &str {
    const REDIRECTIONS: [&str; 6] = ["2>&1", "/dev/null", "&>", "2>", "1>", ">"];
    while let Some(shorter) = REDIRECTIONS.iter().find_map(|end| command.trim_end().strip_suffix(end)) {
        command = shorter;
    }
    command
}

impl CommandLine {
    pub fn on_host(self, is_on_host: bool) -> Self {
        Self { is_on_host, ..self }
    }

    /// For a check of the form `sh -c '! TOOL'`, in which the shell would turn every error into a yes.
    pub fn with_strict_negation(mut self) -> Self {
        if let [flag, script] = &mut self.arguments[..]
            && (flag == "-c" && self.program.ends_with("sh"))
            && let Some(tool) = script.trim().strip_prefix("! ").map(without_silencing)
            && !tool.contains(|c| ";&|<>#\n".contains(c))
        {
            *script = match tool.contains("needs-restarting") {
                // dnf exits 1 both for "reboot" and for any error, so only its output distinguishes them.
                true => format!(
                    r#"out=$(LC_ALL=C {tool} 2>&1) && exit 1; case $out in *"Reboot is required"*) exit 0;; esac; echo "$out" >&2; exit 2"#
                ),
                false => format!("{tool}; code=$?; [ $code = 0 ] && exit 1; [ $code -lt 126 ] || exit $code"),
            };
        }
        self
    }

    /// If `kill_on_drop`, dropping the future kills the command. An error means that it did not start.
    pub async fn run(&self, kill_on_drop: bool) -> Result<FinishedCommand, CommandError> {
        if !self.is_on_host {
            return self.run_here(kill_on_drop).await;
        }
        let words = [std::slice::from_ref(&self.program), &self.arguments].concat();
        let ended = host::run(&words, kill_on_drop.then_some(LONGEST_CHECK), OUTPUT_KEPT).await;
        let (status, stderr) = ended.map_err(|source| CommandError::OnHost { command: self.to_string(), source })?;
        Ok(FinishedCommand { status, stderr: one_line(&String::from_utf8_lossy(&stderr)) })
    }

    async fn run_here(&self, kill_on_drop: bool) -> Result<FinishedCommand, CommandError> {
        let mut command = tokio::process::Command::new(&self.program);
        command.args(&self.arguments).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        if kill_on_drop {
            command.process_group(0);
        }
        let mut child = command.spawn().map_err(|source| CommandError::Spawn { command: self.to_string(), source })?;
        let mut guard = KillOnDrop(child.id().filter(|_| kill_on_drop).and_then(|id| Pid::from_raw(id as i32)));

        let (pipe, mut stderr) = (child.stderr.take(), Vec::new());
        let read = async {
            if let Some(mut pipe) = pipe {
                let _ = (&mut pipe).take(OUTPUT_KEPT).read_to_end(&mut stderr).await;
                let _ = tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await;
            }
        };
        let status = {
            let mut read = std::pin::pin!(futures::FutureExt::fuse(read));
            let status = loop {
                tokio::select! {
                    status = child.wait() => break status,
                    () = &mut read => {}
                }
            };
            // Something that it left running may hold the pipe open.
            if !futures::future::FusedFuture::is_terminated(&*read) {
                let _ = tokio::time::timeout(Duration::from_millis(200), read).await;
            }
            status
        };
        guard.0 = None;
        let status = status.map_err(|source| CommandError::Wait { command: self.to_string(), source })?;
        Ok(FinishedCommand { status, stderr: one_line(&String::from_utf8_lossy(&stderr)) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shell_syntax_is_refused_unless_quoted() {
        for bad in ["! needs-restarting -r", "sync && reboot", "echo 'x", " "] {
            assert!(bad.parse::<CommandLine>().is_err(), "{bad}");
        }
        let wrapped: CommandLine = "sh -c 'sync && reboot' '$HOME'".parse().unwrap();
        assert_eq!(wrapped.arguments, ["-c", "sync && reboot", "$HOME"]);
    }

    #[tokio::test]
    async fn endless_output_is_cut_and_does_not_block_the_command() {
        let noisy: CommandLine = "sh -c 'head -c 1000000 /dev/zero | tr \"\\0\" x >&2; exit 3'".parse().unwrap();
        let finished = noisy.run(true).await.unwrap();
        assert_eq!((finished.status.code(), finished.stderr.len()), (Some(3), OUTPUT_KEPT as usize));
    }
}
