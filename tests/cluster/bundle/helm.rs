//! Charts, as real Helm renders and installs them.

use std::path::PathBuf;

use keelson_testbed::{assets, process::output_of};

use super::support::*;
use crate::support::*;

/// Helm's own starter chart, which has a test hook, with further hooks and a kept ConfigMap.
fn chart(world: &World, extra: &[Value]) -> PathBuf {
    let chart = world.folder().join("shop");
    output_of(assets::helm().arg("create").arg(&chart)).unwrap();
    std::fs::copy(world.file(extra), chart.join("templates/extra.yaml")).unwrap();
    chart
}

fn helm(tenant: &Tenant, arguments: &[&str]) -> String {
    output_of(assets::helm().args(arguments).args(["-n", &tenant.namespace]).env("KUBECONFIG", &tenant.kubeconfig))
        .unwrap()
}

fn saved(world: &World, manifests: &str) -> String {
    let file = world.file(&[]);
    std::fs::write(&file, manifests).unwrap();
    file
}

fn helm_hook(object: Value, events: &str, weight: i32, policy: &str) -> Value {
    let annotations = json!({"helm.sh/hook": events, "helm.sh/hook-weight": weight.to_string(), "helm.sh/hook-delete-policy": policy});
    let mut hook = object;
    hook["metadata"]["annotations"] = annotations;
    hook
}

fn helm_job(name: &str, events: &str, weight: i32) -> Value {
    helm_hook(hook(name, "job", ""), events, weight, "before-hook-creation,hook-succeeded")
}

#[tokio::test]
#[ignore = "needs helm, from the PATH or conda-forge"]
async fn a_charts_hooks_run_at_the_moments_that_helm_means() {
    let (world, tenant) = world_with_tenant().await;
    let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "hooks"}});
    let account = helm_hook(account, "pre-install,pre-upgrade", -10, "hook-succeeded");
    let kept = annotated(config_map("kept", ""), json!({"helm.sh/resource-policy": "keep"}));
    let jobs = [
        ("a-second", "pre-install", 5),
        ("z-first", "pre-install,pre-upgrade", -5),
        ("after", "post-upgrade", 0),
        ("back", "pre-rollback", 0),
        ("before-delete", "pre-delete", 0),
        ("after-delete", "post-delete", 0),
    ];
    let extra =
        [&[account.clone(), kept.clone()][..], &jobs.map(|(name, events, weight)| helm_job(name, events, weight))]
            .concat();
    let chart = chart(&world, &extra);
    let render = |tag: &str| {
        saved(
            &world,
            &helm(&tenant, &["template", "shop", chart.to_str().unwrap(), "--set", &format!("image.tag={tag}")]),
        )
    };
    let image = async || {
        text(&live(&world, &deployment("shop", 0)).await["spec"]["template"]["spec"]["containers"][0]["image"])
            .to_owned()
    };

    let (v1, v2) = (render("v1"), render("v2"));
    // Each hook that is to run, with the image that the Deployment has meanwhile.
    for (command, hooks) in [
        (&["apply", "shop", "-f", &v1][..], &[("z-first", ""), ("a-second", "")][..]),
        (&["apply", "shop", "-f", &v2], &[("z-first", "nginx:v1"), ("after", "nginx:v2")]),
        (&["rollback", "shop"], &[("back", "nginx:v2")]),
        (&["delete", "shop"], &[("before-delete", "nginx:v1"), ("after-delete", "")]),
    ] {
        let process = world.spawn(&tenant.kubeconfig, &[command, &["-n", &world.namespace]].concat());
        for (name, meanwhile) in hooks {
            until_running(&world, &format!("{name}-job")).await;
            assert_eq!(image().await, *meanwhile, "{name}");
            // Hooks that have served are deleted beside the start of the next.
            let needs_account = ["z-first", "a-second"].contains(name);
            until("the account to last as long as its hooks", async || exists(&world, &account).await == needs_account)
                .await;
            world.finish_pod(&format!("{name}-job"), "Succeeded").await;
        }
        let output = ends_with(&process, 0).await;
        assert!(
            output.matches("waiting for the hook").count() == hooks.len() && !output.contains("test-connection"),
            "{output}"
        );
        until("the hooks to go", async || {
            kubectl(&world, &tenant, &["get", "jobs,pods", "-l=app", "-o=name"]).is_empty()
        })
        .await;
    }
    assert!(exists(&world, &kept).await);
}

/// The commands are those of docs/moving.md.
#[tokio::test]
#[ignore = "needs helm, from the PATH or conda-forge"]
async fn a_release_that_helm_installed_moves_with_no_pod_restarted() {
    let (world, tenant) = world_with_tenant().await;
    let seed = helm_hook(config_map("seed", "{{ randAlphaNum 8 }}"), "pre-install", 0, "before-hook-creation");
    let chart = chart(&world, std::slice::from_ref(&seed));
    let chart = chart.to_str().unwrap();
    helm(&tenant, &["install", "shop", chart, "--set=replicaCount=2,podAnnotations.debug=on"]);
    run(&world, &tenant, &["wait", "deploy/shop"], 0).await;
    let pods = || kubectl(&world, &tenant, &["get", "pods,replicasets", "-o=jsonpath={.items[*].metadata.uid}"]);
    let before = (pods(), live(&world, &seed).await);

    let current = saved(&world, &helm(&tenant, &["get", "manifest", "shop"]));
    run(&world, &tenant, &["diff", "shop", "-f", &current], 0).await;
    run(&world, &tenant, &["apply", "shop", "-f", &current, "--wait"], 0).await;
    kubectl(&world, &tenant, &["delete", "secret", "-l", "owner=helm,name=shop"]);
    let values = "--set=replicaCount=2,podAnnotations.debug=on";
    run(
        &world,
        &tenant,
        &["apply", "shop", "-f", &saved(&world, &helm(&tenant, &["template", "shop", chart, values])), "--wait"],
        0,
    )
    .await;
    assert_eq!((pods(), live(&world, &seed).await), before);

    run(
        &world,
        &tenant,
        &["apply", "shop", "-f", &saved(&world, &helm(&tenant, &["template", "shop", chart])), "--wait"],
        0,
    )
    .await;
    assert!(!live(&world, &deployment("shop", 0)).await.to_string().contains("debug"));
}
