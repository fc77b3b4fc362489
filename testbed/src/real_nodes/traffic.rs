//! Two apps behind Services, one of a single replica and one of three under a budget, and requests to both.

use std::time::Instant;

use serde_json::json;

use super::{BUSYBOX, RealCluster};
use crate::{
    api::text,
    wait::until,
    workloads::{deployment, merged, service},
};

pub const APPS: [(&str, usize); 2] = [("single", 1), ("triple", 3)];
/// The seconds after which the requests stop by themselves.
const LONGEST: u32 = 3600;

/// Times are in seconds.
pub struct Traffic {
    /// New connections to each app.
    pub per_second: u32,
    pub request_timeout: u32,
    pub probe_period: u32,
    pub probe_timeout: u32,
    /// How long a pod goes on serving once it is told to stop.
    pub pre_stop: u32,
}

impl Traffic {
    /// The apps, and the policy that reboots one node at a time.
    pub async fn deploy(&self, cluster: &RealCluster) {
        cluster.kubectl("apply -f examples/one-at-a-time.yaml");
        self.deploy_apps(cluster).await;
    }

    /// Their pods take 3 s to start.
    pub async fn deploy_apps(&self, cluster: &RealCluster) {
        let container = json!({
            "name": "app",
            "image": BUSYBOX,
            "imagePullPolicy": "Never",
            "command": ["sh", "-c", "trap exit TERM; sleep 3; httpd -f -p 80 -h /www & wait"],
            "readinessProbe": {"httpGet": {"port": 80}, "periodSeconds": self.probe_period, "timeoutSeconds": self.probe_timeout},
            "lifecycle": {"preStop": {"exec": {"command": ["sleep", self.pre_stop.to_string()]}}},
        });
        let here = || json!({"metadata": {"namespace": "default"}});
        for (app, replicas) in APPS {
            let pods = json!({"spec": {"template": {"spec": {"containers": [container]}}}});
            cluster.api.apply(merged(merged(deployment(app, replicas), here()), pods)).await;
            cluster.api.apply(merged(service(app), here())).await;
        }
        let budget = json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "triple"},
        "spec": {"maxUnavailable": 1, "selector": {"matchLabels": {"app": "triple"}}}});
        cluster.api.apply(merged(budget, here())).await;
        cluster.settle().await;
    }

    /// The seconds that the work took, and for each app how many requests failed of how many.
    pub async fn during(&self, cluster: &RealCluster, work: impl Future<Output = ()>) -> (f64, [(usize, usize); 2]) {
        let (probe, mut requests) = (cluster.probe.as_ref().unwrap(), String::new());
        for (app, _) in APPS {
            let service = cluster.api.get(&format!("/api/v1/namespaces/default/services/{app}")).await;
            let address = text(&service["spec"]["clusterIP"]);
            let get = format!("timeout {} busybox wget -q -O /dev/null http://{address}/", self.request_timeout);
            until("the Service to answer", async || probe.command(&get).output().unwrap().status.success()).await;
            requests += &format!("({get} 2>/dev/null && echo {app} ok || echo {app} failed) & ");
        }
        // Starting the requests takes about 3 ms.
        let (pause, rounds) = (1.0 / f64::from(self.per_second) - 0.003, self.per_second * LONGEST);
        let script = format!(
            "touch sending; for _ in $(seq {rounds}); do [ -e sending ] || break; {requests} sleep {pause:.3}; done; wait"
        );
        let sender = cluster.processes().spawn("traffic", &mut probe.command(&script)).unwrap();
        sender.logged("ok").await;
        let began = Instant::now();
        work.await;
        let seconds = began.elapsed().as_secs_f64();
        cluster.settle().await;
        assert!(sender.exit_status().is_none(), "the traffic ended before the work did");
        probe.run("rm sending");
        sender.exited().await;
        let log = sender.log();
        (seconds, APPS.map(|(app, _)| (log.matches(&format!("{app} failed")).count(), log.matches(app).count())))
    }
}
