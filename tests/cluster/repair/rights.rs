//! Who can say that a machine is off, and what else the power controller's account can do.

use super::support::*;

#[tokio::test]
async fn only_the_power_account_reads_the_secrets_records_off_and_sets_the_taint_and_it_sets_nothing_else() {
    let (world, _bmc) = world_with_bmc(1, json!({})).await;
    let (node, power) = (world.node(1).path(), format!("{POWERS}/node-1"));
    let taint = |key: &str| json!({"spec": {"taints": [{"key": key, "effect": "NoExecute"}]}});
    let (secrets, off) = ("/api/v1/namespaces/keelson-power/secrets", json!({"status": {"powerState": "Off"}}));
    for account in ["reboot", "agent", "bundle", "cloud", "admission", "power"] {
        let api = Api::connect(&world.account(account).await).await;
        let allowed = [
            api.try_get(secrets).await.is_ok() || api.try_get(&format!("{secrets}/bmc")).await.is_ok(),
            api.try_patch(&format!("{power}/status"), off.clone()).await.is_ok(),
            api.try_patch(&node, taint("node.kubernetes.io/out-of-service")).await.is_ok(),
        ];
        assert_eq!(allowed, [account == "power"; 3], "{account}");
    }
    let api = Api::connect(&world.account("power").await).await;
    for (path, patch) in [
        (&node, taint("other")),
        (&node, json!({"spec": {"unschedulable": true}})),
        (&node, json!({"metadata": {"labels": {"a": "b"}}})),
        (&node, json!({"metadata": {"annotations": {"keelson.dev/hold": "true"}}})),
        (&power, json!({"spec": {"redfish": {"url": "https://127.0.0.1:1"}}})),
    ] {
        assert_says(&api.try_patch(path, patch).await.unwrap_err().message, &["may change only"]);
    }
    assert!(api.try_get("/api/v1/namespaces/keelson-system/secrets").await.is_err());
}
