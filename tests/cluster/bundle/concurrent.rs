//! Applies of one set that overlap, stall, or are killed or interrupted.

use super::support::*;
use crate::support::*;

fn writes_to(part: &'static str) -> impl FnMut(&Call) -> bool + Send + 'static {
    move |call| call.is_write() && call.url.contains(part) && !call.url.contains("dryRun")
}

fn names(world: &World, tenant: &Tenant) -> Vec<String> {
    let listed = kubectl(
        world,
        tenant,
        &["get", "configmaps,deployments", "-l=keelson.dev/set", "-o=jsonpath={.items[*].metadata.name}"],
    );
    listed.split_whitespace().map(String::from).collect()
}

#[tokio::test]
async fn a_second_apply_waits_for_the_writes_of_the_first() {
    let (world, tenant) = world_with_tenant().await;
    let proxy = Proxy::start(&world, &tenant.kubeconfig).await;
    let write = proxy.park(writes_to("/configmaps/first"));
    let first = start_apply(&world, &proxy.kubeconfig, &[config_map("first", "")], &[]);
    let write = write.await;
    let second = start_apply(&world, &tenant.kubeconfig, &[config_map("second", "")], &[]);
    second.logged("waiting for another apply").await;
    assert_eq!(names(&world, &tenant), [""; 0]);
    write.deliver().await;
    ends_with(&first, 0).await;
    ends_with(&second, 0).await;
    assert_eq!(names(&world, &tenant), ["second"]);
}

#[tokio::test]
async fn an_apply_that_stalled_writes_no_more_and_its_late_write_is_not_lost() {
    let (world, tenant) = world_with_tenant().await;
    let proxy = Proxy::start(&world, &tenant.kubeconfig).await;
    let write = proxy.park(writes_to("/configmaps/late"));
    let stalled = start_apply(&world, &proxy.kubeconfig, &[config_map("late", ""), deployment("never", 0)], &[]);
    let write = write.await;
    stalled.signal(Signal::STOP);
    apply(&world, &tenant, "app", &[config_map("second", "")], &[], 0).await;
    write.deliver().await;
    stalled.signal(Signal::CONT);
    ends_with(&stalled, 1).await;
    assert_eq!(names(&world, &tenant), ["late", "second"]);
    assert_says(&apply(&world, &tenant, "app", &[config_map("second", "")], &[], 0).await, &["configmap/late pruned"]);
}

#[tokio::test]
async fn a_kill_at_any_write_leaves_a_set_that_the_next_apply_finishes() {
    let (world, tenant) = world_with_tenant().await;
    let release = |version: usize| {
        [
            config_map(&format!("a{version}"), ""),
            annotated(config_map(&format!("b{version}"), ""), json!({"keelson.dev/wave": "1"})),
        ]
    };
    apply(&world, &tenant, "app", &release(0), &[], 0).await;
    for nth in 1.. {
        let proxy = Proxy::start(&world, &tenant.kubeconfig).await;
        let (mut is_write, mut count) = (writes_to("/"), 0);
        let write = proxy.park(move |call| {
            is_write(call) && {
                count += 1;
                count == nth
            }
        });
        let killed = start_apply(&world, &proxy.kubeconfig, &release(nth), &[]);
        let write = tokio::select! { write = write => write, _ = killed.exited() => {
            assert!(nth > 8, "{}", killed.log());
            break;
        }};
        drop(killed);
        write.deliver().await;
        // Other tests wait for a lock to expire.
        world.api.patch(&path_in(&world, &config_map("keelson-set-app", "")), json!({"data": {"writer": null}})).await;
        let next = if nth % 2 == 0 { nth } else { 100 + nth };
        apply(&world, &tenant, "app", &release(next), &[], 0).await;
        assert_eq!(names(&world, &tenant), [format!("a{next}"), format!("b{next}")], "killed at write {nth}");
    }
    run(&world, &tenant, &["delete", "app"], 0).await;
    assert_eq!(kubectl(&world, &tenant, &["get", "secrets", "-o=name"]), "");
}

#[tokio::test]
async fn a_superseded_wait_fails_says_by_what_and_rolls_nothing_back() {
    let (world, tenant) = world_with_tenant().await;
    world.crash_pods("web-v2", true);
    apply(&world, &tenant, "app", &[versioned("web", "v1")], &["--wait"], 0).await;
    let first = start_apply(&world, &tenant.kubeconfig, &[versioned("web", "v2")], &["--rollback-on-failure"]);
    first.logged("CrashLoopBackOff").await;
    let waiting = world.spawn(&tenant.kubeconfig, &["wait", "set/app", "-n", &world.namespace]);
    waiting.logged("CrashLoopBackOff").await;
    apply(&world, &tenant, "app", &[versioned("web", "v3")], &[], 0).await;
    for superseded in [first, waiting] {
        assert_says(&ends_with(&superseded, 1).await, &["superseded by revision 3", ":deployer applied"]);
    }
    assert_eq!(version_of(&world, "web").await, "v3");
}

#[tokio::test]
async fn an_interrupt_says_what_was_and_was_not_applied() {
    let (world, tenant) = world_with_tenant().await;
    let proxy = Proxy::start(&world, &tenant.kubeconfig).await;
    let write = proxy.park(writes_to("/configmaps/unanswered"));
    let applying = start_apply(
        &world,
        &proxy.kubeconfig,
        &[config_map("done", ""), config_map("unanswered", ""), deployment("web", 0)],
        &[],
    );
    let _write = write.await;
    until("the other write", async || exists(&world, &config_map("done", "")).await).await;
    applying.signal(Signal::INT);
    let says = [
        "configmap/done created",
        "interrupted",
        "deployment.apps/web was not applied",
        "/unanswered: it was sent and not answered",
    ];
    assert_says(&ends_with(&applying, 1).await, &says);
    assert_eq!(names(&world, &tenant), ["done"]);
}
