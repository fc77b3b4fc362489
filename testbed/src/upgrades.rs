//! NodeUpgrades, and their Jobs. The real Job controller makes each pod, which runs until a test ends it.

use futures::{Stream, StreamExt};
use serde_json::{Value, json};

use crate::{
    World,
    api::{UPGRADES, name, text},
    wait::until,
    workloads::{merged, pod_template},
};

pub const JOB_PODS: &str = "/api/v1/namespaces/keelson-jobs/pods";

pub fn kernel_is(version: u32) -> String {
    format!("self.status.nodeInfo.kernelVersion == '{version}'")
}

/// The name of the PodTemplate that a Job's pod was made from.
pub fn template_of(pod: &Value) -> &str {
    text(&pod["metadata"]["labels"]["app"])
}

impl World {
    pub async fn job_template(&self, name: &str) {
        let metadata = json!({"name": name, "namespace": "keelson-jobs"});
        let template =
            json!({"apiVersion": "v1", "kind": "PodTemplate", "metadata": metadata, "template": pod_template(name)});
        self.api.apply(template).await;
    }

    /// Unless `spec` says otherwise, it runs the PodTemplate `install`, which is made too.
    pub async fn upgrade(&self, name: &str, spec: Value) {
        self.job_template("install").await;
        let spec = merged(json!({"run": {"podTemplate": "install"}}), spec);
        self.api.apply(json!({"apiVersion": "keelson.dev/v1alpha1", "kind": "NodeUpgrade", "metadata": {"name": name}, "spec": spec})).await;
    }

    /// Returns its status.
    pub async fn upgrade_reaches(&self, name: &str, state: &str) -> Value {
        until(&format!("upgrade {name} to be {state}"), async || {
            let mut upgrade = self.api.get(&format!("{UPGRADES}/{name}")).await;
            let is_current = upgrade["status"]["observedGeneration"] == upgrade["metadata"]["generation"];
            (is_current && upgrade["status"]["state"] == state).then(|| upgrade["status"].take())
        })
        .await
    }

    /// Waits until a pod of this PodTemplate runs.
    pub async fn job_pod(&self, template: &str) -> Value {
        let pods = format!("{JOB_PODS}?labelSelector=app%3D{template}&fieldSelector=status.phase%3DRunning");
        until(&format!("a pod of {template}"), async || self.api.list(&pods).await.pop()).await
    }

    /// Each Job's pod once, as soon as it exists.
    pub fn job_pods(&self) -> impl Stream<Item = Value> + Unpin + use<> {
        let mut seen = std::collections::BTreeSet::new();
        let pods = self.api.watch_where("v1", "pods", "metadata.namespace=keelson-jobs");
        pods.filter_map(move |(pod, gone)| {
            std::future::ready((!gone && seen.insert(name(&pod).to_owned())).then_some(pod))
        })
    }

    pub async fn end_job_pod(&self, pod: &Value, exit_code: i32) {
        let (phase, reason) = match exit_code {
            0 => ("Succeeded", "Completed"),
            // What a kubelet says of a container that a reboot has ended.
            255 => ("Failed", "Unknown"),
            _ => ("Failed", "Error"),
        };
        let state = json!({"terminated": {"exitCode": exit_code, "reason": reason}});
        let container = json!({"name": "app", "image": "app", "ready": false, "state": state});
        let status = json!({"status": {"phase": phase, "conditions": [], "containerStatuses": [container]}});
        let answer = self.api.try_patch(&format!("{JOB_PODS}/{}/status", name(pod)), status).await;
        assert!(answer.as_ref().err().is_none_or(|refusal| refusal.code == 404), "{answer:?}");
    }

    /// The host of a pod.
    pub fn host_of(&self, pod: &Value) -> &crate::machine::Machine {
        self.machines.iter().find(|machine| pod["spec"]["nodeName"] == machine.name).expect("a known node")
    }
}
