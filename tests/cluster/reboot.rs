//! Drains and reboots: the controller, the agent and their commands.

mod agent;
mod balancers;
mod budget;
mod cleanup;
mod doctor;
mod drain;
mod explore;
mod failed_surge;
mod fence;
mod gates;
mod hosts;
mod migrate;
mod node_checks;
mod notifications;
mod order_once;
mod other_writers;
mod plan;
mod policy;
mod queue;
mod quorum;
mod recovery;
mod roll;
mod surge;
