//! What starts a surge and what does not, and what the controller reports.

use super::support::*;

#[tokio::test]
async fn opt_outs_and_the_system_namespaces_are_left_alone() {
    let world = surge_world(2).await;
    let off = json!({"keelson.dev/surge": "false"});
    let mut cases = vec![("kube-system".to_owned(), json!({})), ("keelson-system".to_owned(), json!({}))];
    for field in ["labels", "annotations"] {
        let namespace = format!("{}-{field}", world.namespace);
        world.add_namespace(&namespace).await;
        world.api.patch(&format!("/api/v1/namespaces/{namespace}"), json!({"metadata": {field: off}})).await;
        cases.extend([(namespace, json!({})), (world.namespace.clone(), json!({field: off}))]);
    }
    let ordinary = lone_pod(&world).await;
    let _operator = world.start_surge_controller(&[]).await;

    for (number, (namespace, marks)) in cases.iter().enumerate() {
        let app = format!("app-{number}");
        let extra = json!({"metadata": {"namespace": namespace}, "spec": {"template": {"metadata": marks}}});
        let path = world.deploy(&app, 1, extra).await;
        let pod =
            world.api.list(&format!("/api/v1/namespaces/{namespace}/pods?labelSelector=app%3D{app}")).await.remove(0);
        evict(&world, &pod).await.unwrap_or_else(|refusal| panic!("{namespace} {marks}: {refusal:?}"));
        world.api.delete(&path).await;
    }
    assert_held(evict(&world, &ordinary).await);
    world.event("Pod", name(&ordinary), "SurgeStarted").await;
    let events = world.api.list("/api/v1/events?fieldSelector=reason%3DSurgeSkipped").await;
    assert!(events.iter().all(|event| !text(&event["involvedObject"]["name"]).starts_with("app-")), "{events:?}");
}

#[tokio::test]
async fn the_callers_uid_precondition_and_grace_period_hold() {
    let world = surge_world(2).await;
    let old = lone_pod(&world).await;
    let _pair = Pair::start(&world, &[]).await;
    let options = |uid: &Value| json!({"deleteOptions": {"preconditions": {"uid": uid}, "gracePeriodSeconds": 7}});

    assert_eq!(evict_with(&world.api, &old, options(&json!("an-earlier-pod"))).await.unwrap_err().code, 409);
    assert_untouched(&world, &old).await;

    assert_held(evict_with(&world.api, &old, options(&old["metadata"]["uid"])).await);
    world.linger_pods("web", true);
    world.stall_pods("web", false);
    let grace = async || world.api.get(&pod_path(&old)).await["metadata"]["deletionGracePeriodSeconds"].as_i64();
    assert_eq!(until("the eviction", grace).await, 7);
}

#[tokio::test]
async fn a_review_without_the_token_starts_nothing() {
    let world = surge_world(2).await;
    let old = lone_pod(&world).await;
    let pair = Pair::start(&world, &[]).await;
    for webhook in &pair.webhooks {
        for path in ["/", "/wrong", &pair.path[..pair.path.len() - 1]] {
            match webhook.try_create(path, review_of(&old)).await {
                Ok(answer) => assert_eq!(answer["response"]["allowed"], true, "{path}"),
                Err(refusal) => assert!((400..500).contains(&refusal.code), "{path}: {refusal:?}"),
            }
        }
    }
    assert_untouched(&world, &old).await;

    assert_eq!(pair.review(1, &old).await["allowed"], false);
    until_surging(&world, &old).await;
}

#[tokio::test]
async fn events_and_metrics_tell_of_a_surge_and_of_a_pod_that_could_not_have_one() {
    let world = surge_world(2).await;
    let old = lone_pod(&world).await;
    world.deploy("single", 1, json!({"spec": {"strategy": {"type": "Recreate"}}})).await;
    let pair = Pair::start(&world, &[]).await;
    let becomes = async |replica: &Operator, series: &str, value: f64| {
        until(&format!("{series} to be {value}"), async || replica.metric(series) == Some(value)).await;
    };
    // An alert on an increase misses a counter's first step unless it starts at 0.
    assert_eq!(pair.leader.metric(r#"keelson_surges_total{outcome="aborted"}"#), Some(0.0));
    assert_eq!(pair.standby.metric("keelson_surge_webhook_reachable"), Some(0.0));

    assert_held(evict(&world, &old).await);
    becomes(&pair.standby, r#"keelson_surge_reviews_total{answer="held"}"#, 1.0).await;
    becomes(&pair.leader, r#"keelson_surges_total{outcome="started"}"#, 1.0).await;
    becomes(&pair.leader, "keelson_surge_pods_waiting", 1.0).await;
    world.stall_pods("web", false);
    becomes(&pair.leader, r#"keelson_surges_total{outcome="succeeded"}"#, 1.0).await;
    becomes(&pair.leader, "keelson_surge_pods_waiting", 0.0).await;
    for reason in ["SurgeStarted", "SurgeSucceeded"] {
        world.event("Pod", name(&old), reason).await;
        assert_says(&world.event("Deployment", "web", reason).await, &[name(&old)]);
    }

    evict(&world, &world.pods("single").await[0]).await.unwrap();
    warning(&world, "Deployment", "single", "SurgeSkipped").await;
    becomes(&pair.standby, r#"keelson_surge_reviews_total{answer="skipped"}"#, 1.0).await;
}

#[tokio::test]
async fn at_rest_and_for_a_pod_with_a_stand_in_it_calls_only_its_lease() {
    let world = surge_world(3).await;
    world.deploy("web", 2, apart("web", &["node-1", "node-2"])).await;
    let _pair = Pair::start(&world, &["--lease-duration=6s"]).await;
    let is_lease = |call: &Value| call["objectRef"]["resource"] == "leases";
    let others = || Vec::from_iter(surge_calls(&world).into_iter().filter(|call| !is_lease(call)));
    let until_renewals = async |more: usize| {
        let renewals = || surge_calls(&world).iter().filter(|call| is_lease(call) && call["verb"] == "patch").count();
        let before = renewals();
        until("the Lease to be renewed", async || renewals() >= before + more).await;
    };
    until_renewals(1).await;
    let before = others().len();

    evict(&world, &pod_on(&world, "web", "node-1").await).await.unwrap();
    until_renewals(4).await;
    assert_eq!(others()[before..], [] as [Value; 0]);
}
