//! Which calls are sent again when the API server answers 429, and when. Pure.

use std::time::Duration;

use serde_json::Value;

use super::resource_ref::ResourceRef;
use crate::json::items;

/// As in client-go.
const MOST_RETRIES: usize = 10;
/// An attempt that the deadline cuts off may or may not have taken effect, which is worse than a refusal.
const TIME_TO_ANSWER: Duration = Duration::from_secs(2);

/// The wait that the server asked for, if that leaves time for another attempt.
pub fn wait(asked: Option<Duration>, retries: usize, time_left: Duration) -> Option<Duration> {
    asked.filter(|asked| retries < MOST_RETRIES && *asked < time_left.saturating_sub(TIME_TO_ANSWER))
}

/// False where the caller has to decide again, or keeps its own time.
pub fn may_repeat(verb: &str, target: &ResourceRef, body: &[u8]) -> bool {
    match (target.group.as_str(), target.plural.as_str(), verb) {
        // A budget refuses with a 429, and a drain checks again before each attempt to remove a pod.
        _ if target.subresource == Some("eviction") => false,
        ("", "pods", "delete") => false,
        // A leader must know by its own deadline whether it still leads.
        ("coordination.k8s.io", "leases", _) => false,
        // They are posted one by one, so waiting here would hold up those of other namespaces.
        ("", "events", "create" | "patch") => false,
        _ => !is_compare_and_swap(&serde_json::from_slice(body).unwrap_or_default()),
    }
}

/// Its version guards one object. What else the caller checked would grow old during a wait.
fn is_compare_and_swap(body: &Value) -> bool {
    let is_condition = |step: &Value| step["op"] == "test" || step["path"] == "/metadata/resourceVersion";
    ["metadata", "preconditions"].iter().any(|part| body[part]["resourceVersion"].is_string())
        || items(body).iter().any(is_condition)
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    };

    use kube::client::Body;
    use serde_json::json;

    use super::*;
    use crate::cluster::{ApiError, Cluster};

    /// How often a call is sent to a server that throttles it so many times, and the code that it ends with.
    async fn attempts<T>(
        refusals: usize,
        retry_after: Option<&'static str>,
        call: impl AsyncFnOnce(Cluster) -> Result<T, ApiError>,
    ) -> (usize, u16) {
        let calls = Arc::new(AtomicUsize::new(0));
        let counter = calls.clone();
        let server = tower::service_fn(move |_: http::Request<Body>| {
            let is_refused = counter.fetch_add(1, Ordering::Relaxed) < refusals;
            let mut answer = http::Response::builder().status(if is_refused { 429 } else { 200 });
            if let Some(seconds) = retry_after {
                answer = answer.header("retry-after", seconds);
            }
            std::future::ready(answer.body(Body::from(if is_refused { b"no".to_vec() } else { b"{}".to_vec() })))
        });
        let code = call(Cluster::new(kube::Client::new(server, "a"))).await.err().map_or(200, |error| error.code());
        (calls.load(Ordering::Relaxed), code)
    }

    fn object(api_version: &str, plural: &str) -> ResourceRef {
        ResourceRef::new(api_version, plural).within("a").named("b")
    }

    #[tokio::test(start_paused = true)]
    async fn a_throttled_call_is_repeated_as_told_within_its_deadline() {
        let get = async |cluster: Cluster| cluster.get::<Value>(&object("v1", "pods")).await;
        assert_eq!(attempts(3, Some("1"), get).await, (4, 200));
        assert_eq!(attempts(99, Some("0"), get).await, (11, 429));
        assert_eq!(attempts(99, Some("6"), get).await, (3, 429));
        assert_eq!(attempts(99, Some("18446744073709551615"), get).await, (1, 429));
        assert_eq!(attempts(99, None, get).await, (1, 429));
        let patch = async |cluster: Cluster| cluster.merge::<Value>(&object("v1", "pods"), json!({"spec": {}})).await;
        assert_eq!(attempts(1, Some("1"), patch).await, (2, 200));
    }

    #[tokio::test(start_paused = true)]
    async fn evictions_the_lease_and_compare_and_swaps_are_sent_once() {
        let (pod, map, none) = (object("v1", "pods"), object("v1", "configmaps"), json!({}));
        let (lease, eviction) = (object("coordination.k8s.io/v1", "leases"), pod.clone().subresource("eviction"));
        let version = json!({"resourceVersion": "1"});
        let once = async |call: usize| {
            attempts(1, Some("1"), async |cluster: Cluster| match call {
                0 => cluster.create::<Value>(&eviction, &none).await.map(drop),
                1 => cluster.get::<Value>(&lease).await.map(drop),
                2 => cluster.merge::<Value>(&map, json!({"metadata": version})).await.map(drop),
                3 => cluster.replace_status_if_unchanged::<Value>(&map, Some("1"), &none).await.map(drop),
                4 => cluster.delete(&map, version.clone()).await,
                _ => cluster.delete(&pod, json!({"uid": "1"})).await,
            })
            .await
        };
        for call in 0..6 {
            assert_eq!(once(call).await, (1, 429), "{call}");
        }
    }
}
