//! Whatever switches a machine. Each way of doing so is one field of a NodePower's spec, and one implementation here.

use keelson_api::node_power::PowerState;

use super::uuid::MachineUuid;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Machine {
    pub uuid: Option<MachineUuid>,
    /// `Off` only if the machine's own controller says exactly that.
    pub state: PowerState,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reset {
    ForceOff,
    On,
}

/// It goes into statuses and Events, so it never holds a credential, nor any text that a server sent.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct PowerError {
    pub reason: PowerReason,
    pub message: String,
}

/// Why a NodePower is not Ready.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
pub enum PowerReason {
    InvalidSpec,
    InvalidSecret,
    NodeNotFound,
    Unreachable,
    Unauthorized,
    Unsupported,
    UuidMismatch,
}

impl PowerReason {
    pub fn because(self, message: impl Into<String>) -> PowerError {
        PowerError { reason: self, message: message.into() }
    }
}

pub trait PowerExecutor {
    /// Asks now, and answers from no cache. The UUID helps to find the machine; the caller checks that it is the one.
    async fn read(&mut self, uuid: MachineUuid) -> Result<Machine, PowerError>;

    /// For the machine that was last read. Neither result says what its power is.
    async fn reset(&mut self, reset: Reset) -> Result<(), PowerError>;
}
