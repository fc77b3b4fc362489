//! The manifests, the rights in them, and what happens when either is missing.

use keelson_testbed::{repository, world::http_get};

use crate::support::*;

#[tokio::test]
async fn an_agents_token_writes_only_its_own_nodes_status() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    let pods = "/api/v1/namespaces/keelson-system/pods?labelSelector=app.kubernetes.io/name%3Dkeelson-agent&fieldSelector=spec.nodeName%3Dnode-1";
    let pod = until("the agent's pod", async || world.api.list(pods).await.pop()).await;
    let bound_to = json!({"apiVersion": "v1", "kind": "Pod", "name": name(&pod)});
    let agent = Api::connect(&world.plane().account("keelson-system", "keelson-agent", bound_to).await).await;
    let unbound = Api::connect(&world.account("agent").await).await;
    let (report, order) = (json!({"status": {"version": "x"}}), json!({"spec": {"turn": "x"}}));

    agent.try_patch(&format!("{AGENTS}/node-1/status"), report.clone()).await.unwrap();
    for refused in [
        agent.try_patch(&format!("{AGENTS}/node-2/status"), report.clone()).await,
        unbound.try_patch(&format!("{AGENTS}/node-1/status"), report).await,
        agent.try_patch(&format!("{AGENTS}/node-1"), order).await,
        agent.try_patch(&world.node(1).path(), json!({"spec": {"unschedulable": true}})).await,
        agent.try_create(&format!("/api/v1/namespaces/keelson-system/pods/{}/eviction", name(&pod)), json!({})).await,
    ] {
        assert_eq!(refused.unwrap_err().code, 403);
    }

    let (spec, container) = (&pod["spec"], &pod["spec"]["containers"][0]["securityContext"]);
    assert!(spec["hostPID"].is_null() && spec["hostNetwork"].is_null() && container["privileged"].is_null());
    assert_eq!(
        (&container["capabilities"], &container["readOnlyRootFilesystem"]),
        (&json!({"drop": ["ALL"]}), &json!(true))
    );
}

#[tokio::test]
async fn the_controllers_token_changes_only_marks_and_the_cordon() {
    let world = world(1).await;
    let controller = Api::connect(&world.account("reboot").await).await;
    let node = world.node(1).path();
    world.api.patch(&node, json!({"metadata": {"annotations": {"keelson.dev/hold": "true"}}})).await;
    let marks = json!({"metadata": {"annotations": {"keelson.dev/turn": "x"}}, "spec": {"unschedulable": true}});
    controller.try_patch(&node, marks).await.unwrap();
    for patch in [
        json!({"metadata": {"labels": {"pool": "mine"}}}),
        json!({"metadata": {"annotations": {"example.com/x": "y"}}}),
        json!({"metadata": {"annotations": {"keelson.dev/hold": null}}}),
        json!({"metadata": {"finalizers": ["example.com/x"]}}),
        json!({"spec": {"taints": [{"key": "x", "effect": "NoExecute"}]}}),
        json!({"spec": {"taints": [{"key": "keelson.dev/reboot-pending", "effect": "NoExecute"}]}}),
    ] {
        assert_says(&controller.try_patch(&node, patch).await.unwrap_err().message, &["the reboot controller may"]);
    }
    let pod = world.pod("app", "node-1", json!({})).await;
    for patch in [json!({"metadata": {"labels": {"app": null}}}), json!({"spec": {"activeDeadlineSeconds": 1}})] {
        assert_eq!(controller.try_patch(&pod, patch).await.unwrap_err().code, 403);
    }
}

#[tokio::test]
async fn the_controllers_token_moves_a_pod_only_between_its_replica_set_and_its_deployment() {
    let world = world(1).await;
    let controller = Api::connect(&world.account("reboot").await).await;
    let deployment = world.api.get(&world.deploy("web", 1, json!({})).await).await;
    let pod = world.pods("web").await.remove(0);
    let path = format!("/api/v1/namespaces/{}/pods/{}?dryRun=All", world.namespace, name(&pod));
    let owner = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web", "uid": deployment["metadata"]["uid"], "controller": true});
    let record = json!([owner["uid"], pod["metadata"]["ownerReferences"][0]["uid"]]).to_string();
    let detach = async |owners: Value| {
        let labels = json!({"pod-template-hash": null, "keelson.dev/surged": "t"});
        let metadata =
            json!({"labels": labels, "annotations": {"keelson.dev/detachment": record}, "ownerReferences": owners});
        controller.try_patch(&path, json!({"metadata": metadata})).await
    };
    detach(json!([owner])).await.unwrap();
    let changes = [
        json!({"name": "other"}),
        json!({"uid": "0"}),
        json!({"kind": "StatefulSet"}),
        json!({"blockOwnerDeletion": true}),
    ];
    let stranger = merged(owner.clone(), json!({"uid": "0", "controller": false}));
    for owners in changes
        .map(|change| json!([merged(owner.clone(), change)]))
        .into_iter()
        .chain([json!([]), json!([owner, stranger])])
    {
        assert_says(&detach(owners).await.unwrap_err().message, &["may only move a pod"]);
    }
}

#[tokio::test]
async fn no_agent_is_sent_to_a_virtual_node() {
    let mut world = world(0).await;
    let labels = json!({"kubernetes.io/os": "linux", "type": "virtual-kubelet"});
    world.api.try_create("/api/v1/nodes", json!({"metadata": {"name": "virtual", "labels": labels}})).await.unwrap();
    world.add_machine("node-1").await;
    let agents = async || {
        world
            .api
            .list("/api/v1/namespaces/keelson-system/pods?labelSelector=app.kubernetes.io/name%3Dkeelson-agent")
            .await
    };
    until("the real node's agent", async || agents().await.iter().any(is_ready)).await;
    assert!(!json!(agents().await).to_string().contains("\"virtual\""));
}

#[tokio::test]
async fn roles_hold_no_wildcard_and_the_controller_is_a_restricted_pod() {
    let world = world(0).await;
    let rendered = world.plane().kubectl(&["kustomize", "deploy/"]).unwrap();
    let objects: Vec<Value> = serde_saphyr::from_multiple(&rendered).unwrap();
    let roles: Vec<_> = objects.iter().filter(|object| text(&object["kind"]).ends_with("Role")).collect();
    assert!(roles.len() >= 3 && roles.iter().all(|role| !role["rules"].to_string().contains('*')));
    assert!(objects.iter().all(|object| object["kind"] != "CustomResourceDefinition"));
    assert_says(&rendered, &[&format!("image: keelson:{}", env!("CARGO_PKG_VERSION"))]);

    let restricted = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    world.api.patch(&format!("/api/v1/namespaces/{}", world.namespace), restricted).await;
    for controller in objects.iter().filter(|object| object["kind"] == "Deployment") {
        let mut spec = controller["spec"]["template"]["spec"].clone();
        spec["serviceAccountName"] = json!("default");
        let pod = json!({"metadata": {"name": name(controller)}, "spec": spec});
        world.api.try_create(&format!("/api/v1/namespaces/{}/pods?dryRun=All", world.namespace), pod).await.unwrap();
    }
}

#[tokio::test]
async fn a_missing_crd_or_right_is_one_message_with_its_remedy() {
    let mut world = world(2).await;
    world.discard_plane_afterwards();
    world.plane().kubectl(&["delete", "crd", "rebootledgers.keelson.dev"]).unwrap();
    let role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/keelson-reboot";
    let rules = world.api.get(role).await["rules"].to_string().replace("\"pods/eviction\",", "");
    world.api.patch(role, json!({"rules": serde_json::from_str::<Value>(&rules).unwrap()})).await;

    let operator = world.spawn_operator("reboot", &world.account("reboot").await, &[]);
    operator.process.logged("kubectl apply --server-side -f crds/").await;
    assert!(!operator.is_ready());
    assert_eq!(http_get(operator.port, "/healthz").unwrap().0, 200);
    let output = world.keelson(&["status"]).await;
    assert!(output.code == 1 && output.stderr.contains("CRDs are missing"), "{output:?}");

    world.plane().kubectl(&["apply", "--server-side", "-f", "crds/"]).unwrap();
    world.policy("all", json!({})).await;
    world.node(1).need_reboot();
    assert_says(
        &world.event("RebootPolicy", "all", "RebootBlocked").await,
        &["create pods/eviction", "kubectl apply -k deploy/"],
    );
    assert_eq!(world.peak_cordoned(), 0);

    world.plane().kubectl(&["apply", "-k", "deploy/"]).unwrap();
    world.reaches("node-1", "Succeeded").await;
    assert_eq!(operator.process.log().matches("ERROR").count(), 2, "{}", operator.process.log());
}

/// Every YAML block of the manual that is a whole object, and every file in `examples/`.
#[tokio::test]
async fn the_examples_are_accepted_and_no_policy_among_them_stalls() {
    let world = world(0).await;
    let _operator = world.start_operator().await;
    let read = |folder: &str| std::fs::read_dir(repository().join(folder)).unwrap().map(|entry| entry.unwrap().path());
    let mut examples = Vec::new();
    for path in read("docs")
        .chain(["examples", "examples/repair"].into_iter().flat_map(read))
        .chain([repository().join("README.md")])
        .filter(|path| path.is_file())
    {
        let text = std::fs::read_to_string(&path).unwrap();
        match path.extension().unwrap().to_str() {
            Some("md") => examples
                .extend(text.split("```yaml\n").skip(1).map(|rest| rest.split("```").next().unwrap().to_owned())),
            Some("yaml") => examples.push(text),
            _ => {}
        }
    }
    let mut accepted = 0;
    // The policies of one example may name each other.
    for example in &examples {
        let mut paths = Vec::new();
        let objects = serde_saphyr::from_multiple::<Value>(example).unwrap().into_iter();
        for mut object in objects.filter(|object| text(&object["apiVersion"]).starts_with("keelson.dev/")) {
            if object["metadata"]["namespace"].is_string() {
                object["metadata"]["namespace"] = json!(world.namespace);
            }
            let path = keelson_testbed::api::path_of(&object);
            let applied = world.api.apply(object).await;
            if applied["kind"] == "RebootPolicy" {
                let seen = async || {
                    Some(world.api.get(&path).await["status"].clone()).filter(|status| status["state"].is_string())
                };
                assert_ne!(until("the policy's status", seen).await["state"], "Stalled", "{applied}");
            }
            paths.push(path);
        }
        accepted += paths.len();
        for path in paths {
            world.api.delete(&path).await;
        }
    }
    assert!(accepted >= 5);
}
