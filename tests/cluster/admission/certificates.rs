//! Where a step's authorities come from, and what `Active` says of its certificate.

use base64::{Engine, prelude::BASE64_STANDARD};

use crate::support::*;

async fn grant(world: &World, resource: &str) {
    let (api_version, metadata) = ("rbac.authorization.k8s.io/v1", json!({"name": "ca", "namespace": world.namespace}));
    let rule = json!({"apiGroups": [""], "resources": [resource], "resourceNames": ["ca"], "verbs": ["list", "watch"]});
    world.api.apply(json!({"apiVersion": api_version, "kind": "Role", "metadata": metadata, "rules": [rule]})).await;
    let account = json!({"kind": "ServiceAccount", "namespace": "keelson-system", "name": "keelson-admission"});
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "ca"});
    let binding = json!({"apiVersion": api_version, "kind": "RoleBinding", "metadata": metadata, "roleRef": role, "subjects": [account]});
    world.api.apply(binding).await;
}

fn trusting(world: &World, server: &StepServer, field: &str) -> Value {
    let from = json!({field: {"namespace": world.namespace, "name": "ca", "key": "ca.crt"}});
    let webhook = json!({"url": format!("{}/append/seen", server.url), "caBundleFrom": from});
    json!({"rules": creating("configmaps"), "failurePolicy": "Fail", "webhook": webhook})
}

async fn store(world: &World, kind: &str, value: &str) {
    let metadata = json!({"name": "ca", "namespace": world.namespace});
    world.api.apply(json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, "data": {"ca.crt": value}})).await;
}

#[tokio::test]
async fn a_secret_is_read_once_its_owner_allows_it_and_is_followed_through_a_renewal() {
    let (world, server, _operator) = world_with_admission(0).await;
    let path = format!("{STEPS}/step");
    let active = world.api.step("step", trusting(&world, &server, "secret")).await["conditions"][0].take();
    assert_eq!(active["reason"], "CABundleUnavailable");
    let rule = "resources: [secrets], resourceNames: [ca], verbs: [list, watch]";
    assert_says(text(&active["message"]), &[rule, "keelson-system/keelson-admission"]);
    assert_says(&trail(&world).await.unwrap_err(), &["step step failed", "may not read Secret"]);

    grant(&world, "secrets").await;
    condition_says(&world, &path, "Active", "does not exist, or has no key ca.crt").await;
    store(&world, "Secret", "bm90IFBFTQ==").await;
    condition_says(&world, &path, "Active", "InvalidCABundle").await;
    store(&world, "Secret", &server.ca_bundle).await;
    condition_says(&world, &path, "Active", "Probed").await;
    assert_eq!(trail(&world).await.unwrap(), "seen");

    let server = server.with_new_authority().await;
    assert_eq!(condition_says(&world, &path, "Active", "CertificateNotTrusted").await["status"], "False");
    warning(&world, "AdmissionStep", "step", "no authority that the step trusts").await;
    store(&world, "Secret", &server.ca_bundle).await;
    condition_says(&world, &path, "Active", "Probed").await;
    assert_eq!((trail(&world).await.unwrap().as_str(), server.calls()), ("seen", 1));
}

#[tokio::test]
async fn a_replica_that_does_not_lead_has_the_config_map_as_soon_as_the_step_is_active() {
    let (world, server) = (world(0).await, StepServer::start("127.0.0.1", &[]).await);
    let (account, serving) = (world.account("admission").await, keelson_testbed::process::free_port());
    let leader = world.spawn_admission(&account, keelson_testbed::process::free_port(), serving, &[]);
    until("the leader", async || leader.leads()).await;
    let standby = world.spawn_admission(&account, serving, serving, &[]);
    until("the standby", async || standby.is_ready()).await;
    store(&world, "ConfigMap", &String::from_utf8(BASE64_STANDARD.decode(&server.ca_bundle).unwrap()).unwrap()).await;
    let status = world.api.step("step", trusting(&world, &server, "configMap")).await;
    assert_says(text(&status["problems"][0]), &["resources: [configmaps]"]);
    grant(&world, "configmaps").await;
    condition_says(&world, &format!("{STEPS}/step"), "Active", "Probed").await;
    assert_eq!(trail(&world).await.unwrap(), "seen");
}

#[tokio::test]
async fn a_new_leader_keeps_a_refused_certificate_inactive_while_the_server_is_silent() {
    let (world, server, operator) = world_with_admission(0).await;
    let (path, other) = (format!("{STEPS}/step"), StepServer::start("127.0.0.1", &[]).await);
    let mut step = server.step("append/seen", json!({"failurePolicy": "Ignore"}));
    step["webhook"]["caBundle"] = json!(other.ca_bundle);
    world.api.step("step", step.clone()).await;
    condition_says(&world, &path, "Active", "CertificateNotTrusted").await;
    let address = server.url.replace("https://", "");
    drop((operator, server));
    until("the server to go", async || tokio::net::TcpStream::connect(&address).await.is_err()).await;

    let _operator = world.start_admission(&[]).await;
    // These start later, so by the time that they are active the first step's handshake has ended too.
    world.api.active_step("then", step.clone()).await;
    world.api.active_step("thereafter", step.clone()).await;
    assert_eq!(world.api.get(&path).await["status"]["conditions"][0]["reason"], "CertificateNotTrusted");
    world.api.active_step("step", merged(step, json!({"timeout": "7s"}))).await;
}
