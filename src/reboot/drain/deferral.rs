//! Pods that ask not to be disturbed, and for how long they get their way. Pure.

use std::time::Duration;

use jiff::Timestamp;
use keelson_api::{
    NodeReboot, marks,
    roll::RollWait,
    values::{parse_duration, show_duration},
};

use crate::{disruption::pod::Pod, reboot::model::policy::Policy};

/// One request's allowance, which all the pods on its node share. So a tenant cannot renew it with a new pod.
pub struct Deferral {
    limit: Duration,
    ends: Timestamp,
    now: Timestamp,
}

impl Deferral {
    /// `None` if the policy allows none, or it is used up.
    pub fn of(request: &NodeReboot, policy: &Policy, now: Timestamp) -> Option<Self> {
        let limit = policy.max_deferral.filter(|_| request.heeds(RollWait::DoNotDisrupt))?;
        let since =
            request.status.as_ref().and_then(|status| status.deferred_since.as_ref()).map_or(now, |since| since.0);
        Some(Self { limit, ends: since + limit, now }).filter(|deferral| deferral.ends > now)
    }

    /// The annotation by which the pod puts the turn off, and for how much longer. The values are Karpenter's.
    fn claim(&self, pod: &Pod) -> Option<(&'static str, Duration)> {
        let ends = |key| match marks::annotation(&pod.metadata, key)? {
            "true" => Some(self.ends),
            text => {
                let length = parse_duration(text).ok().filter(|length| !length.is_zero())?;
                Some(pod.status.start_time.as_ref().map_or(self.ends, |start| self.ends.min(start.0 + length)))
            }
        };
        let (key, ends) =
            marks::DO_NOT_DISRUPT.into_iter().filter_map(|key| Some((key, ends(key)?))).max_by_key(|it| it.1)?;
        (pod.is_active() && ends > self.now).then(|| (key, ends.duration_since(self.now).unsigned_abs()))
    }

    pub fn time_left(&self, pod: &Pod) -> Option<Duration> {
        self.claim(pod).map(|(_, left)| left)
    }

    pub fn blocker(&self, pod: &Pod) -> Option<String> {
        let (key, _) = self.claim(pod)?;
        Some(format!(
            "it is annotated {key}, so the turn waits for up to {} (drain.maxDeferral)",
            show_duration(self.limit)
        ))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{reboot::fixtures::policy, testing::NOW};

    #[test]
    fn a_pod_is_honoured_as_karpenter_would_and_never_past_the_limit() {
        let minutes_ago = |minutes: u64| NOW - Duration::from_secs(minutes * 60);
        let minutes_left = |value: &str, status: Value, deferred: u64| {
            let status_of_request = json!({"deferredSince": minutes_ago(deferred)});
            let request = json!({"metadata": {}, "spec": {"nodeName": "a"}, "status": status_of_request});
            let pod = json!({"metadata": {"annotations": {marks::DO_NOT_DISRUPT[1]: value}}, "status": status});
            let policy = Policy::parse(policy("p", json!({"drain": {"maxDeferral": "1h"}})));
            let deferral = Deferral::of(&serde_json::from_value(request).unwrap(), &policy, NOW)?;
            deferral.time_left(&serde_json::from_value(pod).unwrap()).map(|left| left.as_secs() / 60)
        };
        let started = || json!({"startTime": minutes_ago(20)});
        assert_eq!([0, 45, 60].map(|deferred| minutes_left("true", started(), deferred)), [Some(60), Some(15), None]);
        assert_eq!(["30m", "20m", "9h"].map(|value| minutes_left(value, started(), 0)), [Some(10), None, Some(60)]);
        assert_eq!(["false", "True", "0s", "-1h", "1d"].map(|value| minutes_left(value, json!({}), 0)), [None; 5]);
        assert_eq!(minutes_left("1m", json!({}), 0), Some(60));
        assert_eq!(minutes_left("true", json!({"phase": "Succeeded"}), 0), None);
    }
}
