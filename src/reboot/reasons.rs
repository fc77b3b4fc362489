//! Every value of a NodeReboot's `status.reason`. Scripts match on these.

// Why a turn does not start, or steps back.
pub const STALLED: &str = "Stalled";
pub const OBSERVING: &str = "Observing";
pub const PAUSED: &str = "Paused";
pub const HALTED: &str = "Halted";
pub const FROZEN: &str = "Frozen";
pub const OUTSIDE_WINDOW: &str = "OutsideWindow";
pub const WINDOW_TOO_SHORT: &str = "WindowTooShort";
pub const GATE_CLOSED: &str = "GateClosed";
pub const MISSING_RIGHTS: &str = "MissingRights";
pub const TOO_MANY_UNAVAILABLE: &str = "TooManyUnavailable";
pub const POLICY_TIE: &str = "PolicyTie";
pub const RIVAL: &str = "RivalTool";
pub const NODE_HELD: &str = "NodeHeld";
pub const NODE_NOT_READY: &str = "NodeNotReady";
pub const NO_AGENT: &str = "NoAgent";
pub const INHIBITED: &str = "ShutdownInhibited";
pub const CANNOT_REBOOT: &str = "CannotReboot";
pub const NEED_UNKNOWN: &str = "NeedUnknown";
pub const QUORUM: &str = "ControlPlaneQuorum";
pub const PODS_BLOCK: &str = "PodsBlock";
pub const QUEUED: &str = "Queued";
pub const WITHDRAWN: &str = "Withdrawn";
pub const CANCELLED: &str = "Cancelled";
pub const DRAIN_TIMED_OUT: &str = "DrainTimedOut";
pub const HOOK_TIMED_OUT: &str = "HookTimedOut";
pub const HOOK_FAILED: &str = "HookFailed";
pub const SURGE_FAILED: &str = "SurgeFailed";
pub const ORDER_NOT_CLAIMED: &str = "OrderNotClaimed";
pub const INTERRUPTED: &str = "Interrupted";

// What a turn is doing.
pub const STARTING: &str = "Starting";
pub const EVICTING: &str = "Evicting";
pub const WAITING_FOR_HOOK: &str = "WaitingForHook";
pub const WAITING_FOR_BALANCERS: &str = "WaitingForLoadBalancers";
pub const WAITING_FOR_PODS: &str = "WaitingForPods";
pub const SURGING: &str = "Surging";
pub const SURGE_TIMED_OUT: &str = "SurgeTimedOut";
pub const EVICTION_BLOCKED: &str = "EvictionBlocked";
pub const WAITING_FOR_VOLUMES: &str = "WaitingForVolumes";
pub const WAITING_FOR_AGENT: &str = "WaitingForAgent";
pub const WAITING_FOR_BOOT: &str = "WaitingForBoot";
pub const WAITING_FOR_NODE: &str = "WaitingForNode";
pub const WAITING_FOR_WORKLOADS: &str = "WaitingForWorkloads";
pub const CANNOT_OBSERVE: &str = "CannotObserve";
pub const SOAKING: &str = "Soaking";
pub const DRAINED: &str = "Drained";

// How it ended.
pub const REBOOTED: &str = "Rebooted";
pub const RELEASED: &str = "Released";
pub const NODE_NOT_FOUND: &str = "NodeNotFound";
pub const NODE_DELETED: &str = "NodeDeleted";
pub const REBOOT_REFUSED: &str = "RebootRefused";
pub const REBOOT_TIMED_OUT: &str = "RebootTimedOut";
pub const RECOVERY_TIMED_OUT: &str = "RecoveryTimedOut";
pub const NEED_SURVIVED: &str = "NeedSurvived";
pub const ABANDONED: &str = "Abandoned";
