use keelson_testbed::receiver::Receiver;

use crate::support::*;

#[tokio::test]
async fn webhooks_hear_of_turns_and_a_dead_one_delays_nothing() {
    let (world, receiver) = (world(2).await, Receiver::start().await);
    let url = |path: &str| format!("{}/{path}\n", receiver.url);
    let urls = json!({"url": url("json"), "slack": url("slack"), "dead": url("hang"), "broken": url("error/s3cret")});
    let metadata = json!({"name": "keelson-notify", "namespace": "keelson-system"});
    world.api.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": urls})).await;
    let slack = json!({"secretKey": "slack", "format": "Slack", "events": ["Halted"]});
    world.policy("all", json!({"notifications": [{"secretKey": "dead"}, {"secretKey": "broken"}, {}, slack]})).await;
    let operator = world.start_operator().await;

    keelson(&world, &["reboot", "node-1", "--wait"]).await;
    world.node(2).restart_agent_with(&["--reboot-command=false"]).await;
    keelson(&world, &["reboot", "node-2"]).await;
    let heard =
        until("five notifications", async || Some(receiver.bodies("/json")).filter(|heard| heard.len() == 5)).await;
    let mut heard: Vec<_> =
        heard.iter().map(|body| format!("{} {}", text(&body["event"]), text(&body["node"]))).collect();
    heard[3..].sort();
    assert_eq!(heard, ["Started node-1", "Finished node-1", "Started node-2", "Failed node-2", "Halted "]);
    let slack = until("Slack", async || Some(receiver.bodies("/slack")).filter(|heard| !heard.is_empty())).await;
    assert!(slack.len() == 1 && text(&slack[0]["text"]).starts_with("Halted: policy all halted"));

    until("the complaint", async || {
        let events = world.events("RebootPolicy", "all").await;
        events.iter().any(|event| {
            event["reason"] == "NotificationFailed"
                && text(&event["message"]).contains("HTTP 500; check the URL in key broken")
        })
    })
    .await;
    assert!(!operator.process.log().contains("s3cret"));
}

#[tokio::test]
async fn a_turn_that_steps_back_is_not_left_without_an_ending() {
    let (world, receiver) = (world(2).await, Receiver::start().await);
    let (metadata, urls) = (
        json!({"name": "keelson-notify", "namespace": "keelson-system"}),
        json!({"url": format!("{}/json", receiver.url)}),
    );
    world.api.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": urls})).await;
    let hooks = json!([{"stage": "BeforeReboot", "annotation": "example.com/never"}]);
    world.policy("all", json!({"notifications": [{}], "hooks": hooks})).await;
    let _operator = world.start_operator().await;

    keelson(&world, &["reboot", "node-1"]).await;
    until("the start", async || receiver.bodies("/json").len() == 1).await;
    keelson(&world, &["pause", "all"]).await;
    let heard = until("the ending", async || Some(receiver.bodies("/json")).filter(|heard| heard.len() == 2)).await;
    assert_eq!([text(&heard[0]["event"]), text(&heard[1]["event"])], ["Started", "Aborted"]);
}
