//! A team with admin rights in one namespace and nothing more, and what it deploys.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::{
    World,
    api::{Api, items, path_of},
    pki::random_token,
    wait::until,
    workloads::merged,
    world::Operator,
};

const RBAC: &str = "rbac.authorization.k8s.io/v1";

pub struct Tenant {
    pub namespace: String,
    /// Of the service account `deployer`.
    pub kubeconfig: PathBuf,
    pub api: Api,
}

/// A kind with an irregular plural, in a group that no other test has.
pub struct CustomKind {
    pub api_version: String,
    pub definition: Value,
}

impl CustomKind {
    /// `version` is merged into the CRD's one version.
    pub fn new(version: Value) -> Self {
        let group = format!("g{}.example.com", &random_token()[..8]);
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let version = merged(json!({"name": "v1", "served": true, "storage": true, "schema": schema}), version);
        let definition = json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("octopodes.{group}")},
            "spec": {"group": group, "scope": "Namespaced", "names": {"kind": "Octopus", "plural": "octopodes"}, "versions": [version]},
        });
        Self { api_version: format!("{group}/v1"), definition }
    }

    /// With a status subresource and a READY column, as a kind with a controller has.
    pub fn with_status() -> Self {
        let column = json!({"name": "Ready", "type": "string", "jsonPath": ".status.phase"});
        Self::new(json!({"subresources": {"status": {}}, "additionalPrinterColumns": [column]}))
    }

    pub fn group(&self) -> &str {
        self.api_version.trim_end_matches("/v1")
    }

    pub fn object(&self, name: &str) -> Value {
        json!({"apiVersion": self.api_version, "kind": "Octopus", "metadata": {"name": name}, "spec": {"arms": 8}})
    }

    pub fn path(&self, namespace: &str, name: &str) -> String {
        format!("/apis/{}/namespaces/{namespace}/octopodes/{name}", self.api_version)
    }

    /// And lets the tenant use it.
    pub async fn install(&self, world: &World, tenant: &Tenant) {
        world.api.apply(self.definition.clone()).await;
        world
            .grant(
                &tenant.namespace,
                "deployer",
                json!([{"apiGroups": [self.group()], "resources": ["octopodes"], "verbs": ["*"]}]),
            )
            .await;
        until("the new kind", async || tenant.api.try_get(&self.path(&tenant.namespace, "")).await.is_ok()).await;
    }
}

impl World {
    /// An account `deployer` with the stock admin role, in a namespace that allows Bundles.
    pub async fn tenant(&self, namespace: &str) -> Tenant {
        let kubeconfig = self.add_account(namespace, "deployer").await;
        self.bind(namespace, "admin", json!({"kind": "ClusterRole", "name": "admin"}), (namespace, "deployer")).await;
        let impersonator = json!({"kind": "ClusterRole", "name": "keelson-bundle-impersonator"});
        self.bind(namespace, "keelson-bundle-impersonator", impersonator, ("keelson-system", "keelson-bundle")).await;
        let api = Api::connect(&kubeconfig).await;
        until("the tenant's rights", async || {
            api.try_get(&format!("/api/v1/namespaces/{namespace}/pods")).await.is_ok()
        })
        .await;
        Tenant { namespace: namespace.into(), kubeconfig, api }
    }

    /// One with no rights. Returns its kubeconfig.
    pub async fn add_account(&self, namespace: &str, name: &str) -> PathBuf {
        self.api.apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name, "namespace": namespace}})).await;
        self.plane().account(namespace, name, Value::Null).await
    }

    /// Returns once the first rule is in force.
    pub async fn grant(&self, namespace: &str, account: &str, rules: Value) {
        let name = format!("grant-{}", &random_token()[..8]);
        self.api.apply(json!({"apiVersion": RBAC, "kind": "Role", "metadata": {"name": name, "namespace": namespace}, "rules": rules})).await;
        self.bind(namespace, &name, json!({"kind": "Role", "name": name}), (namespace, account)).await;
        let rule = &rules[0];
        let attributes = json!({"namespace": namespace, "group": rule["apiGroups"][0], "resource": rule["resources"][0], "verb": rule["verbs"][0]});
        self.await_right(&format!("{namespace}:{account}"), attributes).await;
    }

    /// `account` is `NAMESPACE:NAME`.
    pub async fn await_right(&self, account: &str, attributes: Value) {
        let review =
            json!({"spec": {"user": format!("system:serviceaccount:{account}"), "resourceAttributes": attributes}});
        let ask = async || {
            self.api.try_create("/apis/authorization.k8s.io/v1/subjectaccessreviews", review.clone()).await.unwrap()
        };
        until("the right", async || ask().await["status"]["allowed"] == true).await;
    }

    async fn bind(&self, namespace: &str, name: &str, role: Value, (account_namespace, account): (&str, &str)) {
        let (metadata, subjects) = (
            json!({"name": name, "namespace": namespace}),
            json!([{"kind": "ServiceAccount", "name": account, "namespace": account_namespace}]),
        );
        self.api.apply(json!({"apiVersion": RBAC, "kind": "RoleBinding", "metadata": metadata, "roleRef": role, "subjects": subjects})).await;
    }

    /// Writes a YAML file, and returns its path.
    pub fn file(&self, objects: &[Value]) -> String {
        let path = self.folder().join(format!("{}.yaml", &random_token()[..8]));
        std::fs::write(
            &path,
            objects.iter().map(|object| serde_saphyr::to_string(object).unwrap()).collect::<Vec<_>>().join("---\n"),
        )
        .unwrap();
        path.display().to_string()
    }

    pub async fn start_bundle_controller(&self) -> Operator {
        let operator = self.spawn_operator("bundle", &self.account("bundle").await, &[]);
        operator.process.logged("leading").await;
        operator
    }
}

impl Tenant {
    pub fn manifest(&self, name: &str, spec: Value) -> Value {
        let spec = merged(json!({"serviceAccountName": "deployer"}), spec);
        json!({"apiVersion": "keelson.dev/v1alpha1", "kind": "Bundle", "metadata": {"name": name, "namespace": self.namespace}, "spec": spec})
    }

    /// Applies a Bundle, as the tenant, and returns its path.
    pub async fn bundle(&self, name: &str, spec: Value) -> String {
        path_of(&self.api.apply(self.manifest(name, spec)).await)
    }

    /// Waits until the Bundle's Ready condition has this reason, for its current generation. Returns the message.
    pub async fn reaches(&self, name: &str, reason: &str) -> String {
        let path = path_of(&self.manifest(name, json!({})));
        until(&format!("Bundle {name} to be {reason}"), async || {
            let bundle = self.api.get(&path).await;
            let is_it = |condition: &&Value| {
                condition["type"] == "Ready"
                    && condition["reason"] == reason
                    && condition["observedGeneration"] == bundle["metadata"]["generation"]
            };
            Some(items(&bundle["status"]["conditions"]).iter().find(is_it)?["message"].as_str()?.to_owned())
        })
        .await
    }
}
