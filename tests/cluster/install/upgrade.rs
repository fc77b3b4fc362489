//! What the first release stored is carried on. The files in `upgrade/` hold its formats, and must never change.

use crate::support::*;

/// A file of stored objects, with `$NAME` where a value is known only once the test runs.
struct Fixture(Value);

impl Fixture {
    fn new(yaml: &str) -> Self {
        Self(serde_saphyr::from_str(yaml).unwrap())
    }

    fn fill(&mut self, placeholder: &str, value: &Value) {
        let filled = self.0.to_string().replace(placeholder, value.as_str().expect(placeholder));
        self.0 = serde_json::from_str(&filled).unwrap();
    }

    fn get(&self, key: &str) -> Value {
        let value = &self.0[key];
        assert!(!value.is_null() && !value.to_string().contains('$'), "{key} is incomplete: {value}");
        value.clone()
    }
}

fn uid(object: &Value) -> &Value {
    &object["metadata"]["uid"]
}

/// That release cleared the managed fields of its own objects.
async fn create_untracked(world: &World, object: Value) -> Value {
    let path = path_of(&world.api.apply(object).await);
    world.api.patch(&path, json!({"metadata": {"managedFields": [{}]}})).await
}

/// Leaves node-1 as the old operator did, with the replacement of its one pod not yet ready. Returns that pod's path.
async fn store_turn_in_mid_surge(world: &World) -> String {
    let (mut stored, machine) = (Fixture::new(include_str!("upgrade/turn.yaml")), world.node(1));
    world.policy("all", json!({})).await;
    let deployment = world.deploy("web", 1, on_node("node-1")).await;
    let (pod, node) = (world.pods("web").await.remove(0), machine.node().await);
    assert_eq!(pod["spec"]["nodeName"], "node-1");
    for (placeholder, value) in [
        ("$NAMESPACE", &pod["metadata"]["namespace"]),
        ("$POD_NAME", &pod["metadata"]["name"]),
        ("$HASH", &pod["metadata"]["labels"]["pod-template-hash"]),
        ("$REPLICA_SET_UID", &pod["metadata"]["ownerReferences"][0]["uid"]),
        ("$DEPLOYMENT_UID", uid(&world.api.get(&deployment).await)),
        ("$POLICY_UID", uid(&world.api.get(&format!("{POLICIES}/all")).await)),
        ("$NODE_UID", uid(&node)),
        ("$BOOT_ID", &node["status"]["nodeInfo"]["bootID"]),
        ("$LEASE_UID", uid(&world.api.apply(stored.get("lease")).await)),
    ] {
        stored.fill(placeholder, value);
    }

    machine.need_reboot();
    create_untracked(world, stored.get("agent")).await;
    machine.reported("Required").await;
    let request = create_untracked(world, stored.get("request")).await;
    world.api.patch(&format!("{}/status", path_of(&request)), json!({"status": stored.get("requestStatus")})).await;
    stored.fill("$REQUEST_UID", uid(&request));
    create_untracked(world, stored.get("ledger")).await;

    world.api.patch(&machine.path(), stored.get("nodePatch")).await;
    // By then the scheduler has seen the cordon too.
    until("the cordon's taint", async || !items(&machine.node().await["spec"]["taints"]).is_empty()).await;
    world.stall_pods("web", true);
    let path = format!("/api/v1/namespaces/{}/pods/{}", world.namespace, name(&pod));
    world.api.patch(&path, stored.get("podPatch")).await;
    until("the ReplicaSet to let go, and to make a replacement", async || {
        world.api.get(&path).await["metadata"]["ownerReferences"].is_null() && world.pods("web").await.len() == 2
    })
    .await;
    path
}

#[tokio::test]
async fn a_turn_in_mid_surge_ends_in_a_reboot_and_leaves_nothing_behind() {
    let world = world(2).await;
    let (old_pod, request) = (store_turn_in_mid_surge(&world).await, format!("{REQUESTS}/node-1-old"));
    let before = world.api.get(&request).await["status"].take();

    let _operator = world.start_operator().await;
    let status = until("the operator to take the turn over", async || {
        let status = world.api.get(&request).await["status"].take();
        (status["turn"]["podsListed"] == true && status["reason"] == "Surging").then_some(status)
    })
    .await;
    assert_eq!(status["turn"]["id"], before["turn"]["id"]);
    // An eviction that is wrongly due would follow within milliseconds.
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    assert!(is_ready(&world.api.get(&old_pod).await), "the pod must stay until its replacement is ready");

    world.stall_pods("web", false);
    let finished = world.reaches("node-1", "Succeeded").await;
    assert_eq!(name(&finished), "node-1-old");
    assert_eq!(finished["status"]["startedAt"], before["startedAt"], "it must be the same turn");
    assert_rebooted_once(&world, [1]);
    assert_eq!(world.api.get(&old_pod).await, Value::Null);
    until_pods_are_owned(&world, 1).await;
    until_no_marks(&world).await;
}

/// The ConfigMaps `dropped` and `kept` of a set, as the old release applied them.
struct OldSet {
    stored: Fixture,
    tenant: Tenant,
    dropped: Value,
    kept: Value,
}

impl OldSet {
    async fn store(world: &World, yaml: &str) -> Self {
        let mut stored = Fixture::new(yaml);
        let (namespace, manager) = (stored.get("namespace"), stored.get("fieldManager"));
        world.add_namespace(text(&namespace)).await;
        let tenant = world.tenant(text(&namespace)).await;
        let apply = async |object: Value| {
            let path = format!("{}?fieldManager={}", path_of(&object), text(&manager));
            tenant.api.send(http::Method::PATCH, &path, "application/apply-patch+yaml", &object).await.unwrap()
        };
        let objects = stored.get("objects");
        let (dropped, kept) = (apply(objects[0].clone()).await, apply(objects[1].clone()).await);
        stored.fill("$DROPPED_UID", uid(&dropped));
        stored.fill("$KEPT_UID", uid(&kept));
        Self { stored, tenant, dropped, kept }
    }

    /// Other digests would make every object of every set look changed after an upgrade.
    async fn assert_only_dropped_is_pruned(&self, old_inventory: &Value, new_inventory: &Value) {
        assert_eq!(self.tenant.api.get(&path_of(&self.dropped)).await, Value::Null);
        assert_eq!(self.tenant.api.get(&path_of(&self.kept)).await, self.kept);
        let identity = |entry: &Value| ["name", "uid", "digest", "fields"].map(|field| entry[field].clone());
        assert_eq!(Vec::from_iter(items(new_inventory).iter().map(identity)), [identity(&old_inventory[1])]);
    }
}

#[tokio::test]
async fn apply_prunes_by_an_old_inventory() {
    let world = world(0).await;
    let set = OldSet::store(&world, include_str!("upgrade/set.yaml")).await;
    let before = set.tenant.api.apply(set.stored.get("inventory")).await;

    apply(&world, &set.tenant, "shop", &[config_map("kept", "value")], &[], 0).await;
    let after = world.api.get(&path_of(&before)).await;
    let [old, new] = [before, after].map(|map| serde_json::from_str::<Value>(text(&map["data"]["objects"])).unwrap());
    set.assert_only_dropped_is_pruned(&old, &new).await;
}

#[tokio::test]
async fn a_bundle_prunes_by_an_old_inventory() {
    let world = world(0).await;
    let set = OldSet::store(&world, include_str!("upgrade/bundle.yaml")).await;
    let (dropped, kept, before) =
        (config_map("dropped", "value"), config_map("kept", "value"), set.stored.get("status"));
    let bundle = set.tenant.bundle("shop", json!({"resources": [dropped, kept]})).await;
    world.api.patch(&format!("{bundle}/status"), json!({"status": before})).await;
    // While no controller runs, so that only the old inventory names the dropped object.
    set.tenant.bundle("shop", json!({"resources": [kept]})).await;

    let _controller = world.start_bundle_controller().await;
    set.tenant.reaches("shop", "Ready").await;
    let after = world.api.get(&bundle).await["status"].take();
    set.assert_only_dropped_is_pruned(&before["inventory"], &after["inventory"]).await;
}
