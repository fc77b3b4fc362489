//! Flatcar's and Container Linux's update_engine, over the system bus.

use std::time::Duration;

use futures::StreamExt;
use keelson_api::node_agent::Need;

use super::{
    bus::system_bus,
    trigger_output::{TriggerOutput, TriggerResult},
};

const RECONNECT: Duration = Duration::from_secs(2);

/// Last check, progress, operation, new version, size.
type EngineStatus = (i64, f64, String, String, i64);

pub async fn follow(output: TriggerOutput, interval: Duration) {
    loop {
        let Err(error) = listen(&output, interval).await;
        output.send((Need::Unknown, format!("cannot ask update_engine: {error}")));
        tokio::time::sleep(RECONNECT.min(interval)).await;
    }
}

async fn listen(output: &TriggerOutput, interval: Duration) -> zbus::Result<std::convert::Infallible> {
    let bus = system_bus().await?;
    let engine =
        zbus::Proxy::new(&bus, "com.coreos.update1", "/com/coreos/update1", "com.coreos.update1.Manager").await?;
    // Subscribe before asking, or a change between the two is lost. A signal is only a cue to ask again.
    let mut updates = engine.receive_signal("StatusUpdate").await?;
    loop {
        output.send(interpret(&engine.call("GetStatus", &()).await?));
        if let Ok(None) = tokio::time::timeout(interval, updates.next()).await {
            return Err(zbus::Error::Failure("the bus closed the connection".into()));
        }
    }
}

fn interpret((_, _, operation, version, _): &EngineStatus) -> TriggerResult {
    match operation.strip_prefix("UPDATE_STATUS_") {
        Some("UPDATED_NEED_REBOOT") => (Need::Required, format!("update_engine has staged version {version}")),
        Some(_) => (Need::NotRequired, String::new()),
        None => (Need::Unknown, format!("update_engine reports {operation:?}")),
    }
}
