//! How a trigger that runs in the background hands its answer to the agent.

use keelson_api::node_agent::Need;
use tokio::sync::watch;

use crate::cluster::cache::ChangeSignal;

/// Whether a reboot is needed, and the message that says why.
pub type TriggerResult = (Need, String);

pub struct TriggerOutput {
    answer: watch::Sender<Option<TriggerResult>>,
    signal: ChangeSignal,
}

impl TriggerOutput {
    /// The receiver holds `None` until the first answer.
    pub fn channel(signal: &ChangeSignal) -> (Self, watch::Receiver<Option<TriggerResult>>) {
        let (answer, receiver) = watch::channel(None);
        (Self { answer, signal: signal.clone() }, receiver)
    }

    pub fn send(&self, answer: TriggerResult) {
        self.answer.send_replace(Some(answer));
        self.signal.send_replace(());
    }
}
