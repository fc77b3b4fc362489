//! What is known of one machine at one moment. Pure.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use keelson_api::{NodeAgent, NodePower, node_power::PowerState};

use super::{
    executor::{Machine, PowerError, PowerReason},
    node::PowerNode,
    uuid::MachineUuid,
};
use crate::{cluster::meta::Meta, disruption::pod::Pod, text::some_of};

#[derive(Clone)]
pub struct PowerView {
    pub power: Arc<NodePower>,
    pub agent: Option<Arc<NodeAgent>>,
    pub node: Option<Arc<PowerNode>>,
    /// The other nodes that have the Node's UUID.
    pub nodes_with_same_uuid: Vec<String>,
    /// Read only in the stage `Off`.
    pub pods: Vec<Arc<Pod>>,
    /// Attached, and of no pod that stays. Read only in the stage `Detaching`.
    pub volumes: Vec<String>,
    /// Read after all of the above.
    pub machine: Result<Machine, PowerError>,
    /// The last reset has had its time to work.
    pub may_reset: bool,
    /// Since any process can last have sent a reset.
    pub since_last_reset: Duration,
    pub reset_error: Option<PowerError>,
    /// Why the API server has refused the taint, or a pod's deletion.
    pub write_error: Option<String>,
    pub now: Timestamp,
}

impl PowerView {
    /// The machine that is meant. A cycle keeps to the one that it began with.
    pub fn uuid(&self) -> Result<MachineUuid, PowerError> {
        let name = self.power.name();
        let of_cycle = self.power.cycle().filter(|cycle| !cycle.stage.is_finished() || self.node.is_none());
        if let Some(uuid) = of_cycle.and_then(|cycle| MachineUuid::parse(&cycle.system_uuid)) {
            return Ok(uuid);
        }
        let absent = || PowerReason::NodeNotFound.because(format!("there is no Node {name}; name it after its Node"));
        let uuid = self.node.as_ref().ok_or_else(absent)?.status.uuid.ok_or_else(|| {
            let message =
                format!("Node {name} reports no system UUID that identifies a machine; set one in its firmware");
            PowerReason::UuidMismatch.because(message)
        })?;
        match self.nodes_with_same_uuid.is_empty() {
            true => Ok(uuid),
            false => Err(PowerReason::UuidMismatch.because(format!(
                "Node {name} shares its system UUID with {}; delete a stale Node, or give each machine its own",
                some_of(&self.nodes_with_same_uuid)
            ))),
        }
    }

    /// The power of the machine that is meant, and of no other.
    pub fn state(&self) -> Result<PowerState, PowerError> {
        let (uuid, machine) = (self.uuid()?, self.machine.clone()?);
        let found = machine.uuid.map_or("no UUID that identifies it".into(), |found| format!("the UUID {found}"));
        (machine.uuid == Some(uuid)).then_some(machine.state).ok_or_else(|| {
            let name = self.power.name();
            PowerReason::UuidMismatch
                .because(format!("the machine at that address has {found}, but {name} has {uuid}; correct the address"))
        })
    }
}
