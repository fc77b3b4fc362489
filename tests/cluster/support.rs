//! What most tests need.

pub use keelson_testbed::{
    World,
    api::{AGENTS, Api, LEASES, LEDGERS, POLICIES, REQUESTS, items, name, path_of, text},
    process::Signal,
    proxy::{Call, Proxy},
    tenant::Tenant,
    wait::until,
    workloads::{config_map, deployment, job, merged, preferring, service},
    world::Operator,
};
pub use serde_json::{Value, json};

pub const KEELSON: &str = env!("CARGO_BIN_EXE_keelson");

pub async fn world(machines: usize) -> World {
    World::new(KEELSON, machines).await
}

/// A world with a leading operator and a policy named `all`.
pub async fn governed(machines: usize, policy: Value) -> (World, Operator) {
    let world = world(machines).await;
    world.policy("all", policy).await;
    let operator = world.start_operator().await;
    (world, operator)
}

/// A leading operator whose calls pass through a proxy.
pub async fn proxied(world: &World, flags: &[&str]) -> (Proxy, Operator) {
    let proxy = Proxy::start(world, &world.account("reboot").await).await;
    let operator = world.spawn_operator("reboot", &proxy.kubeconfig, flags);
    operator.process.logged("leading").await;
    (proxy, operator)
}

pub fn is_order(call: &Call) -> bool {
    call.url.contains("/nodeagents/") && call.body.contains("\"claimBy\"")
}

/// Runs a command that must succeed, and returns what it printed.
pub async fn keelson(world: &World, arguments: &[&str]) -> String {
    let ran = world.keelson(arguments).await;
    assert_eq!(ran.code, 0, "{ran:?}");
    ran.stdout
}

pub fn message(request: &Value) -> &str {
    text(&request["status"]["message"])
}

pub async fn cancel(world: &World, request: &Value) {
    world.api.delete(&format!("{REQUESTS}/{}", name(request))).await;
}

pub async fn slots(world: &World) -> Vec<String> {
    let ledger = world.api.get(&format!("{LEDGERS}/cluster")).await;
    ledger["spec"]["slots"].as_object().into_iter().flatten().map(|(_, slot)| text(&slot["nodeName"]).into()).collect()
}

pub async fn policy_reaches(world: &World, policy: &str, state: &str) -> Value {
    until(&format!("policy {policy} to be {state}"), async || {
        Some(world.api.get(&format!("{POLICIES}/{policy}")).await["status"].clone())
            .filter(|status| status["state"] == state)
    })
    .await
}

pub async fn reasons(world: &World, kind: &str, object: &str) -> Vec<String> {
    world.events(kind, object).await.iter().map(|event| text(&event["reason"]).into()).collect()
}

/// Waits until no turn has left a trace anywhere.
pub async fn tidy(world: &World) {
    until("every trace of every turn to go", async || {
        let mut traces = slots(world).await.len();
        for machine in &world.machines {
            let (node, agent) = (machine.node().await, machine.node_agent().await);
            traces += usize::from(node["spec"]["unschedulable"] == true || agent["spec"]["turn"].is_string());
            traces += usize::from(node["metadata"]["annotations"].to_string().contains("keelson.dev/"));
            traces += items(&agent["metadata"]["finalizers"]).len();
        }
        traces == 0
            && world.api.list(REQUESTS).await.iter().all(|request| items(&request["metadata"]["finalizers"]).is_empty())
    })
    .await;
}

/// Each of these nodes was told to reboot exactly once, cordoned and empty.
#[track_caller]
pub fn assert_rebooted_once(world: &World, nodes: impl IntoIterator<Item = usize>) {
    for machine in nodes.into_iter().map(|number| world.node(number)) {
        let witnesses = machine.witnesses();
        assert!(
            matches!(&witnesses[..], [only] if only.cordoned && only.pods.is_empty()),
            "{}: {witnesses:?}",
            machine.name
        );
    }
}

#[track_caller]
pub fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in {text:?}");
    }
}

/// A Deployment on node-1 whose budget refuses every eviction.
pub async fn stubborn_pod(world: &World) {
    world.workload("Deployment", "web", 1, preferring("node-1")).await;
    world.budget("web", "web", json!({"maxUnavailable": 0})).await;
}

/// A world with one node and a namespace admin.
pub async fn tenancy() -> (World, Tenant) {
    let world = world(1).await;
    let tenant = world.tenant(&world.namespace).await;
    (world, tenant)
}

/// Runs a command as the tenant, and returns all that it printed.
pub async fn run(world: &World, tenant: &Tenant, arguments: &[&str], code: i32) -> String {
    let ran = world.keelson_as(&tenant.kubeconfig, &[arguments, &["-n", &tenant.namespace]].concat()).await;
    assert_eq!(ran.code, code, "{arguments:?}: {ran:#?}");
    ran.stdout + &ran.stderr
}

pub async fn apply(world: &World, tenant: &Tenant, set: &str, objects: &[Value], flags: &[&str], code: i32) -> String {
    run(world, tenant, &[&["apply", set, "-f", &world.file(objects)], flags].concat(), code).await
}

/// Where an object lives, if its manifest leaves the namespace to the world.
pub fn path_in(world: &World, object: &Value) -> String {
    path_of(&merged(object.clone(), json!({"metadata": {"namespace": world.namespace}})))
}

pub async fn live(world: &World, object: &Value) -> Value {
    world.api.get(&path_in(world, object)).await
}
