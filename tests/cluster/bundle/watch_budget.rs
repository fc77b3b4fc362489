//! What the watches of one namespace's Bundles may hold.

use super::controller::controlled;
use crate::support::*;

/// Each selector is a watch of its own, so a few objects are enough to pass the budget.
#[tokio::test]
async fn watches_past_their_budget_are_refused_and_recover() {
    let (world, tenant, controller) = controlled().await;
    let map = |index: usize| {
        let metadata = json!({"metadata": {"namespace": world.namespace, "labels": {"large": "yes"}}});
        merged(config_map(&format!("large-{index}"), &"a".repeat(1_000_000)), metadata)
    };
    for index in 0..12 {
        world.api.apply(map(index)).await;
    }
    let observed = |index: usize| {
        let others = json!([{"key": format!("k{index}"), "operator": "DoesNotExist"}]);
        json!({"apiVersion": "v1", "kind": "ConfigMap", "selector": {"matchLabels": {"large": "yes"}, "matchExpressions": others}})
    };
    let spec = json!({"resources": [config_map("settings", "a")], "observe": Vec::from_iter((0..16).map(observed))});
    tenant.bundle("shop", spec).await;
    controller.process.logged("need more than the limit of 160 MiB; narrow spec.observe").await;

    for index in 1..12 {
        world.api.delete(&path_in(&world, &map(index))).await;
    }
    tenant.reaches("shop", "Ready").await;
}
