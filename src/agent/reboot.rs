//! Reboots the host. A shutdown cuts connections and kills commands, so only a definite "no" counts as a refusal.

use std::time::Duration;

use zbus::DBusError;

use super::{command::CommandLine, logind};
use crate::api::node_agent::Claim;

const BUS_DEADLINE: Duration = Duration::from_secs(25);
/// A command can fail because the shutdown has begun. If so, the agent is gone before it would say so.
const SHUTDOWN_SHOWS_WITHIN: Duration = Duration::from_secs(2);
/// How a shell passes on that its child got SIGHUP, SIGINT, SIGKILL or SIGTERM.
const KILLED_BY_SIGNAL: [i32; 4] = [129, 130, 137, 143];
const NOT_REFUSALS: [&str; 5] = ["NoReply", "Timeout", "Disconnected", "OperationInProgress", "ShuttingDown"];

/// Honours `DBUS_SYSTEM_BUS_ADDRESS`.
pub async fn system_bus() -> zbus::Result<zbus::Connection> {
    let connect = zbus::connection::Builder::system().method_timeout(BUS_DEADLINE).build();
    tokio::time::timeout(BUS_DEADLINE, connect)
        .await
        .map_err(|_| zbus::Error::Failure("the bus does not answer".into()))?
}

/// Returns the host's refusal, if it gave one. An inhibitor that came after the claim is waited for, up to `patience`.
pub async fn reboot(command: Option<&CommandLine>, is_repeat: bool, patience: Duration) -> Option<String> {
    let began = tokio::time::Instant::now();
    let refusal = loop {
        let refusal = attempt(command).await?;
        if !Claim::blames_inhibitor(&refusal) || began.elapsed() >= patience {
            break refusal;
        }
        tokio::time::sleep(logind::RECHECK).await;
    };
    if is_repeat {
        tracing::warn!("the repeat was refused, but the first attempt may still reboot the host: {refusal}");
        return None;
    }
    Some(refusal)
}

async fn attempt(command: Option<&CommandLine>) -> Option<String> {
    let inhibited = async || {
        let holder = logind::obstacles(command.is_none()).await.inhibited_by?;
        Some(format!("a block inhibitor is held by {holder}"))
    };
    if let Some(refusal) = inhibited().await {
        return Some(refusal);
    }
    let refusal = match command {
        Some(command) => by_command(command).await,
        None => by_logind().await,
    }?;
    inhibited().await.or(Some(refusal))
}

async fn by_command(command: &CommandLine) -> Option<String> {
    let finished = match command.run(false).await {
        Ok(finished) => finished,
        Err(error) => return Some(error),
    };
    finished.status.code().filter(|code| *code != 0 && !KILLED_BY_SIGNAL.contains(code))?;
    tokio::time::sleep(SHUTDOWN_SHOWS_WITHIN).await;
    Some(format!("{command} {finished}"))
}

async fn by_logind() -> Option<String> {
    let bus = match system_bus().await {
        Ok(bus) => bus,
        Err(error) => return Some(format!("cannot reach the system bus: {error}; check its mount")),
    };
    let error = logind::call(&bus, "Reboot", Some(false)).await.err()?;
    let refusal = as_refusal(&error).map(|refusal| format!("logind answered {refusal}"));
    if refusal.is_none() {
        tracing::warn!("logind gave no clear answer, so the host may be going down: {error}");
    }
    refusal
}

/// `None` unless the other side answered.
pub fn error_name(error: &zbus::Error) -> Option<String> {
    match error {
        zbus::Error::MethodError(name, ..) => Some(name.to_string()),
        zbus::Error::FDO(error) if !matches!(**error, zbus::fdo::Error::ZBus(_)) => Some(error.name().to_string()),
        _ => None,
    }
}

pub fn as_refusal(error: &zbus::Error) -> Option<String> {
    let name = error_name(error)?;
    (!NOT_REFUSALS.iter().any(|word| name.ends_with(word))).then(|| error.to_string())
}

#[cfg(test)]
mod tests {
    use zbus::fdo;

    use super::*;

    #[test]
    fn only_an_answer_from_the_other_side_is_a_refusal() {
        let answered = |error| as_refusal(&zbus::Error::FDO(Box::new(error)));
        assert!(answered(fdo::Error::AccessDenied("inhibited".into())).unwrap().ends_with("AccessDenied: inhibited"));
        assert!(answered(fdo::Error::ServiceUnknown("no logind".into())).is_some());
        assert_eq!(answered(fdo::Error::NoReply("gone".into())), None);
        assert_eq!(as_refusal(&std::io::Error::from(std::io::ErrorKind::BrokenPipe).into()), None);
    }
}
