//! What most tests need.

pub use keelson_testbed::{
    World,
    api::{
        AGENTS, ATTACHMENTS, Api, JOBS, LEASES, LEDGERS, POLICIES, PROVIDERS, REQUESTS, STEPS, UPGRADES, WEBHOOKS,
        items, name, path_of, text,
    },
    azure::{self, Azure, Effect, Reply, children},
    process::Signal,
    proxy::{Call, Proxy},
    tenant::Tenant,
    upgrades::{JOB_PODS, kernel_is},
    wait::until,
    webhooks::{StepServer, creating},
    workloads::{config_map, deployment, job, merged, pod_template, preferring, service},
    world::Operator,
};
pub use serde_json::{Value, json};

pub const KEELSON: &str = env!("CARGO_BIN_EXE_keelson");

pub async fn world(machines: usize) -> World {
    World::new(KEELSON, machines).await
}

/// A world with a leading operator and a policy named `all`.
pub async fn world_with_policy(machines: usize, policy: Value) -> (World, Operator) {
    let world = world(machines).await;
    world.policy("all", policy).await;
    let operator = world.start_operator().await;
    (world, operator)
}

/// A leading operator whose calls pass through a proxy.
pub async fn proxied_operator(world: &World, flags: &[&str]) -> (Proxy, Operator) {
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
    let output = world.keelson(arguments).await;
    assert_eq!(output.code, 0, "{output:?}");
    output.stdout
}

pub fn message(request: &Value) -> &str {
    text(&request["status"]["message"])
}

/// Waits until one of the node's NodeReboots says this, and returns it.
pub async fn says(world: &World, node: &str, what: &str) -> Value {
    until(&format!("the turn of {node} to say {what:?}"), async || {
        world.requests(node).await.into_iter().find(|request| message(request).contains(what))
    })
    .await
}

pub fn is_ready(pod: &Value) -> bool {
    pod["metadata"]["deletionTimestamp"].is_null() && pod["status"]["containerStatuses"][0]["ready"] == true
}

/// Waits until the app `web` has this many pods, each ready, unmarked and its ReplicaSet's.
pub async fn until_pods_are_owned(world: &World, replicas: usize) {
    until("every pod to be its ReplicaSet's", async || {
        let is_owned = |pod: &Value| {
            let marks = json!([pod["metadata"]["labels"], pod["metadata"]["annotations"]]).to_string();
            is_ready(pod)
                && pod["metadata"]["ownerReferences"][0]["kind"] == "ReplicaSet"
                && !["keelson.dev", "Prune"].iter().any(|mark| marks.contains(mark))
        };
        let pods = world.pods("web").await;
        pods.len() == replicas && pods.iter().all(is_owned)
    })
    .await;
}

/// The reboot controller's calls in this world, but for its Lease.
pub fn controller_calls(world: &World) -> Vec<Value> {
    let mut calls = world.audit();
    calls.retain(|call| {
        text(&call["user"]["username"]).ends_with("keelson-reboot") && call["objectRef"]["resource"] != "leases"
    });
    calls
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
pub async fn until_no_marks(world: &World) {
    until("every trace of every turn to go", async || {
        let mut traces = slots(world).await.len();
        for machine in &world.machines {
            let (node, agent) = (machine.node().await, machine.node_agent().await);
            traces += usize::from(node["spec"]["unschedulable"] == true || agent["spec"]["turn"].is_string());
            let marks = json!([node["metadata"]["annotations"], node["metadata"]["labels"], node["spec"]["taints"]])
                .to_string();
            traces += ["keelson.dev/", "exclude-from-external", "scale-down", "karpenter", "medik8s"]
                .iter()
                .filter(|mark| marks.contains(*mark))
                .count();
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
        let snapshots = machine.reboot_snapshots();
        assert!(
            matches!(&snapshots[..], [only] if only.cordoned && only.pods.is_empty()),
            "{}: {snapshots:?}",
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

/// The part of a workload that puts its pods on this node whenever it can.
pub fn on_node(node: &str) -> Value {
    json!({"spec": {"template": {"spec": preferring(node)}}})
}

/// A Deployment on node-1 that is not surged, and whose budget refuses every eviction.
pub async fn unevictable_pod(world: &World) {
    let unsurged = json!({"spec": {"template": {"metadata": {"annotations": {"keelson.dev/surge": "false"}}}}});
    world.deploy("web", 1, merged(on_node("node-1"), unsurged)).await;
    world.budget("web", "web", json!({"maxUnavailable": 0})).await;
}

/// A world with one node and a namespace admin.
pub async fn world_with_tenant() -> (World, Tenant) {
    let world = world(1).await;
    let tenant = world.tenant(&world.namespace).await;
    (world, tenant)
}

/// Runs a command as the tenant, and returns all that it printed.
pub async fn run(world: &World, tenant: &Tenant, arguments: &[&str], code: i32) -> String {
    let output = world.keelson_as(&tenant.kubeconfig, &[arguments, &["-n", &tenant.namespace]].concat()).await;
    assert_eq!(output.code, code, "{arguments:?}: {output:#?}");
    output.stdout + &output.stderr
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

/// A world with a simulated Azure, whose drift is looked for every second.
pub async fn world_with_cloud(machines: usize) -> (World, Azure, Operator) {
    let world = world(machines).await;
    let (azure, operator) = world.start_cloud(json!({"resyncInterval": "1s"})).await;
    (world, azure, operator)
}

/// A Service with nothing special, once it has its address.
pub async fn plain_service(world: &World, name: &str) -> String {
    world.balance(name, json!({}), json!({})).await;
    world.address(name).await
}

/// Waits until a condition's reason and message, joined by a colon, hold `text`.
pub async fn condition_says(world: &World, path: &str, kind: &str, text: &str) -> Value {
    until(&format!("{text:?} in {kind} of {path}"), async || {
        let says = |condition: &&Value| {
            condition["type"] == kind
                && format!("{}: {}", self::text(&condition["reason"]), self::text(&condition["message"])).contains(text)
        };
        items(&world.api.get(path).await["status"]["conditions"]).iter().find(says).cloned()
    })
    .await
}

/// Waits until the Service's condition and one of its Warnings hold `text`, and returns that Warning.
pub async fn held_by(world: &World, service: &str, text: &str) -> Value {
    assert_eq!(condition_says(world, &world.service_path(service), "LoadBalancerReady", text).await["status"], "False");
    warning(world, "Service", service, text).await
}

pub async fn warning(world: &World, kind: &str, object: &str, text: &str) -> Value {
    until(&format!("a Warning with {text:?} on {object}"), async || {
        let says = |event: &Value| {
            format!("{}: {}", self::text(&event["reason"]), self::text(&event["message"])).contains(text)
        };
        world.events(kind, object).await.into_iter().find(|event| event["type"] == "Warning" && says(event))
    })
    .await
}

pub async fn delete_service(world: &World, service: &str) {
    world.api.delete(&world.service_path(service)).await;
    until("the Service to go", async || world.api.get(&world.service_path(service)).await.is_null()).await;
}

pub async fn pool_becomes(azure: &Azure, ip: &str, members: &[&str]) {
    until(&format!("a pool of {members:?}"), async || {
        azure.cloud().route_to(ip, "Tcp", 80).is_some_and(|(_, _, pool)| pool == members)
    })
    .await;
}

/// Waits until the controller has read the cloud twice more, so that at least one whole pass lies between.
pub async fn until_full_sync(azure: &Azure) {
    let reads = || azure.calls(|call| call.is("GET", "networkSecurityGroups")).len();
    let before = reads();
    until("two more passes", async || reads() >= before + 2).await;
}

/// The numbers of public IPs, balancers, and security rules.
pub fn resource_counts(azure: &Azure) -> [usize; 3] {
    let cloud = azure.cloud();
    let rules = children(&cloud.all("networkSecurityGroups")[0], "securityRules").len();
    [cloud.all("publicIPAddresses").len(), cloud.all("loadBalancers").len(), rules]
}

/// A static public IP that somebody made by hand.
pub fn static_ip(azure: &Azure, group: &str, name: &str, extra: Value) -> Value {
    let body = json!({"location": "westeurope", "sku": {"name": "Standard"}, "properties": {"publicIPAllocationMethod": "Static"}});
    let mut cloud = azure.cloud();
    cloud.add_group(group);
    cloud.put(&azure::id_in(group, &format!("publicIPAddresses/{name}")), merged(body, extra))
}

/// A world with a server for steps, and an admission controller that leads.
pub async fn world_with_admission(machines: usize) -> (World, StepServer, Operator) {
    let world = world(machines).await;
    let (server, operator) = (StepServer::start("127.0.0.1", &[]).await, world.start_admission(&[]).await);
    (world, server, operator)
}

/// Creates a ConfigMap, and returns the names that steps have appended to it, or the refusal.
pub async fn trail_in(api: &Api, namespace: &str, labels: Value) -> Result<String, String> {
    let map = json!({"metadata": {"generateName": "map-", "labels": labels}});
    let created = api.try_create(&format!("/api/v1/namespaces/{namespace}/configmaps"), map).await;
    created.map(|map| text(&map["metadata"]["annotations"]["trail"]).into()).map_err(|refusal| refusal.message)
}

pub async fn trail(world: &World) -> Result<String, String> {
    trail_in(&world.api, &world.namespace, json!({})).await
}

/// Fails with all the violations at once.
#[track_caller]
pub fn assert_none(violations: impl IntoIterator<Item = String>) {
    let violations = Vec::from_iter(std::collections::BTreeSet::from_iter(violations));
    assert!(violations.is_empty(), "\n{}\n", violations.join("\n"));
}
