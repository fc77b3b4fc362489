//! Nodes, policies and the ledger, in the form in which the decisions read them. Pure.

pub mod balancers;
pub mod calendar;
pub mod clock;
pub mod event_reasons;
pub mod field_error;
pub mod ledger;
pub mod node_marks;
pub mod objects;
pub mod policy;
pub mod quorum;
pub mod reasons;
