//! Admission cannot lock up a cluster, serve stale rules for long, or be called by anyone but the API server.

use keelson_testbed::process::free_port;

use crate::support::*;

const SECRET: &str = "/api/v1/namespaces/keelson-system/secrets/keelson-admission-tls";

async fn registration(world: &World) -> Value {
    world.api.get(&format!("{WEBHOOKS}/keelson-admission")).await
}

#[tokio::test]
async fn while_keelson_is_down_only_what_a_fail_closed_step_matches_is_refused() {
    let (world, server, operator) = world_with_admission(1).await;
    let (guarded, plain) = (format!("{}-guarded", world.namespace), world.namespace.as_str());
    world.add_namespace(&guarded).await;
    world.api.patch(&format!("/api/v1/namespaces/{guarded}"), json!({"metadata": {"labels": {"guard": "yes"}}})).await;
    let leases = json!({"apiGroups": ["coordination.k8s.io", "keelson.dev"], "apiVersions": ["v1", "v1alpha1"], "resources": ["leases", "admissionsteps"], "operations": ["CREATE", "DELETE"]});
    world.api.active_step("audit", server.step("append/audit", json!({"failurePolicy": "Ignore"}))).await;
    world
        .api
        .active_step(
            "by-namespace",
            server.step("append/ns", json!({"namespaceSelector": {"matchLabels": {"guard": "yes"}}})),
        )
        .await;
    world
        .api
        .active_step(
            "by-object",
            server.step("append/object", json!({"objectSelector": {"matchLabels": {"guard": "yes"}}})),
        )
        .await;
    world.api.active_step("locks", server.step("deny", json!({"rules": [leases]}))).await;
    let cases = [(plain, false), (plain, true), (&guarded, false), ("kube-system", true), ("keelson-system", true)];
    let outcomes = async || {
        let mut outcomes = Vec::new();
        for (namespace, labelled) in cases {
            let labels = if labelled { json!({"guard": "yes"}) } else { json!({}) };
            outcomes.push(trail_in(&world.api, namespace, labels).await.unwrap_or("refused".into()));
        }
        outcomes
    };
    assert_eq!(outcomes().await, ["audit", "audit object", "audit ns", "", ""]);
    let registered = registration(&world).await;
    assert!(
        items(&registered["webhooks"]).iter().all(|entry| !entry["rules"].to_string().contains("coordination.k8s.io"))
    );

    drop(operator);
    assert_eq!(outcomes().await, ["", "refused", "refused", "", ""]);
    world
        .api
        .try_create(
            &format!("/apis/coordination.k8s.io/v1/namespaces/{guarded}/leases"),
            json!({"metadata": {"name": "lock"}}),
        )
        .await
        .unwrap();
    world.pod("unmatched", "node-1", json!({})).await;
    world.api.delete(&format!("{STEPS}/locks")).await;
}

#[tokio::test]
async fn a_namespace_that_was_labelled_a_moment_ago_is_not_missed() {
    let (world, server) = (world(0).await, StepServer::start("127.0.0.1", &[]).await);
    let (proxy, port) = (Proxy::start(&world, &world.account("admission").await).await, free_port());
    let _operator = world.spawn_admission(&proxy.kubeconfig, port, port, &[]);
    world
        .api
        .active_step("mesh", server.step("append/mesh", json!({"namespaceSelector": {"matchLabels": {"mesh": "on"}}})))
        .await;
    assert_eq!((trail(&world).await.unwrap().as_str(), server.calls()), ("", 0));
    proxy.freeze_watches("/namespaces?");
    world
        .api
        .patch(&format!("/api/v1/namespaces/{}", world.namespace), json!({"metadata": {"labels": {"mesh": "on"}}}))
        .await;
    until("the step to run", async || trail(&world).await.unwrap() == "mesh").await;
}

#[tokio::test]
async fn a_replica_that_is_cut_off_refuses_what_fails_closed_and_recovers_by_itself() {
    let (world, server) = (world(0).await, StepServer::start("127.0.0.1", &[]).await);
    let (proxy, port) = (Proxy::start(&world, &world.account("admission").await).await, free_port());
    let away = || proxy.refuse(|_| true, json!({"code": 503, "message": "away"}));
    away();
    let operator = world.spawn_admission(&proxy.kubeconfig, port, port, &[]);
    operator.process.logged("away").await;
    assert!(!operator.is_ready());
    proxy.heal();
    world
        .api
        .active_step(
            "closed",
            server.step("append/closed", json!({"objectSelector": {"matchLabels": {"guard": "yes"}}})),
        )
        .await;
    world.api.active_step("open", server.step("append/open", json!({"failurePolicy": "Ignore"}))).await;
    let guarded = async || trail_in(&world.api, &world.namespace, json!({"guard": "yes"})).await;

    away();
    let cut = std::time::Instant::now();
    let refusal = until("the refusal", async || {
        // By when it was sent, so that a slow machine cannot fail this.
        let (sent, answer) = (cut.elapsed(), guarded().await);
        assert!(answer.is_err() || sent.as_secs() < 6);
        answer.err()
    })
    .await;
    assert_says(&refusal, &["no fresh read", "5s"]);
    assert!(!operator.is_ready() && trail(&world).await.unwrap() == "open");
    proxy.heal();
    until("the recovery", async || guarded().await.is_ok_and(|trail| trail == "closed open")).await;
}

#[tokio::test]
async fn a_step_is_not_active_while_the_api_server_cannot_reach_keelson() {
    let (world, server) = (world(0).await, StepServer::start("127.0.0.1", &[]).await);
    let _operator = world.spawn_admission(&world.account("admission").await, free_port(), free_port(), &[]);
    assert_eq!(world.api.step("step", server.step("warn", json!({}))).await["conditions"][0]["reason"], "ProbeFailed");
}

#[tokio::test]
async fn replicas_share_an_authority_that_rotates_and_comes_back_with_no_failed_request() {
    let (world, server) = (world(0).await, StepServer::start("127.0.0.1", &[]).await);
    let (account, serving) = (world.account("admission").await, free_port());
    let leader = world.spawn_admission(&account, free_port(), serving, &["--rotate-after=2s"]);
    until("the leader", async || leader.leads()).await;
    let standby = world.spawn_admission(&account, serving, serving, &[]);
    until("the standby", async || standby.is_ready()).await;
    world.api.active_step("step", server.step("append/seen", json!({}))).await;
    let mut bundles = std::collections::BTreeSet::new();
    until("several rotations", async || {
        assert_eq!(trail(&world).await.unwrap(), "seen");
        if bundles.insert(registration(&world).await["webhooks"][0]["clientConfig"]["caBundle"].to_string())
            && bundles.len() == 2
        {
            world.api.delete(SECRET).await;
        }
        bundles.len() == 6
    })
    .await;
}

#[tokio::test]
async fn a_registration_that_is_edited_or_deleted_is_put_back_and_goes_with_the_component() {
    let (mut world, server, operator) = world_with_admission(0).await;
    world.discard_plane_afterwards();
    world.api.active_step("step", server.step("append/seen", json!({}))).await;
    let (path, before) = (format!("{WEBHOOKS}/keelson-admission"), registration(&world).await);
    world.api.patch(&path, json!({"webhooks": []})).await;
    until("the repair", async || registration(&world).await["webhooks"] == before["webhooks"]).await;
    world.api.delete(&path).await;
    until("the repair", async || registration(&world).await["webhooks"] == before["webhooks"]).await;

    drop(operator);
    world.plane().kubectl(&["delete", "-k", "deploy/components/admission", "--ignore-not-found"]).unwrap();
    until("the cluster to take writes", async || trail(&world).await.is_ok()).await;
}

#[tokio::test]
async fn what_aks_adds_to_the_registration_stays_through_keelsons_own_writes() {
    let (world, server, _operator) = world_with_admission(0).await;
    world.api.active_step("first", server.step("append/first", json!({}))).await;
    let theirs = json!({"key": "kubernetes.azure.com/managedby", "operator": "NotIn", "values": ["aks"]});
    let mut webhooks = registration(&world).await["webhooks"].take();
    for entry in webhooks.as_array_mut().unwrap() {
        entry["namespaceSelector"]["matchExpressions"].as_array_mut().unwrap().push(theirs.clone());
    }
    let edited = world.api.patch(&format!("{WEBHOOKS}/keelson-admission"), json!({"webhooks": webhooks})).await;
    world.api.active_step("second", server.step("append/second", json!({}))).await;

    let after = registration(&world).await;
    let has_theirs = |entry: &Value| items(&entry["namespaceSelector"]["matchExpressions"]).contains(&theirs);
    assert!(items(&after["webhooks"]).iter().all(has_theirs), "{after}");
    assert_eq!(after["metadata"]["generation"], edited["metadata"]["generation"].as_u64().unwrap() + 1);
    assert_eq!(trail(&world).await.unwrap(), "first second");
}

#[tokio::test]
async fn only_the_secret_path_reaches_the_chain_and_a_huge_body_is_refused_unread() {
    let (world, server, _operator) = world_with_admission(0).await;
    world.api.active_step("step", server.step("append/seen", json!({}))).await;
    let url = text(&registration(&world).await["webhooks"][0]["clientConfig"]["url"]).to_owned();
    let resource = json!({"group": "", "version": "v1", "resource": "configmaps"});
    let review = json!({"request": {"uid": "1", "operation": "CREATE", "namespace": "n", "resource": resource, "object": {"metadata": {}}}}).to_string();
    let post = async |url: &str, body: &str, header: &str| {
        let flags = [
            "--silent",
            "--insecure",
            "--noproxy",
            "*",
            "--max-time",
            "20",
            "--output",
            "/dev/null",
            "--write-out",
            "%{http_code}",
        ];
        let output = tokio::process::Command::new("curl")
            .args(flags)
            .args(["--header", header, "--data", body, url])
            .output()
            .await;
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    let token = url.rsplit('/').nth(2).unwrap();
    for guess in
        [url.replace(token, &"0".repeat(32)), url.replace(token, ""), url[..url.find(token).unwrap()].to_owned()]
    {
        assert_eq!(post(&guess, &review, "accept: */*").await, "404");
    }
    assert_eq!(
        [post(&url, "{}", "content-length: 8000000").await, post(&url, "[", "accept: */*").await],
        ["413", "400"]
    );
    assert_eq!(server.calls(), 0);
    assert_eq!((post(&url, &review, "accept: */*").await.as_str(), server.calls()), ("200", 1));
}

/// Otherwise new nodes would keep their not-ready taint, and Keelson could be scheduled nowhere.
#[tokio::test]
async fn the_node_controller_can_write_to_nodes_while_a_fail_closed_step_on_them_is_down() {
    let (world, server, operator) = world_with_admission(1).await;
    let nodes = json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["nodes"], "operations": ["UPDATE"]});
    world.api.active_step("nodes", server.step("append/nodes", json!({"rules": [nodes]}))).await;
    drop(operator);
    let taint = ["taint", "node", "node-1", "example=yes:NoSchedule", "--dry-run=server"];
    assert_says(&world.plane().kubectl(&taint).unwrap_err().to_string(), &["closed.admission.keelson.dev"]);
    world.plane().kubectl(&[&taint[..], &["--as=system:serviceaccount:kube-system:node-controller"]].concat()).unwrap();
}

#[tokio::test]
async fn the_controllers_token_creates_only_its_own_opaque_secret() {
    let world = world(0).await;
    let controller = Api::connect(&world.account("admission").await).await;
    let (secrets, own) = SECRET.rsplit_once('/').unwrap();
    let path = format!("{secrets}?dryRun=All");
    let of_account = json!({"name": own, "annotations": {"kubernetes.io/service-account.name": "default"}});
    for secret in [
        json!({"metadata": {"name": "other"}}),
        json!({"metadata": {"generateName": own}}),
        json!({"metadata": of_account, "type": "kubernetes.io/service-account-token"}),
    ] {
        let refusal = controller.try_create(&path, secret).await.unwrap_err();
        assert_says(&refusal.message, &["may create only the Secret keelson-admission-tls"]);
    }
    controller.try_create(&path, json!({"metadata": {"name": own}})).await.unwrap();
}
