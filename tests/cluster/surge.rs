//! Surge under somebody else's drain. Unless a test adds more, only `deploy/surge/` is installed.

mod budgets;
mod drainers;
mod failures;
mod lifecycle;
mod plan;
mod reviews;
mod rights;
mod rollouts;
mod stand_ins;
mod support;
mod turns;
