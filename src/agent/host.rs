//! Runs a command on the host, as a transient systemd unit, so that the agent's pod needs no privilege for it.

use std::{
    os::{fd::OwnedFd, unix::process::ExitStatusExt},
    process::ExitStatus,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use tokio::{io::AsyncReadExt, net::unix::pipe};
use zbus::{Connection, Fd, OwnedVariant, Variant};

use super::bus::{as_refusal, is_named, system_bus};
use crate::cluster::random_id;

const SYSTEMD: &str = "org.freedesktop.systemd1";
const LONGEST_POLL: Duration = Duration::from_millis(500);
/// `CLD_EXITED`. Any other code means that a signal ended it.
const EXITED: i32 = 1;
/// The status with which systemd says that it could not execute the program.
const CANNOT_EXECUTE: i32 = 203;
/// Finds a program by its name, which systemd does only from version 247.
const ENV: &str = "/usr/bin/env";
const NOT_FOUND: i32 = 127;
/// As if by SIGKILL: how it ended is not known, which is what a shutdown looks like.
const LOST: i32 = 9;

/// Set once the bus has refused a descriptor, as SELinux makes dbus-broker do.
static TAKES_NO_DESCRIPTOR: AtomicBool = AtomicBool::new(false);

#[derive(Debug, thiserror::Error)]
pub enum HostCommandError {
    #[error("cannot reach the system bus: {0}; check its mount")]
    Bus(zbus::Error),
    #[error("cannot create a pipe: {0}")]
    Pipe(std::io::Error),
    #[error("systemd answered {0}")]
    Refused(String),
    #[error("the host has no such program; give its absolute path")]
    NoSuchProgram,
}

/// How it ended, and up to `kept` bytes of its standard error. An error means that it did not start.
pub async fn run(
    words: &[String],
    limit: Option<Duration>,
    kept: u64,
) -> Result<(ExitStatus, Vec<u8>), HostCommandError> {
    let connect = async || system_bus().await.map_err(HostCommandError::Bus);
    let (writer, mut reader) = pipe::pipe().map_err(HostCommandError::Pipe)?;
    let writer = writer.into_blocking_fd().map_err(HostCommandError::Pipe)?;
    let writer = (!TAKES_NO_DESCRIPTOR.load(Ordering::Relaxed)).then_some(writer);
    let (unit, has_descriptor, mut bus) = (format!("keelson{}", random_id()), writer.is_some(), connect().await?);
    let mut started = start(&bus, &unit, words, limit, writer).await;
    // The bus may refuse by hanging up. The unit's name keeps the command from running twice.
    if started.is_err() && has_descriptor {
        let Ok(again) = connect().await else { return Ok((ExitStatus::from_raw(LOST), Vec::new())) };
        (started, bus) = (start(&again, &unit, words, limit, None).await, again);
        TAKES_NO_DESCRIPTOR.store(started.is_ok(), Ordering::Relaxed);
    }
    if let Some(refusal) = started.err().filter(|error| !is_named(error, "UnitExists")).as_ref().and_then(as_refusal) {
        return Err(HostCommandError::Refused(refusal));
    }

    let mut stderr = Vec::new();
    let read = async {
        let _ = (&mut reader).take(kept).read_to_end(&mut stderr).await;
        let _ = tokio::io::copy(&mut reader, &mut tokio::io::sink()).await;
        std::future::pending().await
    };
    let end = tokio::select! {
        biased;
        never = read => never,
        end = await_end(&bus, &unit) => end,
    };
    match end {
        Some((EXITED, code)) if code == CANNOT_EXECUTE || (code == NOT_FOUND && stderr.starts_with(ENV.as_bytes())) => {
            Err(HostCommandError::NoSuchProgram)
        }
        Some((EXITED, code)) => Ok((ExitStatus::from_raw(code << 8), stderr)),
        Some((_, signal)) => Ok((ExitStatus::from_raw(signal), stderr)),
        None => Ok((ExitStatus::from_raw(LOST), stderr)),
    }
}

async fn start(
    bus: &Connection,
    unit: &str,
    words: &[String],
    limit: Option<Duration>,
    stderr: Option<OwnedFd>,
) -> zbus::Result<()> {
    let finder = (!words[0].starts_with('/')).then_some(ENV);
    let program = finder.unwrap_or(&words[0]).to_owned();
    // systemd would expand `$NAME`.
    let arguments: Vec<_> =
        finder.into_iter().chain(words.iter().map(String::as_str)).map(|word| word.replace('$', "$$")).collect();
    // Otherwise systemd would skip a program that is missing, and say that it exited 0.
    let ignores_failure = false;
    let mut properties = vec![
        ("Description", Variant::from("A command of Keelson's agent")),
        ("Type", Variant::from("oneshot")),
        ("ExecStart", Variant::from(vec![(program, arguments, ignores_failure)])),
        ("TimeoutStartUSec", Variant::from(limit.map_or(u64::MAX, |limit| limit.as_micros() as u64))),
        ("StandardOutput", Variant::from("null")),
        // The unit stays for as long as this connection does, and no longer.
        ("AddRef", Variant::from(true)),
        ("CollectMode", Variant::from("inactive-or-failed")),
    ];
    properties.push(match stderr {
        Some(pipe) => ("StandardErrorFileDescriptor", Variant::from(Fd::from(pipe))),
        None => ("StandardError", Variant::from("journal")),
    });
    let body = (format!("{unit}.service"), "fail", properties, Vec::<(&str, Vec<(&str, Variant)>)>::new());
    let (path, manager) = ("/org/freedesktop/systemd1", Some("org.freedesktop.systemd1.Manager"));
    bus.call_method(Some(SYSTEMD), path, manager, "StartTransientUnit", &body).await.map(drop)
}

/// `ExecMainCode` and `ExecMainStatus`, or `None` if systemd stops answering.
async fn await_end(bus: &Connection, unit: &str) -> Option<(i32, i32)> {
    let path = format!("/org/freedesktop/systemd1/unit/{unit}_2eservice");
    let property = async |name: &str| {
        let (interface, body) = (Some("org.freedesktop.DBus.Properties"), ("org.freedesktop.systemd1.Service", name));
        let answer = bus.call_method(Some(SYSTEMD), path.as_str(), interface, "Get", &body).await.ok()?;
        i32::try_from(answer.body().deserialize::<OwnedVariant>().ok()?).ok()
    };
    let mut pause = Duration::from_millis(20);
    loop {
        tokio::time::sleep(pause).await;
        match property("ExecMainCode").await? {
            0 => pause = (pause * 2).min(LONGEST_POLL),
            code => return Some((code, property("ExecMainStatus").await?)),
        }
    }
}
