//! Child processes that cannot outlive whoever started them, even if that one is killed.

use std::{
    fs,
    net::Ipv4Addr,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

use anyhow::{Context, Result, ensure};
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use tokio::net::TcpSocket;

/// Runs a command to its end, and returns what it printed.
pub fn output_of(command: &mut Command) -> Result<String> {
    let output =
        command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// From below the range that the kernel hands to clients, so that none of them takes it before its server starts.
pub fn free_port() -> u16 {
    static TRIED: AtomicUsize = AtomicUsize::new(0);
    let candidate =
        || 10_000 + ((std::process::id() as usize * 997 + TRIED.fetch_add(1, Ordering::Relaxed)) % 20_000) as u16;
    std::iter::repeat_with(candidate).take(20_000).find(|port| can_bind(*port)).expect("a free port")
}

/// A child that is being started has a copy of the socket. With `SO_REUSEADDR`, which servers set too, that copy keeps
/// nobody from the port unless it listens.
fn can_bind(port: u16) -> bool {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind((Ipv4Addr::LOCALHOST, port).into()).is_ok()
}

/// A scratch folder and a process group. Two shells wait for our end of their pipes to close, and then remove both.
pub struct ProcessGroup {
    folder: PathBuf,
    killer: Child,
    sweeper: Child,
    cleaners: Vec<Child>,
    logs: AtomicUsize,
}

fn shell_on_close(script: &str, folder: &Path) -> std::io::Result<Child> {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("read -r _; {script}")]).arg(folder).process_group(0);
    shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
}

impl ProcessGroup {
    pub fn new() -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("keelson-").tempdir()?.keep();
        let on_close = |script| shell_on_close(script, &folder);
        let (killer, sweeper) = (on_close("kill -s KILL 0")?, on_close("sleep 1; rm -rf \"$0\"")?);
        Ok(Self { folder, killer, sweeper, cleaners: Vec::new(), logs: AtomicUsize::new(0) })
    }

    /// Runs a shell script when the processes ends, however it does.
    pub fn on_close(&mut self, script: &str) -> Result<()> {
        self.cleaners.push(shell_on_close(script, &self.folder)?);
        Ok(())
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn spawn(&self, name: &str, command: &mut Command) -> Result<Process> {
        let log = self.folder.join(format!("{:03}-{name}.log", self.logs.fetch_add(1, Ordering::Relaxed)));
        let file = fs::File::create(&log)?;
        command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).process_group(self.killer.id() as i32);
        let child = command.spawn().with_context(|| format!("cannot start {:?}", command.get_program()))?;
        Ok(Process { child: Mutex::new(child), log })
    }

    /// The end of every log, for a failed test.
    pub fn log_tails(&self) -> String {
        let mut logs: Vec<_> =
            fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        logs.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
        logs.sort();
        let tail = |path: &PathBuf| {
            let text = fs::read_to_string(path).unwrap_or_default();
            let lines: Vec<_> = text.lines().collect();
            format!("--- {}\n{}\n", path.display(), lines[lines.len().saturating_sub(25)..].join("\n"))
        };
        logs.iter().map(tail).collect()
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // `wait` closes the shell's input first.
        let _ = self.killer.wait();
        self.cleaners.iter_mut().for_each(|cleaner| drop(cleaner.wait()));
        let _ = self.sweeper.kill();
        let _ = self.sweeper.wait();
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// Killed when dropped.
pub struct Process {
    child: Mutex<Child>,
    log: PathBuf,
}

impl Process {
    pub fn id(&self) -> u32 {
        self.child.lock().unwrap().id()
    }

    pub fn signal(&self, signal: Signal) {
        // Once it has been waited for, its id may be someone else's.
        if self.exit_status().is_none() {
            kill_process(Pid::from_raw(self.id() as i32).unwrap(), signal).unwrap();
        }
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().unwrap().try_wait().unwrap()
    }

    pub async fn exited(&self) -> ExitStatus {
        crate::wait::until("the process to end", async || self.exit_status()).await
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into()
    }

    pub async fn logged(&self, text: &str) {
        crate::wait::until(&format!("{text:?} in {}", self.log.display()), async || self.log().contains(text)).await;
    }

    /// User and system time so far, in seconds. Linux counts it in hundredths.
    pub fn cpu_time(&self) -> f64 {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.id())).unwrap();
        stat.split_whitespace().skip(13).take(2).map(|ticks| ticks.parse::<f64>().unwrap() / 100.0).sum()
    }

    /// A line of `/proc/PID/status`, such as `VmRSS`, in MiB.
    pub fn memory(&self, field: &str) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let child = self.child.get_mut().unwrap_or_else(std::sync::PoisonError::into_inner);
        let _ = child.kill();
        let _ = child.wait();
    }
}

/// Starts processes until it is dropped, as other tests do. Each has a copy of every socket of ours until its `exec`.
#[cfg(test)]
pub(crate) fn keep_spawning() -> impl Sized {
    let (spawned, spawns) = std::sync::mpsc::channel();
    std::thread::spawn(move || while output_of(&mut Command::new("true")).is_ok() && spawned.send(()).is_ok() {});
    spawns.recv().expect("a first process");
    spawns
}

#[test]
fn trying_a_port_leaves_it_free_while_processes_start() {
    let (_spawning, port) = (keep_spawning(), free_port());
    assert_eq!((0..20_000).filter(|_| !can_bind(port)).count(), 0);
    assert!(std::net::TcpListener::bind(("127.0.0.1", port)).is_ok());
}

#[test]
fn a_port_with_a_server_is_not_free() {
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    assert!(!can_bind(server.local_addr().unwrap().port()));
}
