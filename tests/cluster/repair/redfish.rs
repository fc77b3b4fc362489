//! Which machine a NodePower may reach, and the ways of vendors.

use base64::{Engine, prelude::BASE64_STANDARD};
use keelson_testbed::bmc::USERNAME;

use super::support::*;

async fn set_uuid(world: &World, number: usize, uuid: &str) {
    let path = format!("{}/status", world.node(number).path());
    world.api.patch(&path, json!({"status": {"nodeInfo": {"systemUUID": uuid}}})).await;
}

async fn ready_says(world: &World, what: &str) {
    condition_says(world, &format!("{POWERS}/node-1"), "Ready", what).await;
}

#[tokio::test]
async fn a_machine_is_matched_by_a_uuid_that_is_its_own_in_either_byte_order() {
    let (world, bmc) = world_with_bmc(2, json!({})).await;
    let (_controllers, pod, own) = (start_controllers(&world).await, db(&world).await, world.node(1).uuid());
    let zeros = "00000000-0000-0000-0000-000000000000";
    bmc.state().uuid = zeros.into();
    set_uuid(&world, 1, zeros).await;
    ready_says(&world, "UuidMismatch: Node node-1 reports no system UUID").await;
    bmc.state().uuid = own.replace("4c4c4544-0042-3510", "44454c4c-4200-1035").to_uppercase();
    set_uuid(&world, 1, &own).await;
    ready_says(&world, "Matched").await;

    // Neither of these is noticed before the order.
    set_uuid(&world, 2, &own).await;
    world.node(1).hang(&world.api).await;
    says(&world, "node-1", "shares its system UUID with node-2").await;
    bmc.state().uuid = world.node(2).uuid();
    set_uuid(&world, 2, &world.node(2).uuid()).await;
    says(&world, "node-1", "correct the address").await;
    assert_eq!(bmc.resets(), [""; 0]);
    assert_not_fenced(&world, &pod).await;
}

#[tokio::test]
async fn no_password_goes_to_a_server_that_is_not_the_one_configured_nor_into_any_report() {
    let world = world(2).await;
    let power = world.start_power_controller().await;
    let (bmc, elsewhere) = (world.node(1).start_bmc(Some(world.folder())).await, world.node(1).start_bmc(None).await);
    let (authority, others) = (
        std::fs::read_to_string(world.folder().join("ca.crt")).unwrap(),
        world.plane().kubeconfig().with_file_name("ca.crt"),
    );
    for (redfish, reason, part) in [
        (json!({}), "Unreachable", "set caBundle or certificateSha256"),
        (json!({"caBundle": std::fs::read_to_string(others).unwrap()}), "Unreachable", "certificate"),
        (json!({"certificateSha256": "ab".repeat(32)}), "Unreachable", "its SHA-256 is"),
        (json!({"certificateSha256": "ab"}), "InvalidSpec", "64 hex digits"),
        (json!({"url": "http://bmc.invalid"}), "InvalidSpec", "use https"),
        (json!({"url": "https://root:x@127.0.0.1:1"}), "InvalidSpec", "https://HOST"),
        (json!({"credentialsSecret": "absent"}), "InvalidSecret", "keelson-power/absent does not exist"),
    ] {
        world.api.node_power("node-1", merged(json!({"url": bmc.url}), redfish)).await;
        assert_says(&world.api.power_reaches("node-1", reason).await, &[part]);
    }
    assert_eq!(bmc.state().calls, 0);

    let away = format!("{}{SYSTEM}", elsewhere.url);
    let echo = json!({"error": {"message": format!("{USERNAME}:{PASSWORD} lacks a License")}});
    for (index, (answer, part)) in [
        ((307, away.clone(), json!({})), "another address"),
        ((200, String::new(), json!({"Members": [{"@odata.id": away}]})), "another address"),
        ((403, String::new(), echo), "HTTP 403, and asks for a licence"),
    ]
    .into_iter()
    .enumerate()
    {
        bmc.state().overrides = vec![("/redfish/v1/Systems", usize::MAX, answer.0, answer.1, answer.2)];
        let bundle = if index % 2 == 0 { authority.clone() } else { BASE64_STANDARD.encode(&authority) };
        world.api.node_power("node-1", json!({"url": bmc.url, "caBundle": bundle})).await;
        let reason = if index == 2 { "Unauthorized" } else { "Unsupported" };
        assert_says(&world.api.power_reaches("node-1", reason).await, &[part]);
    }
    assert_eq!(elsewhere.state().calls, 0);
    warning(&world, "NodePower", "node-1", "licence").await;
    let reports = json!([power.process.log(), world.api.list(POWERS).await, world.events("NodePower", "node-1").await])
        .to_string();
    let encoded = BASE64_STANDARD.encode(format!("{USERNAME}:{PASSWORD}"));
    assert!(!reports.contains(PASSWORD) && !reports.contains(&encoded), "{reports}");
}

#[tokio::test]
async fn a_wrong_password_is_not_tried_again_at_once_and_a_new_one_is() {
    let world = world(1).await;
    let (_power, bmc) = (world.start_power_controller().await, world.node(1).start_bmc(None).await);
    world.api.bmc_secret("own", "wrong").await;
    world.api.node_power("node-1", json!({"url": bmc.url, "credentialsSecret": "own"})).await;
    world.api.power_reaches("node-1", "Unauthorized").await;
    set_uuid(&world, 1, "").await;
    world.api.power_reaches("node-1", "UuidMismatch").await;
    set_uuid(&world, 1, &world.node(1).uuid()).await;
    world.api.power_reaches("node-1", "Unauthorized").await;
    assert_eq!(bmc.state().refused_sign_ins, 1);
    world.api.bmc_secret("own", &format!("{PASSWORD}\r\n")).await;
    world.api.power_reaches("node-1", "Matched").await;
}

#[tokio::test]
async fn redirects_other_systems_listed_reset_types_and_refused_resets_are_got_past() {
    const INFO: &str = "/redfish/v1/ResetActionInfo";
    let (world, bmc) = world_with_bmc(2, json!({})).await;
    let members = json!({"Members": [{"@odata.id": "/redfish/v1/Systems/0"}, {"@odata.id": SYSTEM}]});
    let types =
        json!({"Parameters": [{"Name": "ResetType", "AllowableValues": ["ForceOn", "ForceOff", "PushPowerButton"]}]});
    let busy = json!({"error": {"@Message.ExtendedInfo": [{"MessageId": "iLO.2.14.InvalidOperationForSystemState"}]}});
    bmc.state().system = json!({"Actions": {"#ComputerSystem.Reset": {"@Redfish.ActionInfo": INFO}}});
    bmc.state().overrides = vec![
        ("/redfish/v1/Systems", usize::MAX, 308, "/redfish/v1/Systems/".into(), json!({})),
        ("/redfish/v1/Systems/", usize::MAX, 200, String::new(), members),
        (
            "/redfish/v1/Systems/0",
            usize::MAX,
            200,
            String::new(),
            json!({"UUID": world.node(2).uuid(), "PowerState": "Off"}),
        ),
        (INFO, usize::MAX, 200, String::new(), types),
        (RESET, 1, 400, String::new(), busy),
    ];
    let _controllers = start_controllers(&world).await;
    world.node(1).hang(&world.api).await;
    says(&world, "node-1", "HTTP 400, as it does while the power changes").await;
    until_repaired(&world).await;
    assert_eq!(bmc.resets(), ["ForceOff", "ForceOn"]);
}

#[tokio::test]
async fn a_list_of_resets_that_lags_behind_the_power_is_read_again() {
    const INFO: &str = "/redfish/v1/ResetActionInfo";
    let (world, bmc) = world_with_bmc(2, json!({})).await;
    let offering = |types: &[&str]| json!({"Parameters": [{"Name": "ResetType", "AllowableValues": types}]});
    bmc.state().system = json!({"Actions": {"#ComputerSystem.Reset": {"@Redfish.ActionInfo": INFO}}});
    // Once while it is on, and once more when it is off.
    bmc.state().overrides = vec![
        (INFO, 2, 200, String::new(), offering(&["ForceOff"])),
        (INFO, usize::MAX, 200, String::new(), offering(&["ForceOff", "On"])),
    ];
    let _controllers = start_controllers(&world).await;
    world.node(1).hang(&world.api).await;
    says(&world, "node-1", "does not offer the reset On").await;
    until_repaired(&world).await;
}

#[tokio::test]
async fn a_machine_that_is_off_already_is_only_switched_on() {
    let (world, bmc) = world_with_bmc(2, json!({})).await;
    let _controllers = start_controllers(&world).await;
    bmc.set_power(false).await;
    world.node(1).hang(&world.api).await;
    until_repaired(&world).await;
    assert_eq!(bmc.resets(), ["On"]);
}
