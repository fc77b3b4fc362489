//! With `RUST_LOG=trace`, each line says what it is about, and none holds a secret.

use std::path::Path;

use keelson_testbed::process::{Process, free_port};

use crate::support::*;

const PASSWORD: &str = "hunter2-traced";
/// As it stands in a stored Secret.
const PASSWORD_BASE64: &str = "aHVudGVyMi10cmFjZWQ";

/// A process that logs all that it can, and the token with which it calls the API server.
struct Traced {
    process: Process,
    token: String,
}

impl Traced {
    /// A controller that leads, and logs JSON.
    async fn start(world: &World, controller: &str, flags: &[&str]) -> Self {
        let token = world.plane().token("keelson-system", &format!("keelson-{controller}"), Value::Null).await;
        let kubeconfig = world.plane().kubeconfig_of(controller, json!({"token": token}));
        let arguments = [&["operator", controller, "--log-format=json"], flags].concat();
        let process = world.spawn_with(&kubeconfig, &arguments, &[("RUST_LOG", Path::new("trace"))]);
        process.logged("leading").await;
        Self { process, token }
    }

    /// Waits for a line inside a span of this name with these fields, and returns all the spans of that line.
    async fn logs_in_span(&self, span: &str, fields: Value) -> Value {
        let is_it = |spans: &Value| fields.as_object().unwrap().iter().all(|(key, value)| spans[span][key] == *value);
        until(&format!("a line in the span {span} {fields}"), async || {
            let log = self.process.log();
            let lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
            lines.map(|mut line| line["spans"].take()).find(is_it)
        })
        .await
    }

    #[track_caller]
    fn assert_hides(&self, secrets: &[&str]) {
        let log = self.process.log();
        assert!(log.contains("requesting"), "RUST_LOG did not turn on kube's log of requests");
        for secret in secrets.iter().chain([&self.token.as_str()]) {
            assert_eq!(log.lines().find(|line| line.contains(secret)), None);
        }
    }
}

fn secret(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})
}

#[tokio::test]
async fn the_cloud_controller_names_provider_and_service_and_hides_its_credentials() {
    let (world, azure) = (world(1).await, Azure::start(None).await);
    world.set_azure_config(azure.config()).await;
    world.use_azure(&azure, json!({})).await;
    let controller = Traced::start(&world, "cloud", &[]).await;
    plain_service(&world, "shop").await;
    let spans = controller.logs_in_span("service", json!({"namespace": world.namespace, "name": "shop"})).await;
    assert_eq!(spans["cloud_pass"]["provider"], "azure");

    let stored = world.api.get("/api/v1/namespaces/keelson-system/secrets/azure-config").await;
    let client_secret = azure.cloud().secret["secret~".len()..][..36].to_owned();
    let tokens = Vec::from_iter(azure.cloud().tokens.keys().cloned());
    assert!(!tokens.is_empty());
    controller.assert_hides(&[&client_secret, text(&stored["data"]["azure.json"])]);
    controller.assert_hides(&Vec::from_iter(tokens.iter().map(String::as_str)));
}

#[tokio::test]
async fn the_bundle_controller_names_the_bundle_and_hides_secret_data_that_the_api_server_quotes() {
    let (world, tenant) = world_with_tenant().await;
    let controller = Traced::start(&world, "bundle", &[]).await;
    let set_source = async |manifest: Value| {
        let source = secret("source", json!({"all.yaml": manifest.to_string()}));
        world.api.apply(merged(source, json!({"metadata": {"namespace": world.namespace}}))).await;
    };
    set_source(secret("login", json!({"password": PASSWORD}))).await;
    tenant.bundle("shop", json!({"sources": [{"secret": "source"}]})).await;
    tenant.reaches("shop", "Ready").await;
    // The refusal quotes the value, and kube logs each refusal whole.
    set_source(merged(service("web"), json!({"spec": {"type": PASSWORD}}))).await;
    tenant.reaches("shop", "ApplyFailed").await;

    controller.logs_in_span("bundle", json!({"namespace": world.namespace, "name": "shop"})).await;
    controller.assert_hides(&[PASSWORD, PASSWORD_BASE64]);
}

#[tokio::test]
async fn admission_names_the_request_and_hides_its_object_and_the_secret_path() {
    let (world, server, port) = (world(0).await, StepServer::start("127.0.0.1", &[]).await, free_port());
    let (listen, url) =
        (format!("--webhook-listen=127.0.0.1:{port}"), format!("--webhook-url=https://127.0.0.1:{port}"));
    let controller = Traced::start(&world, "admission", &[&listen, &url]).await;
    let failing = server.step("error", json!({"rules": creating("secrets"), "failurePolicy": "Ignore"}));
    world.api.active_step("failing", failing).await;
    let secrets = format!("/api/v1/namespaces/{}/secrets", world.namespace);
    world.api.try_create(&secrets, secret("login", json!({"password": PASSWORD}))).await.unwrap();

    let request = json!({"operation": "CREATE", "kind": "Secret", "namespace": world.namespace, "name": "login"});
    assert!(controller.logs_in_span("admission", request).await["admission"]["uid"].is_string());
    let registration = world.api.get(&format!("{WEBHOOKS}/keelson-admission")).await;
    let path_token = text(&registration["webhooks"][0]["clientConfig"]["url"]).rsplit('/').nth(2).unwrap();
    controller.assert_hides(&[PASSWORD, PASSWORD_BASE64, path_token, "PRIVATE KEY"]);
}

#[tokio::test]
async fn the_reboot_controller_and_the_agent_name_the_node() {
    let world = world(2).await;
    world.policy("all", json!({})).await;
    let controller = Traced::start(&world, "reboot", &[]).await;
    world.node(1).need_reboot();
    world.reaches("node-1", "Succeeded").await;
    controller.logs_in_span("turn", json!({"node": "node-1"})).await;
    controller.assert_hides(&[]);

    // Agents log in the plain format here.
    let log = world.node(2).with_agent(Process::log);
    assert!(!log.is_empty() && log.lines().all(|line| line.contains(r#"agent{node="node-2"}"#)), "{log}");
}

#[test]
fn a_bad_rust_log_is_a_usage_error_that_says_how_to_write_it() {
    let mut command = std::process::Command::new(KEELSON);
    command.env_clear().env("RUST_LOG", "keelson=loud").args(["operator", "bundle", "--kubeconfig=/dev/null"]);
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert_says(&String::from_utf8_lossy(&output.stderr), &["RUST_LOG", "keelson=loud", "write it like"]);
}
