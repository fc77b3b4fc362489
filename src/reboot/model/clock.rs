//! The time, as a turn sees it.

use std::time::Duration;

use jiff::Timestamp;
use keelson_api::values::Stamp;

#[derive(Clone, Debug)]
pub struct Clock {
    pub now: Timestamp,
    /// The clock that runs only while some operator leads.
    pub served: Stamp,
    /// On that clock, when this operator first saw the current stage. It stands in for stamps of another Lease.
    pub stage_seen: i64,
}

impl Clock {
    pub fn since(&self, stamp: &Stamp) -> Duration {
        let start = if stamp.lease == self.served.lease { stamp.millis } else { self.stage_seen };
        Duration::from_millis((self.served.millis - start).max(0) as u64)
    }
}
