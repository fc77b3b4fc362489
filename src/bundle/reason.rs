//! The reasons of a Bundle's conditions and Events. Users match on their text, so it must never change.

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
pub enum BundleReason {
    // The Ready condition. `Ready` is an Event too.
    Ready,
    Suspended,

    // The Reconciling condition.
    Applying,
    Progressing,
    Pruning,
    DependencyNotReady,

    // The Stalled condition.
    InvalidManifests,
    ApplyFailed,
    ObjectFailed,
    SourceNotFound,
    CannotWatch,
    InvalidRule,
    DependencyCycle,
    AccountNotFound,
    ImpersonationForbidden,
    DeleteFailed,
    HookFailed,
    TooLarge,
    InvalidSpec,
    /// An Event too.
    RolledBack,

    // The Drifted condition.
    NoDrift,
    NotRepaired,

    // Events.
    Applied,
    Pruned,
    Drifted,
    Fighting,
    AppliedWithWarnings,
    Failed,
}

impl BundleReason {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}
