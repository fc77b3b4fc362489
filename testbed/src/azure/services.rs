//! A CloudProvider that points at the simulator, and Services that use it.

use serde_json::{Value, json};

use super::Azure;
use crate::{
    World,
    api::{items, text},
    wait::until,
    workloads::{merged, service},
    world::Operator,
};

/// A Service of class `keelson.dev/azure`. The keys of `annotations` go without the stock prefix.
pub fn balanced(name: &str, annotations: Value, spec: Value) -> Value {
    let prefixed = annotations
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, value)| (format!("service.beta.kubernetes.io/{key}"), value.clone()));
    let ours = json!({"type": "LoadBalancer", "loadBalancerClass": "keelson.dev/azure"});
    merged(service(name), json!({"metadata": {"annotations": Value::from_iter(prefixed)}, "spec": merged(ours, spec)}))
}

impl World {
    /// Makes the CloudProvider `azure`, with every endpoint on loopback.
    pub async fn use_azure(&self, azure: &Azure, spec: Value) {
        let endpoints = json!({"configSecret": "azure-config", "resourceManagerEndpoint": azure.url, "authorityHost": azure.url, "managedIdentityEndpoint": azure.url});
        let spec = merged(json!({"azure": endpoints}), spec);
        self.api.apply(json!({"apiVersion": "keelson.dev/v1alpha1", "kind": "CloudProvider", "metadata": {"name": "azure"}, "spec": spec})).await;
    }

    pub async fn set_azure_config(&self, file: impl ToString) {
        let metadata = json!({"name": "azure-config", "namespace": "keelson-system"});
        self.api.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"azure.json": file.to_string()}})).await;
    }

    /// A simulated Azure, its provider, and a cloud controller that leads.
    pub async fn start_cloud(&self, spec: Value) -> (Azure, Operator) {
        let azure = Azure::start(None).await;
        self.set_azure_config(azure.config()).await;
        self.use_azure(&azure, spec).await;
        (azure, self.start_cloud_controller().await)
    }

    pub async fn start_cloud_controller(&self) -> Operator {
        let operator = self.spawn_operator("cloud", &self.account("cloud").await, &["--log-level=debug"]);
        operator.process.logged("leading").await;
        operator
    }

    pub fn service_path(&self, name: &str) -> String {
        format!("/api/v1/namespaces/{}/services/{name}", self.namespace)
    }

    /// Applies [`balanced`] in this world's namespace.
    pub async fn balance(&self, name: &str, annotations: Value, spec: Value) -> Value {
        self.api
            .apply(merged(balanced(name, annotations, spec), json!({"metadata": {"namespace": self.namespace}})))
            .await
    }

    /// Waits until the Service's load balancer is ready, and returns its address.
    pub async fn address(&self, name: &str) -> String {
        until(&format!("the address of {name}"), async || {
            let status = &self.api.get(&self.service_path(name)).await["status"];
            let is_ready = items(&status["conditions"]).iter().any(|condition| condition["status"] == "True");
            Some(text(&status["loadBalancer"]["ingress"][0]["ip"]).to_owned()).filter(|ip| is_ready && !ip.is_empty())
        })
        .await
    }
}
