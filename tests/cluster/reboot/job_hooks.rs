//! Hooks that are Jobs.

use crate::support::*;

const STAGES: [&str; 3] = ["BeforeDrain", "BeforeReboot", "AfterReboot"];

#[tokio::test]
async fn each_runs_at_its_stage_and_a_missing_template_stalls_the_policy() {
    let hooks = STAGES.map(|stage| json!({"stage": stage, "podTemplate": stage.to_lowercase()}));
    let (world, _operator) = world_with_policy(2, json!({"hooks": hooks})).await;
    world.pod("app", "node-1", json!({})).await;
    world.node(1).need_reboot();
    assert_says(text(&policy_reaches(&world, "all", "Stalled").await["message"]), &["no PodTemplate \"beforedrain\""]);
    for stage in STAGES {
        world.job_template(&stage.to_lowercase()).await;
    }
    for (stage, expected) in STAGES.into_iter().zip([(false, 1, 0), (true, 0, 0), (true, 0, 1)]) {
        let (pod, host) = (world.job_pod(&stage.to_lowercase()).await, world.node(1));
        assert_eq!((host.is_cordoned().await, world.pods("app").await.len(), host.orders()), expected, "{stage}");
        world.end_job_pod(&pod, 0).await;
    }
    world.reaches("node-1", "Succeeded").await;
    until_no_marks(&world).await;
}

#[tokio::test]
async fn one_that_fails_steps_back_before_the_reboot_and_keeps_the_cordon_after_it() {
    for (stage, phase, is_cordoned, orders) in
        [("BeforeReboot", "Pending", false, 0), ("AfterReboot", "Failed", true, 1)]
    {
        let (world, _operator) =
            world_with_policy(2, json!({"hooks": [{"stage": stage, "podTemplate": "check"}]})).await;
        world.job_template("check").await;
        world.node(1).need_reboot();
        world.end_job_pod(&world.job_pod("check").await, 3).await;
        let status = until("the attempt to end", async || {
            Some(world.reaches("node-1", "HookFailed").await["status"].take()).filter(|it| it["turn"].is_null())
        })
        .await;
        assert_eq!(json!([status["phase"], status["failedJob"]["exitCode"]]), json!([phase, 3]));
        assert_eq!((world.node(1).is_cordoned().await, world.node(1).orders()), (is_cordoned, orders));
    }
}
