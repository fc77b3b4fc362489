//! Prints the turns as they change.

use std::time::{Duration, Instant};

use keelson_testbed::{
    api::{REQUESTS, text},
    real_nodes::{RealCluster, RealNode},
};
use serde_json::Value;

pub struct Turns<'a> {
    cluster: &'a RealCluster,
    began: Instant,
    shown: Vec<String>,
    pub may_fail: bool,
}

impl<'a> Turns<'a> {
    pub fn new(cluster: &'a RealCluster) -> Self {
        Self { cluster, began: Instant::now(), shown: Vec::new(), may_fail: false }
    }

    pub fn say(&self, line: &str) {
        println!("{:>4} s  {line}", self.began.elapsed().as_secs());
    }

    /// Null for a node with no NodeReboot.
    pub async fn statuses<const N: usize>(&mut self, nodes: [&RealNode; N]) -> [Value; N] {
        // Asking more often would take the processor from the nodes.
        tokio::time::sleep(Duration::from_millis(500)).await;
        let requests = self.cluster.api.list(REQUESTS).await;
        nodes.map(|node| {
            let Some(request) = requests.iter().find(|it| it["spec"]["nodeName"] == node.name) else {
                return Value::Null;
            };
            let [phase, reason, message] = ["phase", "reason", "message"].map(|field| text(&request["status"][field]));
            let state = format!("{} {phase} {reason}", node.name);
            if !phase.is_empty() && !self.shown.contains(&state) {
                self.say(&format!("{state}: {message}"));
                self.shown.push(state);
            }
            assert!(self.may_fail || phase != "Failed", "{message}");
            request["status"].clone()
        })
    }
}
