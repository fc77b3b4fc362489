//! Holds what `keelson plan` said before a turn against what the audit log and the Events show afterwards.

use crate::support::*;

pub struct Foretold(pub Value);

pub async fn foretell(world: &World, node: &str) -> Foretold {
    Foretold(
        serde_json::from_str::<Value>(&keelson(world, &["plan", node, "-o", "json"]).await).unwrap()["nodes"][0].take(),
    )
}

impl Foretold {
    /// The outcomes of the pods whose names begin so.
    pub fn of(&self, app: &str) -> Vec<&str> {
        self.pods(app).map(|pod| text(&pod["outcome"])).collect()
    }

    pub fn pods(&self, app: &str) -> impl Iterator<Item = &Value> {
        items(&self.0["pods"]).iter().filter(move |pod| text(&pod["name"]).starts_with(app))
    }

    pub async fn came_true(&self, world: &World) {
        let mut checked = 0;
        for pod in items(&self.0["pods"]).iter().filter(|pod| pod["namespace"] == world.namespace) {
            let was = |verb: &str| {
                let is_it = |call: &Value| call["objectRef"]["name"] == pod["name"] && call["verb"] == verb;
                world.audit().iter().any(|call| is_it(call) && call["responseStatus"]["code"].as_u64() < Some(300))
            };
            let has_event =
                async |reason: &str| reasons(world, "Pod", text(&pod["name"])).await.iter().any(|seen| seen == reason);
            let (surged, evicted) = (was("patch"), was("create"));
            match text(&pod["outcome"]) {
                "Left" => assert!(!surged && !evicted, "{pod}"),
                "Evicted" | "Awaited" => assert!(!surged && evicted, "{pod}"),
                "Surged" => assert!(surged, "{pod}"),
                _ => until(&format!("{pod} to have been blocked"), async || has_event("EvictionBlocked").await).await,
            }
            checked += 1;
        }
        assert!(checked > 0, "the plan named no pod");
    }
}
