//! Against OpenStack's Redfish emulator, behind the kind of certificate that a factory installs.

use std::process::Command;

use keelson_testbed::process::{ProcessGroup, free_port, output_of};

use super::support::*;

#[tokio::test]
#[ignore = "needs KEELSON_TEST_PYTHON to name a Python with sushy-tools, and openssl"]
async fn a_dead_node_is_repaired_through_sushy_tools() {
    let python = std::env::var_os("KEELSON_TEST_PYTHON").expect("KEELSON_TEST_PYTHON to name a Python");
    let (world, _operator) = world_with_policy(2, power_cycling(json!({}))).await;
    world.workload("StatefulSet", "db", 1, preferring("node-1")).await;
    let (group, _power) = (ProcessGroup::new().unwrap(), world.start_power_controller().await);
    let run = |program: &std::ffi::OsStr, arguments: &[&str]| {
        output_of(Command::new(program).current_dir(group.folder()).args(arguments)).unwrap()
    };
    let openssl = |arguments: &str| run("openssl".as_ref(), &Vec::from_iter(arguments.split(' ')));
    // Self-signed, with no extension and so no name that a client could check.
    openssl("req -new -newkey rsa:2048 -nodes -keyout key.pem -subj /CN=factory -out request.pem");
    openssl("x509 -req -in request.pem -signkey key.pem -out certificate.pem");
    let fingerprint = openssl("x509 -in certificate.pem -noout -fingerprint -sha256");
    let hash = format!("import bcrypt; print(bcrypt.hashpw(b'{PASSWORD}', bcrypt.gensalt(4)).decode())");
    std::fs::write(
        group.folder().join("users"),
        format!("{}:{}", keelson_testbed::bmc::USERNAME, run(&python, &["-c", &hash])),
    )
    .unwrap();
    let systems = json!([1, 2].map(|number| json!({"uuid": world.node(number).uuid(), "name": world.node(number).name, "power_state": "On", "nics": []})));
    let folder = group.folder().display();
    let config = format!(
        "SUSHY_EMULATOR_FAKE_SYSTEMS = {systems}\nSUSHY_EMULATOR_STATE_DIR = '{folder}'\nSUSHY_EMULATOR_AUTH_FILE = '{folder}/users'\n"
    );
    std::fs::write(group.folder().join("config.py"), config).unwrap();

    let port = free_port();
    let flags = format!(
        "-m sushy_tools.emulator.main --fake -i 127.0.0.1 -p {port} --config {folder}/config.py \
         --ssl-certificate certificate.pem --ssl-key key.pem"
    );
    let emulator =
        group.spawn("sushy", Command::new(&python).current_dir(group.folder()).args(flags.split(' '))).unwrap();
    emulator.logged("Running on").await;
    let pinned =
        json!({"url": format!("https://127.0.0.1:{port}"), "certificateSha256": fingerprint.split('=').nth(1)});
    world.api.node_power("node-1", pinned).await;
    world.api.power_reaches("node-1", "Matched").await;

    world.node(1).hang(&world.api).await;
    until_db_serves_elsewhere(&world).await;
    world.api.power_reaches("node-1", "On").await;
    world.node(1).boot(true).await;
    until_repaired(&world).await;
    let log = emulator.log();
    let resets =
        |number: usize| log.matches(&format!("POST /redfish/v1/Systems/{}/Actions", world.node(number).uuid())).count();
    assert!(resets(1) >= 2 && resets(2) == 0, "{log}");
}
