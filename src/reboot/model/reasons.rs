//! Every value of a NodeReboot's `status.reason` and of a RebootPolicy's `status.state`.

/// Scripts match on these names, so none is ever renamed.
#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString, strum::IntoStaticStr)]
pub enum Reason {
    // Why a turn does not start, or steps back.
    Stalled,
    Observing,
    Paused,
    Halted,
    Frozen,
    OutsideWindow,
    WindowTooShort,
    GateClosed,
    WaitingForPolicy,
    WaitingForCanary,
    GivingNotice,
    MissingRights,
    TooManyUnavailable,
    TooManyUnhealthy,
    WaitingForHeartbeats,
    NoPower,
    PolicyTie,
    RivalTool,
    NodeHeld,
    NodeNotReady,
    NoAgent,
    ShutdownInhibited,
    CannotReboot,
    NeedUnknown,
    ControlPlaneQuorum,
    PodsBlock,
    Queued,
    Withdrawn,
    Cancelled,
    DrainTimedOut,
    HookTimedOut,
    HookFailed,
    SurgeFailed,
    OrderNotClaimed,
    PowerCycleRefused,
    Interrupted,

    // What a turn is doing.
    Starting,
    Evicting,
    WaitingForHook,
    WaitingForJob,
    WaitingForLoadBalancers,
    WaitingForPods,
    Surging,
    SurgeTimedOut,
    EvictionBlocked,
    WaitingForVolumes,
    WaitingForAgent,
    WaitingForBoot,
    PowerCycling,
    WaitingForNode,
    Verifying,
    WaitingForWorkloads,
    CannotObserve,
    Soaking,
    Drained,

    // How it ended.
    Rebooted,
    PowerCycled,
    Upgraded,
    JobFailed,
    VerifyFailed,
    Released,
    NodeNotFound,
    NodeDeleted,
    RebootRefused,
    RebootTimedOut,
    PowerCycleFailed,
    RecoveryTimedOut,
    NeedSurvived,
    Abandoned,

    // A RebootPolicy's state while nothing blocks all its nodes.
    Idle,
    Rolling,
    Waiting,
    Blocked,
}

impl Reason {
    /// The stored field is a string, since a later release may have written a reason that this one lacks.
    pub fn of(stored: &str) -> Option<Self> {
        stored.parse().ok()
    }
}

impl From<Reason> for String {
    fn from(reason: Reason) -> Self {
        <&str>::from(reason).into()
    }
}
