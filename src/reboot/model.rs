//! Nodes, policies and the ledger, in the form in which the decisions read them. Pure.

pub mod balancers;
pub mod calendar;
pub mod clock;
pub mod event_reasons;
pub mod field_error;
pub mod job;
pub mod ledger;
pub mod maintenance;
pub mod node_marks;
pub mod objects;
pub mod policy;
pub mod quorum;
pub mod reasons;
pub mod record;
pub mod repair;
pub mod spec_errors;
pub mod templates;
pub mod upgrade;
pub mod verify;
