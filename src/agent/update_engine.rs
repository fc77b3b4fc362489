//! Flatcar's and Container Linux's update_engine, over the system bus.

use std::time::Duration;

use futures::StreamExt;

use super::{
    reboot::system_bus,
    triggers::{Answer, Voice},
};
use crate::api::node_agent::Need;

const RECONNECT: Duration = Duration::from_secs(2);

/// Last check, progress, operation, new version, size.
type Status = (i64, f64, String, String, i64);

pub async fn follow(voice: Voice, interval: Duration) {
    loop {
        let Err(error) = listen(&voice, interval).await;
        voice.say((Need::Unknown, format!("cannot ask update_engine: {error}")));
        tokio::time::sleep(RECONNECT.min(interval)).await;
    }
}

async fn listen(voice: &Voice, interval: Duration) -> zbus::Result<std::convert::Infallible> {
    let bus = system_bus().await?;
    let engine =
        zbus::Proxy::new(&bus, "com.coreos.update1", "/com/coreos/update1", "com.coreos.update1.Manager").await?;
    // Subscribe before asking, or a change between the two is lost. A signal is only a cue to ask again.
    let mut updates = engine.receive_signal("StatusUpdate").await?;
    loop {
        voice.say(interpret(&engine.call("GetStatus", &()).await?));
        if let Ok(None) = tokio::time::timeout(interval, updates.next()).await {
            return Err(zbus::Error::Failure("the bus closed the connection".into()));
        }
    }
}

fn interpret((_, _, operation, version, _): &Status) -> Answer {
    match operation.strip_prefix("UPDATE_STATUS_") {
        Some("UPDATED_NEED_REBOOT") => (Need::Required, format!("update_engine has staged version {version}")),
        Some(_) => (Need::NotRequired, String::new()),
        None => (Need::Unknown, format!("update_engine reports {operation:?}")),
    }
}
