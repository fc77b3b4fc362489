//! The reasons of the reboot controller's Events. `docs/monitoring.md` lists them.

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString, strum::IntoStaticStr)]
pub enum RebootEventReason {
    DrainAborted,
    DrainRequested,
    DrainStarted,
    Drained,
    EvictionBlocked,
    EvictionForced,
    Halted,
    MarksUndone,
    NotificationFailed,
    RebootBlocked,
    RebootCheckFailed,
    RebootFailed,
    RebootRequired,
    RebootStarted,
    RebootSucceeded,
    Released,
    Resumed,
    Stalled,
    SurgeAborted,
    SurgeStarted,
}
