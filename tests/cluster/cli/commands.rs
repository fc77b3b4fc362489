//! The command line.

use crate::support::*;

#[tokio::test]
async fn a_drained_node_is_held_through_a_power_cycle_until_it_is_released() {
    let world = world(2).await;
    let _operator = world.start_operator().await;
    world.workload("Deployment", "web", 1, preferring("node-1")).await;
    keelson(&world, &["drain", "node-1", "--reason", "new disk", "--wait"]).await;
    assert_eq!(world.pods("web").await[0]["spec"]["nodeName"], "node-2");

    world.node(1).boot(true).await;
    keelson(&world, &["reboot", "node-2"]).await;
    world.reaches("node-2", "Queued").await;
    assert!(world.node(1).is_cordoned().await);

    keelson(&world, &["release", "node-1", "--wait"]).await;
    world.reaches("node-2", "Succeeded").await;
    until_no_marks(&world).await;
    assert_eq!(world.node(1).orders(), 0);
}

#[tokio::test]
async fn reboot_by_selector_can_be_repeated_with_booted_before() {
    let world = world(3).await;
    let _operator = world.start_operator().await;
    for number in [1, 2] {
        world.node(number).label("pool", Some("a")).await;
    }
    let patched = jiff::Timestamp::from_second(jiff::Timestamp::now().as_second() + 1).unwrap();
    until("the next second", async || jiff::Timestamp::now() > patched).await;
    let command = ["reboot", "-l", "pool=a", "--booted-before", &patched.to_string(), "--wait"];

    let progress = keelson(&world, &command).await;
    assert_says(&progress, &["node-1  Succeeded", "node-2  Succeeded"]);
    assert!(!progress.contains('\x1b'));
    for number in [1, 2] {
        let machine = world.node(number);
        until("the report", async || {
            machine.node_agent().await["status"]["bootID"] == machine.node().await["status"]["nodeInfo"]["bootID"]
        })
        .await;
    }
    assert_eq!(keelson(&world, &command).await.matches("skipped").count(), 2);
    assert_eq!(world.machines.iter().map(|machine| machine.orders()).collect::<Vec<_>>(), [1, 1, 0]);
}

#[tokio::test]
async fn status_names_who_is_next_and_who_has_no_agent() {
    let (mut world, _operator) = world_with_policy(3, json!({})).await;
    world.add_machine("node-4").await;
    world.node(3).with_agent(|agent| agent.signal(Signal::TERM));
    until("the goodbye", async || world.node(3).node_agent().await["status"]["running"] == false).await;
    keelson(&world, &["drain", "node-1", "--wait"]).await;
    world.node(2).need_reboot();
    world.reaches("node-2", "Queued").await;

    let status: Value = serde_json::from_str(&keelson(&world, &["status", "-o", "json"]).await).unwrap();
    assert_eq!((&status["next"], &status["nodesWithoutAgent"]), (&json!("node-2"), &json!(["node-3", "node-4"])));
    assert_eq!((&status["nodes"][0]["phase"], &status["nodes"][1]["need"]), (&json!("Drained"), &json!("Required")));
    assert_says(
        &keelson(&world, &["status"]).await,
        &["node-3 has no running agent", "node-4 has no running agent", "Next: node-2"],
    );
}

#[tokio::test]
async fn with_no_policy_a_failure_stops_the_requests_behind_it() {
    let world = world(2).await;
    let _operator = world.start_operator().await;
    world.node(1).restart_agent_with(&["--reboot-command", "false"]).await;
    let ran = world.keelson(&["reboot", "node-1", "node-2", "--wait"]).await;
    assert!(ran.code == 1 && ran.stderr.contains("keelson resume --defaults"), "{ran:?}");
    assert_eq!(world.node(2).orders(), 0);

    keelson(&world, &["resume", "--defaults"]).await;
    world.reaches("node-2", "Succeeded").await;
}

#[tokio::test]
async fn mistakes_are_named_and_change_nothing() {
    let world = world(1).await;
    let broken = world.folder().join("broken");
    std::fs::write(&broken, "clusters: [").unwrap();
    for (command, code, says) in [
        (&["reboot"][..], 2, "NODE"),
        (&["reboot", "node-1", "--ignore", "budget"], 2, "only window, freeze,"),
        (&["reboot", "node-1", "--booted-before", "noon"], 2, "write it like"),
        (&["reboot", "node-1", "--booted-before", "2999-01-01"], 2, "in the future"),
        (&["reboot", "-l", "a b c"], 2, "selector is not valid"),
        (&["reboot", "-l", "pool=none"], 1, "no node matches"),
        (&["reboot", "node-1", "nod-2"], 1, "nod-2 was not found, so nothing was done"),
        (&["pause", "nothing\x1b[2J"], 1, "was not found"),
        (&["agent", "--node", "x", "--reboot-command", "true && true"], 2, "sh -c"),
        (&["status", "--kubeconfig", broken.to_str().unwrap()], 2, "no usable kubeconfig"),
        (&["status", "--context", "elsewhere"], 2, "elsewhere"),
    ] {
        let ran = world.keelson(command).await;
        assert!(ran.code == code && ran.stderr.contains(says) && !ran.stderr.contains('\x1b'), "{command:?}: {ran:?}");
    }
    assert_eq!(world.api.list(REQUESTS).await.len(), 0);

    let ran = world.keelson(&["reboot", "node-1", "--wait", "--timeout", "1s"]).await;
    assert!(ran.code == 1 && ran.stderr.contains("no operator holds the Lease"), "{ran:?}");
}

#[tokio::test]
async fn a_kubeconfig_saved_on_windows_works() {
    let world = world(0).await;
    let text = std::fs::read_to_string(world.plane().kubeconfig()).unwrap().replace('\n', "\r\n");
    let utf16: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [format!("\u{feff}{text}").into_bytes(), format!("---\n{text}---\n").into_bytes(), utf16] {
        let path = world.folder().join("saved");
        std::fs::write(&path, bytes).unwrap();
        let ran = world.keelson_as(&path, &["status"]).await;
        assert_eq!(ran.code, 0, "{ran:?}");
    }
}

#[tokio::test]
async fn waiting_for_a_drain_ends_only_with_the_node_cordoned() {
    let (world, _operator) = world_with_policy(2, json!({"recovery": {"soak": "2s"}})).await;
    let ran = world.keelson(&["drain", "node-1", "node-2", "--wait"]).await;
    assert!(ran.code == 1 && ran.stderr.contains("lets 1 of these 2"), "{ran:?}");

    keelson(&world, &["drain", "node-1", "--wait"]).await;
    keelson(&world, &["release", "node-1"]).await;
    keelson(&world, &["drain", "node-1", "--wait"]).await;
    assert!(world.node(1).is_cordoned().await);

    keelson(&world, &["reboot", "node-2"]).await;
    assert_says(&keelson(&world, &["release", "node-2"]).await, &["cancelled"]);
}
