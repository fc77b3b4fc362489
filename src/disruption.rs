//! Takes one pod off its node: by the eviction API, or by a surge, which starts the pod's replacement first.
//!
//! It knows nothing of turns or of Keelson's custom resources. [`eviction`] and [`surge`] decide, and [`writes`] calls.

pub mod attachment;
pub mod constraint_reader;
pub mod constraints;
pub mod deployment;
pub mod eviction;
pub mod out_of_service;
pub mod owner_kind;
pub mod pdb;
pub mod pdb_message;
pub mod placement;
pub mod pod;
pub mod surge;
pub mod veto;
pub mod workload;
pub mod workload_reader;
pub mod writes;
