//! Reboots the host. A shutdown cuts connections and kills commands, so only a definite "no" counts as a refusal.

use std::time::Duration;

use keelson_api::node_agent::Claim;

use super::{
    bus::{as_refusal, system_bus},
    command::CommandLine,
    logind,
};

/// A command can fail because the shutdown has begun. If so, the agent is gone before it would say so.
const SHUTDOWN_SHOWS_WITHIN: Duration = Duration::from_secs(2);
/// How a shell passes on that its child got SIGHUP, SIGINT, SIGKILL or SIGTERM.
const KILLED_BY_SIGNAL: [i32; 4] = [129, 130, 137, 143];

/// Returns the host's refusal, if it gave one. An inhibitor that came after the claim is waited for, up to `inhibitor_wait`.
pub async fn reboot(command: Option<&CommandLine>, is_repeat: bool, inhibitor_wait: Duration) -> Option<String> {
    let began = tokio::time::Instant::now();
    let refusal = loop {
        let refusal = attempt(command).await?;
        if !Claim::blames_inhibitor(&refusal) || began.elapsed() >= inhibitor_wait {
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
        Err(error) => return Some(error.to_string()),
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
