//! Silences, in a real Alertmanager.

use keelson_testbed::alertmanager::Alertmanager;

use crate::support::*;

fn silencing(url: &str) -> Value {
    json!({"silences": [{"url": url, "matchers": [{"name": "node", "value": "$(NODE)"}]}]})
}

#[tokio::test]
#[ignore = "needs Alertmanager on the PATH"]
async fn a_turn_has_one_silence_across_failovers_and_none_is_left_behind() {
    let world = world(2).await;
    let alertmanager = Alertmanager::start(&world).await;
    world.policy("all", silencing(&alertmanager.url)).await;
    let first = world.start_operator().await;
    world.node(1).boot_by_hand();
    world.node(1).need_reboot();
    let silence = alertmanager.has(&["active"]).await.remove(0);
    assert_eq!([&silence["matchers"][0]["name"], &silence["matchers"][0]["value"]], ["node", "node-1"]);
    world.node(1).ordered(1).await;

    drop(first);
    world.vacate_lease("reboot").await;
    let second = world.start_operator().await;
    world.node(1).boot(true).await;
    world.reaches("node-1", "Succeeded").await;
    alertmanager.has(&["expired"]).await;

    // This turn ends while no leader can lift its silence.
    keelson(&world, &["drain", "node-2", "--wait"]).await;
    alertmanager.has(&["active", "expired"]).await;
    drop(second);
    world.api.patch(&format!("{POLICIES}/all"), json!({"spec": {"silences": null}})).await;
    world.vacate_lease("reboot").await;
    let third = world.start_operator().await;
    keelson(&world, &["release", "node-2"]).await;
    until_no_marks(&world).await;
    drop(third);
    alertmanager.has(&["active", "expired"]).await;
    world.policy("all", silencing(&alertmanager.url)).await;
    world.vacate_lease("reboot").await;
    let _fourth = world.start_operator().await;
    alertmanager.has(&["expired", "expired"]).await;
}

#[tokio::test]
#[ignore = "needs Alertmanager on the PATH"]
async fn a_turn_that_fails_loses_its_silence_and_a_silent_alertmanager_holds_none() {
    let world = world(2).await;
    let alertmanager = Alertmanager::start(&world).await;
    let limits = json!({"rebootTimeout": "5s", "maxFailures": 2, "maxConcurrent": 2, "maxUnavailable": 2});
    world.policy("all", merged(silencing(&alertmanager.url), limits)).await;
    let _operator = world.start_operator().await;
    world.node(1).boot_by_hand();
    world.node(1).need_reboot();
    world.reaches("node-1", "RebootTimedOut").await;
    alertmanager.has(&["expired"]).await;
    assert!(world.node(1).is_cordoned().await);

    alertmanager.process.signal(Signal::STOP);
    world.node(2).need_reboot();
    world.reaches("node-2", "Succeeded").await;
    assert_says(&world.event("RebootPolicy", "all", "SilenceFailed").await, &[&alertmanager.url, "turns go on"]);
}
