//! Why a run could not do all that it was asked.

/// A webhook's refusal can be of any length.
const LONGEST_MESSAGE: usize = 2048;

#[derive(Clone, Debug, PartialEq)]
pub struct ApplyProblem {
    pub message: String,
    pub cause: ProblemCause,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProblemCause {
    /// The manifests are wrong whatever the cluster does, so trying again is pointless.
    Input,
    Cluster,
    /// The run would hold more than it may.
    TooLarge,
    /// Another run wrote the inventory first, so this one has written nothing.
    Conflict,
}

impl ApplyProblem {
    pub fn new(cause: ProblemCause, message: impl std::fmt::Display) -> Self {
        Self { message: crate::text::clip(&message.to_string(), LONGEST_MESSAGE), cause }
    }

    pub fn input(message: impl std::fmt::Display) -> Self {
        Self::new(ProblemCause::Input, message)
    }

    pub fn conflict() -> Self {
        Self::new(ProblemCause::Conflict, "the set was changed by someone else during this run; run it again")
    }

    pub fn cluster(message: impl std::fmt::Display) -> Self {
        Self::new(ProblemCause::Cluster, message)
    }
}
