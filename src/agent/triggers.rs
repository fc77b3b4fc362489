//! The checks of whether the host needs a reboot. Each answers yes, no or unknown, and an error is never a no.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
    time::Duration,
};

use keelson_api::node_agent::{Need, TriggerAnswer};
use notify::{RecommendedWatcher, RecursiveMode, Watcher};
use tokio::{sync::watch, task::JoinSet};

use super::{
    boot::KERNEL_BOOT_ID,
    command::{CommandLine, FinishedCommand, LONGEST_CHECK},
    trigger_output::{TriggerOutput, TriggerResult},
    update_engine,
};
use crate::{cluster::cache::ChangeSignal, text::clip};

pub struct TriggerOptions {
    pub sentinel: Option<PathBuf>,
    pub command: Option<CommandLine>,
    pub update_engine: bool,
    /// How often a command runs, and a watched source is checked all the same.
    pub interval: Duration,
}

/// Dropping it stops them.
pub struct Triggers {
    sentinel: Option<PathBuf>,
    background: Vec<(&'static str, watch::Receiver<Option<TriggerResult>>)>,
    _tasks: JoinSet<()>,
    _files: Option<RecommendedWatcher>,
}

impl Triggers {
    pub fn start(options: &TriggerOptions, boot_id_file: &Path, signal: &ChangeSignal) -> Self {
        let (mut tasks, mut background, interval) = (JoinSet::new(), Vec::new(), options.interval);
        let mut add_output = |name| {
            let (output, receiver) = TriggerOutput::channel(signal);
            background.push((name, receiver));
            output
        };
        if let Some(command) = options.command.clone().map(CommandLine::with_strict_negation) {
            let output = add_output("sentinel-command");
            tasks.spawn(async move {
                loop {
                    output.send(check_command(&command).await);
                    tokio::time::sleep(interval).await;
                }
            });
        }
        if options.update_engine {
            tasks.spawn(update_engine::follow(add_output("update-engine"), interval));
        }
        let stand_in = Some(boot_id_file).filter(|file| *file != Path::new(KERNEL_BOOT_ID));
        let files: Vec<_> = options.sentinel.as_deref().into_iter().chain(stand_in).collect();
        Self { sentinel: options.sentinel.clone(), background, _tasks: tasks, _files: watch_files(&files, signal) }
    }

    /// `None` until each has answered once.
    pub fn answers(&self) -> Option<Vec<TriggerAnswer>> {
        let sentinel = self.sentinel.iter().map(|path| Some(("sentinel", check_sentinel(path))));
        let background = self.background.iter().map(|(name, receiver)| Some((*name, receiver.borrow().clone()?)));
        let named = |(name, (need, message)): (&str, TriggerResult)| TriggerAnswer {
            name: name.into(),
            need,
            message: clip(&message, 512),
        };
        sentinel.chain(background).map(|answer| answer.map(named)).collect()
    }
}

fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Watches the folders, since the files may not exist yet. Without a watch the slow re-check still finds them.
fn watch_files(files: &[&Path], signal: &ChangeSignal) -> Option<RecommendedWatcher> {
    let names: Vec<_> = files.iter().filter_map(|file| Some(file.file_name()?.to_owned())).collect();
    if names.is_empty() {
        return None;
    }
    let signal = signal.clone();
    let on_event = move |event: notify::Result<notify::Event>| {
        let concerns_us = |path: &PathBuf| names.iter().any(|name| path.ends_with(name));
        if event
            .is_ok_and(|event| event.need_rescan() || (!event.kind.is_access() && event.paths.iter().any(concerns_us)))
        {
            signal.send_replace(());
        }
    };
    let log_error = |error: &notify::Error| {
        tracing::warn!("cannot watch for files, so they are only checked at intervals: {error}")
    };
    let mut watcher = notify::recommended_watcher(on_event).inspect_err(log_error).ok()?;
    for file in files {
        let _ = watcher.watch(folder_of(file), RecursiveMode::NonRecursive).inspect_err(log_error);
    }
    Some(watcher)
}

fn check_sentinel(path: &Path) -> TriggerResult {
    let folder = folder_of(path);
    match path.symlink_metadata() {
        Ok(_) => (Need::Required, format!("{} exists", path.display())),
        Err(error) if error.kind() != ErrorKind::NotFound => {
            (Need::Unknown, format!("cannot read {}: {error}", path.display()))
        }
        Err(_) if folder.is_dir() => (Need::NotRequired, String::new()),
        Err(_) => (
            Need::Unknown,
            format!("{} does not exist; mount the host's folder there, or correct --sentinel", folder.display()),
        ),
    }
}

async fn check_command(command: &CommandLine) -> TriggerResult {
    match tokio::time::timeout(LONGEST_CHECK, command.run(true)).await {
        Ok(Ok(finished)) => interpret(command, &finished),
        Ok(Err(error)) => (Need::Unknown, error.to_string()),
        Err(_) => (Need::Unknown, format!("{command} did not end in {}s", LONGEST_CHECK.as_secs())),
    }
}

fn interpret(command: &CommandLine, finished: &FinishedCommand) -> TriggerResult {
    // `sh -c '! missing-tool'` exits 0. Only the shell's error message distinguishes it from a real yes.
    let stderr = finished.stderr.to_lowercase();
    let could_not_run = ["not found", "no such file", "permission denied"].iter().any(|sign| stderr.contains(sign));
    match finished.status.code() {
        Some(0) if !could_not_run => (Need::Required, format!("{command} exited 0")),
        Some(1) if !could_not_run => (Need::NotRequired, String::new()),
        _ => {
            (Need::Unknown, format!("{command} {finished}; it must exit 0 for yes or 1 for no, and find what it runs"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_clean_zero_or_one_is_an_answer() {
        let cases = [
            ("true", Need::Required),
            ("false", Need::NotRequired),
            ("sh -c 'exit 2'", Need::Unknown),
            ("sh -c 'kill -9 $$'", Need::Unknown),
            ("keelson-no-such-tool", Need::Unknown),
            ("sh -c '! keelson-no-such-tool'", Need::Unknown),
        ];
        for (command, need) in cases {
            assert_eq!(check_command(&command.parse().unwrap()).await.0, need, "{command}");
        }
    }

    #[tokio::test]
    async fn a_negated_tool_says_yes_only_when_it_ran_and_dnf_only_in_its_own_words() {
        let cases = [
            ("true", Need::NotRequired),
            ("false", Need::Required),
            ("keelson-no-such-tool", Need::Unknown),
            ("true needs-restarting", Need::NotRequired),
            ("false needs-restarting", Need::Unknown),
            ("false needs-restarting -r >/dev/null 2>&1", Need::Unknown),
            (r#"ls needs-restarting "Reboot is required""#, Need::Required),
        ];
        for (tool, need) in cases {
            let command: CommandLine = format!("/bin/sh -c '! {tool}'").parse().unwrap();
            assert_eq!(check_command(&command.with_strict_negation()).await.0, need, "{tool}");
        }
    }

    #[test]
    fn a_sentinel_that_cannot_be_checked_is_not_absent() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        assert_eq!(check_sentinel(&root.join("Cargo.toml")).0, Need::Required);
        assert_eq!(check_sentinel(&root.join("absent")).0, Need::NotRequired);
        assert_eq!(check_sentinel(&root.join("absent/reboot-required")).0, Need::Unknown);
        assert_eq!(check_sentinel(&root.join("Cargo.toml/reboot-required")).0, Need::Unknown);
    }
}
