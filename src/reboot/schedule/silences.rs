//! Which silences the turns under way should have, and the calls that make an Alertmanager's match. Pure.
//!
//! Nothing about them is stored in the cluster. Keelson knows its own by their author and comment, so a new leader
//! finds those of the last, and a create whose answer was lost is not repeated.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use keelson_api::{
    NodeReboot,
    node_reboot::Outcome,
    silence::{Matcher, NODE_VARIABLE},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::fleet::Fleet;
use crate::cluster::meta::Meta;

const AUTHOR: &str = "keelson";
/// What is left of a silence if no operator can lift it.
pub const LASTS_FOR: Duration = Duration::from_secs(15 * 60);
pub const RENEWED_AFTER: Duration = Duration::from_secs(5 * 60);

/// One Alertmanager, as one policy reaches it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SilenceTarget {
    pub policy_name: String,
    pub policy_uid: String,
    pub url: String,
    pub auth_secret: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct WantedSilence {
    comment: String,
    /// Sorted.
    matchers: Vec<Matcher>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoredSilence {
    id: String,
    status: SilenceStatus,
    created_by: String,
    comment: String,
    matchers: Vec<Matcher>,
    starts_at: String,
    ends_at: Timestamp,
}

#[derive(Deserialize)]
struct SilenceStatus {
    state: String,
}

#[derive(Debug, PartialEq)]
pub enum SilenceCall {
    /// Creates one, or with an id renews it.
    Post(Value),
    Expire(String),
}

impl SilenceTarget {
    /// The policy's UID tells apart the clusters that share an Alertmanager.
    fn comment_suffix(&self) -> String {
        let secret = self.auth_secret.as_ref().map(|name| format!(", as {name}")).unwrap_or_default();
        format!("under RebootPolicy {} ({}{secret})", self.policy_name, self.policy_uid)
    }
}

/// A turn that has failed is what the alerts are for, although it may keep its node for long.
fn is_silenced(request: &NodeReboot) -> bool {
    let has_failed = |outcome| matches!(outcome, Outcome::Failed | Outcome::Lost);
    !request.phase().is_finished()
        && request.turn().is_some_and(|turn| !turn.ending.as_ref().is_some_and(|it| has_failed(it.outcome)))
}

/// Every Alertmanager that a policy names, also with no silence.
pub fn wanted(fleet: &Fleet) -> BTreeMap<SilenceTarget, Vec<WantedSilence>> {
    let mut targets: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (policy, silence) in
        fleet.policies.declared.iter().flat_map(|it| it.spec().silences.iter().map(move |silence| (it, silence)))
    {
        let target = SilenceTarget {
            policy_name: policy.source.name().into(),
            policy_uid: policy.uid().into(),
            url: silence.url.trim_end_matches('/').into(),
            auth_secret: silence.auth_secret.clone(),
        };
        let (suffix, wanted) = (target.comment_suffix(), targets.entry(target).or_default());
        let is_its =
            |it: &NodeReboot| it.status.as_ref().is_some_and(|status| status.policy.as_deref() == policy.name());
        for request in fleet.requests.iter().filter(|request| is_silenced(request) && is_its(request)) {
            let node = &request.spec.node_name;
            // A dot is the only character of a node's name that means something else in a pattern.
            let for_node = |it: &Matcher| {
                let name = if it.is_regex { node.replace('.', "\\.") } else { node.clone() };
                Matcher { value: it.value.replace(NODE_VARIABLE, &name), ..it.clone() }
            };
            let mut matchers = Vec::from_iter(silence.matchers.iter().map(for_node));
            matchers.sort();
            let one = WantedSilence {
                comment: format!("Node {node} has its turn, NodeReboot {}, {suffix}", request.name()),
                matchers,
            };
            wanted.extend((!wanted.contains(&one)).then_some(one));
        }
    }
    targets
}

pub fn calls(
    target: &SilenceTarget,
    wanted: &[WantedSilence],
    stored: Vec<StoredSilence>,
    now: Timestamp,
) -> Vec<SilenceCall> {
    let (mut missing, mut calls, suffix) = (Vec::from_iter(wanted), Vec::new(), target.comment_suffix());
    let body = |comment: &str, matchers: &[Matcher], starts_at: &str| json!({"createdBy": AUTHOR, "comment": comment, "matchers": matchers, "startsAt": starts_at, "endsAt": now + LASTS_FOR});
    let is_ours =
        |it: &StoredSilence| it.created_by == AUTHOR && it.comment.ends_with(&suffix) && it.status.state != "expired";
    for StoredSilence { id, comment, matchers, starts_at, ends_at, .. } in stored.into_iter().filter(is_ours) {
        let mut sorted = matchers.clone();
        sorted.sort();
        match missing.iter().position(|it| it.comment == comment && it.matchers == sorted).map(|it| missing.remove(it))
        {
            None => calls.push(SilenceCall::Expire(id)),
            // With any other start or order of matchers, Alertmanager would make a new one.
            Some(_) if ends_at <= now + (LASTS_FOR - RENEWED_AFTER) => {
                let mut renewal = body(&comment, &matchers, &starts_at);
                renewal["id"] = id.into();
                calls.push(SilenceCall::Post(renewal));
            }
            Some(_) => {}
        }
    }
    // Alertmanager moves a past start to its own present, so a clock that is ahead of it delays nothing.
    let start = (now - RENEWED_AFTER).to_string();
    calls.extend(missing.into_iter().map(|it| SilenceCall::Post(body(&it.comment, &it.matchers, &start))));
    calls
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{
        reboot::fixtures::{fleet, node, policy},
        testing::NOW,
    };

    #[test]
    fn a_turn_gets_one_silence_which_is_renewed_and_no_other_is_touched() {
        let matchers = json!([{"name": "instance", "value": "$(NODE):.*", "isRegex": true}]);
        let policy = policy("p", json!({"silences": [{"url": "http://am/", "matchers": matchers}]}));
        let mut fleet = fleet(vec![node("a.b")], vec![policy]);
        Arc::make_mut(&mut fleet.requests[0]).status =
            serde_json::from_value(json!({"policy": "p", "turn": {}})).unwrap();
        let (target, wanted) = wanted(&fleet).pop_first().unwrap();
        let [SilenceCall::Post(first)] = &calls(&target, &wanted, Vec::new(), NOW)[..] else { panic!() };
        assert_eq!(first["matchers"][0]["value"], "a\\.b:.*");

        let stored = |id: &str, change: Value| {
            let mut silence = first.clone();
            json_patch::merge(&mut silence, &json!({"id": id, "status": {"state": "active"}}));
            json_patch::merge(&mut silence, &change);
            serde_json::from_value(silence).unwrap()
        };
        let all = || {
            let others = [
                json!({"createdBy": "a person"}),
                json!({"comment": "(uid-q)"}),
                json!({"status": {"state": "expired"}}),
            ];
            Vec::from_iter(
                others.map(|it| stored("other", it)).into_iter().chain(["1", "2"].map(|id| stored(id, json!({})))),
            )
        };
        assert_eq!(calls(&target, &wanted, all(), NOW), [SilenceCall::Expire("2".into())]);
        assert_eq!(calls(&target, &[], all(), NOW), ["1", "2"].map(|id| SilenceCall::Expire(id.into())));
        let later = calls(&target, &wanted, all(), NOW + RENEWED_AFTER);
        assert!(matches!(&later[0], SilenceCall::Post(it) if it["id"] == "1" && it["startsAt"] == first["startsAt"]));
    }
}
