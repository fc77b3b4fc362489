//! The cloud's own error, where the Service's owner looks.

use std::time::Duration;

use keelson_testbed::outside_data;

use crate::support::*;

const LABEL: &str = "azure-dns-label-name";

#[tokio::test]
async fn a_taken_label_shows_everywhere_once_and_a_free_one_gets_the_address() {
    let (world, tenant) = world_with_tenant().await;
    let (azure, _operator) = world.start_cloud(json!({})).await;
    let _bundles = world.start_bundle_controller().await;
    azure.cloud().taken_labels = ["shop1".into(), "shop2".into()].into();
    let with_label = |label: &str| json!({"resources": [azure::balanced("shop", json!({LABEL: label}), json!({}))]});
    tenant.bundle("shop", with_label("shop1")).await;

    let cause = "DnsRecordInUse: DNS record shop1.westeurope.cloudapp.azure.com is already used by another public IP.";
    let event = held_by(&world, "shop", cause).await;
    assert_eq!(event["reason"], "CreateOrUpdatePublicIPAddress");
    assert!(text(&event["message"]).starts_with(&format!("{cause} (HTTP 400, request id ")));
    until("a repeat", async || warning(&world, "Service", "shop", cause).await["count"].as_u64() > Some(1)).await;
    for command in [&["describe", "service", "shop"][..], &["events", "--for", "service/shop"]] {
        let shown = world.plane().kubectl(&[command, &["-n", &world.namespace]].concat()).unwrap();
        assert_says(&shown, &["CreateOrUpdatePublicIPAddress", "(x"]);
        assert_eq!(shown.matches(cause).count(), 1, "{shown}");
    }
    let bundle = format!("/apis/keelson.dev/v1alpha1/namespaces/{}/bundles/shop", world.namespace);
    condition_says(&world, &bundle, "Ready", cause).await;
    assert_says(
        &world.keelson_as(&tenant.kubeconfig, &["why", "bundle/shop", "-n", &world.namespace]).await.stdout,
        &[cause],
    );

    tenant.bundle("shop", with_label("shop2")).await;
    assert_ne!(name(&held_by(&world, "shop", "shop2.westeurope").await), name(&event));
    tenant.bundle("shop", with_label("shop3")).await;
    world.address("shop").await;
    tenant.reaches("shop", "Ready").await;
}

/// Makes the Service's next attempt happen at once.
async fn touch(world: &World, service: &str, round: usize) {
    world.balance(service, json!({LABEL: format!("label-{round}")}), json!({})).await;
}

#[tokio::test]
#[ignore = "needs the public data in ../shared/data"]
async fn every_reported_error_becomes_an_event_with_its_cause() {
    let file = outside_data("azure/errors.jsonl");
    let world = world(1).await;
    let (azure, _operator) = world.start_cloud(json!({})).await;
    for (round, line) in azure::json_lines(&file).into_iter().enumerate() {
        let lower: Value = serde_json::from_str(
            &line["body"]
                .to_string()
                .replace("\"Error\"", "\"error\"")
                .replace("\"Details\"", "\"details\"")
                .replace("\"Code\"", "\"code\"")
                .replace("\"Message\"", "\"message\""),
        )
        .unwrap();
        let innermost = items(&lower["error"]["details"]).first().unwrap_or(&lower["error"]);
        let cause = match text(&line["api"]) {
            "entra" => format!(
                "SignIn: {}: {}",
                text(&line["code"]),
                text(&lower["error_description"]).lines().next().unwrap()
            ),
            _ => {
                format!("CreateOrUpdatePublicIPAddress: {}: {}", text(&innermost["code"]), text(&innermost["message"]))
            }
        };
        let reply = Reply::new(line["status"].as_u64().unwrap() as u16, &line["body"]).with("retry-after", 0);
        {
            let mut cloud = azure.cloud();
            cloud.heal();
            match text(&line["api"]) {
                "arm-poll" => cloud.inject(move |call| {
                    call.is("PUT", "publicIPAddresses").then(|| Effect::FailLate(line["body"].clone()))
                }),
                "entra" => {
                    cloud.tokens.clear();
                    cloud.refuse("POST", "token", reply);
                }
                _ => cloud.refuse("PUT", "publicIPAddresses", reply),
            }
        }
        touch(&world, "shop", round).await;
        assert_says(text(&warning(&world, "Service", "shop", &cause).await["message"]), &["request id "]);
    }
}

#[tokio::test]
async fn a_reply_of_any_shape_gives_a_useful_event_that_fits() {
    let world = world(1).await;
    let (azure, _operator) = world.start_cloud(json!({})).await;
    let huge = json!({"error": {"code": "Huge", "message": "é".repeat(10 << 20)}}).to_string();
    let deep = format!(r#"{{"error": {{"code": "Deep", "message": "Down.", "details": {}"#, "[".repeat(5000));
    for (round, (status, body, expected)) in [
        (502, "<html><h1>Gateway \x1b[2J down</h1></html>", "BadGateway: Gateway  [2J down"),
        (503, "", "ServiceUnavailable: Azure gave no reason"),
        (400, &huge, "Huge: éé"),
        (400, &deep, "Deep: Down."),
    ]
    .into_iter()
    .enumerate()
    {
        azure.cloud().heal();
        azure.cloud().refuse("PUT", "publicIPAddresses", Reply { status, body: body.into(), ..Reply::default() });
        touch(&world, "shop", round).await;
        let event = held_by(&world, "shop", expected).await;
        assert!(text(&event["message"]).len() <= 1024 && text(&event["message"]).contains("request id"), "{event}");
    }
}

#[tokio::test]
async fn throttling_pauses_its_kind_of_call_and_a_busy_resource_only_itself() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    let busy = Reply::nested(429, "RetryableError", "RetryableErrorDueToAnotherOperation", "It is busy.");
    azure.cloud().inject(move |call| {
        call.body.contains("busy-label").then(|| Effect::Reply(busy.clone().with("retry-after", 600)))
    });
    world.balance("busy", json!({LABEL: "busy-label"}), json!({})).await;
    held_by(&world, "busy", "RetryableErrorDueToAnotherOperation").await;
    plain_service(&world, "other").await;

    let subscription = Reply::error(429, "SubscriptionRequestsThrottled", "Spent.");
    let provider = Reply::nested(429, "OperationNotAllowed", "TooManyRequests", "Spent.");
    for (service, reply) in [("a", subscription), ("b", provider)] {
        let mut reply = Some(reply.with("retry-after", 3));
        azure.cloud().inject(move |call| reply.take_if(|_| call.method == "PUT").map(Effect::Reply));
        world.balance(service, json!({}), json!({})).await;
        held_by(&world, service, "Spent.").await;
        plain_service(&world, &format!("{service}-next")).await;
        world.address(service).await;
        let writes = azure.calls(|call| call.method == "PUT");
        let refused = writes.iter().rposition(|call| call.status == 429).unwrap();
        assert!(writes[refused + 1].at - writes[refused].at >= Duration::from_secs(3));
    }
    assert_eq!(azure.calls(|call| call.body.contains("busy-label")).len(), 1);
}

#[tokio::test]
async fn one_bad_service_blocks_no_other_whether_or_not_azure_names_it() {
    let (world, azure) = (world(1).await, Azure::start(None).await);
    world.set_azure_config(azure.config()).await;
    world.use_azure(&azure, json!({})).await;
    let late = json!({"status": "Failed", "error": {"code": "Late", "message": "It went wrong."}});
    azure.cloud().inject(move |call| match call.method.as_str() {
        "PUT" if call.body.contains("\"frontendPort\":666") => {
            Some(Effect::Reply(Reply::error(400, "Early", "Something is wrong.")))
        }
        "PUT" if call.body.contains("\"frontendPort\":667") => Some(Effect::FailLate(late.clone())),
        "PUT" if call.body.contains("stuck-label") => Some(Effect::Hang),
        _ => None,
    });
    world.balance("early", json!({}), json!({"ports": [{"port": 666}]})).await;
    world.balance("late", json!({}), json!({"ports": [{"port": 667}]})).await;
    world.balance("stuck", json!({LABEL: "stuck-label"}), json!({})).await;
    for good in ["a", "b", "c", "d"] {
        world.balance(good, json!({}), json!({})).await;
    }
    let _operator = world.start_cloud_controller().await;
    held_by(&world, "early", "CreateOrUpdateLoadBalancer: Early").await;
    held_by(&world, "late", "CreateOrUpdateLoadBalancer: Late").await;
    for good in ["a", "b", "c", "d"] {
        pool_becomes(&azure, &world.address(good).await, &["10.0.0.1"]).await;
        assert!(world.events("Service", good).await.iter().all(|event| event["type"] == "Normal"));
    }
    azure.cloud().heal();
    world.address("stuck").await;
    assert_eq!(azure.calls(|call| call.body.contains("stuck-label")).len(), 1);
}

#[tokio::test]
async fn a_quota_shows_on_the_provider_and_lets_through_as_many_as_fit() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    azure.cloud().frontend_limit = 2;
    for service in ["a", "b", "c"] {
        world.balance(service, json!({}), json!({})).await;
    }
    let provider = format!("{PROVIDERS}/azure");
    assert_eq!(condition_says(&world, &provider, "QuotaExceeded", "CountLimitReached").await["status"], "True");
    until("two of three", async || {
        let status = &world.api.get(&provider).await["status"];
        status["services"] == 3 && status["waiting"] == 1
    })
    .await;
    azure.cloud().frontend_limit = 3;
    condition_says(&world, &provider, "QuotaExceeded", "WithinQuota").await;
}

#[tokio::test]
async fn a_change_that_fails_late_is_taken_back_and_the_old_port_goes_on_serving() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    let ip = plain_service(&world, "shop").await;
    azure.cloud().inject(|call| {
        call.body.contains("\"frontendPort\":667").then(|| Effect::FailLate(json!({"status": "Failed"})))
    });
    world.balance("shop", json!({}), json!({"ports": [{"port": 667}]})).await;
    held_by(&world, "shop", "CreateOrUpdateLoadBalancer: Failed").await;
    pool_becomes(&azure, &ip, &["10.0.0.1"]).await;
    plain_service(&world, "other").await;
}

#[tokio::test]
async fn many_refused_nodes_neither_freeze_the_pool_nor_are_tried_at_every_pass() {
    let (world, azure, _operator) = world_with_cloud(2).await;
    let ip = plain_service(&world, "shop").await;
    for number in 1..=10 {
        let status = json!({"addresses": [{"type": "InternalIP", "address": format!("192.168.0.{number}")}]});
        world
            .api
            .try_create("/api/v1/nodes", json!({"metadata": {"name": format!("far-{number}")}, "status": status}))
            .await
            .unwrap();
    }
    world.node(2).label("node.kubernetes.io/exclude-from-external-load-balancers", Some("")).await;
    pool_becomes(&azure, &ip, &["10.0.0.1"]).await;
    until_full_sync(&azure).await;
    assert_eq!(azure.calls(|call| call.status == 400).len(), 10);
}
