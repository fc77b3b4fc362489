//! The Helm chart, against `deploy/`.

use std::{collections::BTreeMap, process::Command};

use keelson_testbed::{
    assets,
    control_plane::ControlPlane,
    process::{ProcessGroup, output_of},
    repository,
};

use crate::support::*;

const EVERY_VALUE: &str = "--values=tests/cluster/install/values.yaml";
const SURGE_ALONE: &str = "--set=surge.enabled=true,reboot.enabled=false,bundle.enabled=false";
const WORKLOADS: &str = "/apis/apps/v1/namespaces/keelson-system";

fn by_name(yaml: &str) -> BTreeMap<String, Value> {
    // kustomize adds blank lines to folded expressions.
    let normalize =
        |object: Value| serde_json::from_str::<Value>(&object.to_string().replace("\\n\\n", "\\n")).unwrap();
    let objects = serde_saphyr::from_multiple::<Value>(yaml).unwrap().into_iter().map(normalize);
    objects
        .filter(|object| object["kind"].is_string() && object["kind"] != "Namespace")
        .map(|object| (path_of(&object), object))
        .collect()
}

fn render(settings: &[&str]) -> Result<BTreeMap<String, Value>, String> {
    render_chart("charts/keelson", settings)
}

fn render_chart(chart: &str, settings: &[&str]) -> Result<BTreeMap<String, Value>, String> {
    let mut helm = assets::helm();
    helm.args(["template", "keelson", chart, "--namespace=keelson-system", "--kube-version=1.32.0"]).args(settings);
    output_of(&mut helm)
        .map(|yaml| by_name(&yaml))
        .map_err(|error| error.to_string().rsplit("failed: ").next().unwrap().into())
}

fn kustomize(base: &str, components: &[&str]) -> BTreeMap<String, Value> {
    let processes = ProcessGroup::new().unwrap();
    output_of(Command::new("cp").arg("-r").arg(repository().join("deploy")).arg(processes.folder())).unwrap();
    let components = Vec::from_iter(components.iter().map(|name| format!("deploy/components/{name}")));
    std::fs::write(
        processes.folder().join("kustomization.yaml"),
        json!({"resources": [base], "components": components}).to_string(),
    )
    .unwrap();
    by_name(
        &output_of(Command::new(assets::locate().unwrap().join("kubectl")).arg("kustomize").arg(processes.folder()))
            .unwrap(),
    )
}

#[test]
#[ignore = "needs helm, from the PATH or conda-forge"]
fn it_renders_the_same_objects_as_deploy_with_and_without_the_components() {
    let all = "--set=jobs.enabled=true,power.enabled=true,cloud.enabled=true,admission.enabled=true,surge.enabled=true,monitoring.alerts=true,monitoring.serviceMonitor=true,monitoring.dashboard=true";
    let flatcar = "--set=agent.flags={--sentinel=/host/run/reboot-required,--update-engine,--os-root=/host}";
    for (settings, components) in [
        (&[][..], &[][..]),
        (
            &[all, flatcar, "--set=admission.port=10250,surge.port=10250"],
            &[
                "jobs",
                "power",
                "cloud",
                "admission",
                "surge",
                "gke",
                "alerts",
                "service-monitor",
                "dashboard",
                "flatcar",
            ],
        ),
        (&["--set=admission.enabled=true,admission.port=10250"], &["admission", "gke"]),
    ] {
        let [chart, deploy] = [render(settings).unwrap(), kustomize("deploy", components)].map(|mut objects| {
            let agent = objects.values_mut().find(|object| object["kind"] == "DaemonSet").unwrap();
            agent["spec"]["template"]["spec"]["containers"][0]["args"]
                .as_array_mut()
                .unwrap()
                .sort_by_key(Value::to_string);
            objects
        });
        assert_eq!(Vec::from_iter(chart.keys()), Vec::from_iter(deploy.keys()));
        chart.iter().for_each(|(path, object)| assert_eq!(*object, deploy[path]));
    }
}

#[test]
#[ignore = "needs helm, from the PATH or conda-forge"]
fn surge_alone_is_the_same_objects_as_deploy_surge() {
    assert_eq!(render(&[SURGE_ALONE]).unwrap(), kustomize("deploy/surge", &[]));
    assert_eq!(render(&[SURGE_ALONE, "--set=surge.port=10250"]).unwrap(), kustomize("deploy/surge", &["gke"]));

    let critical = render(&[SURGE_ALONE, "--set=surge.priorityClassName=system-cluster-critical"]).unwrap();
    assert!(critical.values().any(|object| object["kind"] == "ResourceQuota"));
    assert_says(
        &render(&[SURGE_ALONE, "--set-json=policies.all={}"]).unwrap_err(),
        &["policies.all", "reboot.enabled"],
    );
}

/// `--reuse-values` renders with the old release's values, which lack these.
#[test]
#[ignore = "needs helm, from the PATH or conda-forge"]
fn without_the_switches_the_reboot_controller_stays_and_surge_is_off() {
    assert_eq!(render(&["--set=surge=null,reboot.enabled=null"]).unwrap(), render(&[]).unwrap());
}

#[tokio::test]
#[ignore = "needs helm, from the PATH or conda-forge"]
async fn surge_installs_alone_in_a_restricted_namespace_with_no_crd_and_no_quota() {
    let plane = ControlPlane::start_limiting_critical_pods().await.unwrap();
    let api = plane.api().await;
    let metadata = json!({"name": "ops", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}});
    api.apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})).await;
    let mut helm = assets::helm();
    helm.env("KUBECONFIG", plane.kubeconfig()).env("KUBECACHEDIR", plane.kubeconfig().with_file_name("helm-cache"));
    let notes =
        output_of(helm.args(["install", "keelson", "charts/keelson", "--namespace=ops", "--skip-crds", SURGE_ALONE]))
            .unwrap();

    assert_says(&notes, &["keelson plan --surge-only", "keelson doctor -n ops"]);
    assert!(!notes.contains("crds/") && !notes.contains("RebootPolicy"), "{notes}");
    until("both pods", async || api.list("/api/v1/namespaces/ops/pods").await.len() == 2).await;
    assert!(api.list("/apis/apiextensions.k8s.io/v1/customresourcedefinitions").await.is_empty());
}

#[test]
#[ignore = "needs helm, from the PATH or conda-forge"]
fn values_reach_the_objects_and_no_other_namespace_is_named() {
    let values = "--set=image.repository=r.example/k,image.tag=v2,reboot.replicas=3,agent.resources.limits.memory=1Gi,bundle.enabled=false";
    let objects =
        render(&[values, "--namespace=ops", "--set=cloud.enabled=true,admission.enabled=true,surge.enabled=true"])
            .unwrap();
    let (controller, agent) = (
        &objects["/apis/apps/v1/namespaces/ops/deployments/keelson-reboot"],
        &objects["/apis/apps/v1/namespaces/ops/daemonsets/keelson-agent"],
    );
    let container = &agent["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(
        json!([controller["spec"]["replicas"], container["image"], container["resources"]["limits"]["memory"]]),
        json!([3, "r.example/k:v2", "1Gi"])
    );
    let everything = json!(objects).to_string();
    assert!(!everything.contains("keelson-system") && !everything.contains("keelson-bundle"));
}

#[test]
#[ignore = "needs helm, from the PATH or conda-forge"]
fn a_wrong_value_is_refused_by_name() {
    for (setting, name) in [
        ("reboot.replicas=two", "replicas"),
        ("agnet.flags={a}", "agnet"),
        ("agent.flags={--sentinal=/a}", "flags"),
        ("agent.flags={--sentinel=/var/run/reboot-required}", "sentinel=/host/"),
        ("agent.flags={--check-interval=soon}", "flags"),
        ("agent.flags={--log-level=verbose}", "flags"),
        ("cloud.enable=true", "enable"),
        ("image.digest=abc", "digest"),
        ("admission.port=8080", "port"),
        ("surge.port=8080", "port"),
        ("surge.enable=true", "enable"),
        ("reboot.podLabels.a=true", "podLabels"),
        ("agent.replicas=2", "replicas"),
        ("agent.pools[0].name=a", "nodeSelector"),
        ("agent.pools[0].name=a,agent.pools[0].nodeSelector.a=b,agent.pools[0].flags={--sentinal=/a}", "flags"),
    ] {
        let error = render(&[&format!("--set={setting}")]).unwrap_err();
        assert!(error.contains("schema") && error.contains(name), "{error}");
    }
    let pool = json!({"name": "a", "nodeSelector": {"a": "b"}});
    assert_says(&render(&[&format!("--set-json=agent.pools=[{pool},{pool}]")]).unwrap_err(), &["two pools named a"]);
}

/// Whether `whole` has all that `part` says, which is how GitOps tools compare.
fn holds(whole: &Value, part: &Value) -> bool {
    match part {
        Value::Object(fields) => fields.iter().all(|(key, field)| holds(&whole[key], field)),
        Value::Array(parts) => {
            items(whole).len() == parts.len() && items(whole).iter().zip(parts).all(|(whole, part)| holds(whole, part))
        }
        _ => whole == part,
    }
}

#[test]
#[ignore = "needs helm, from the PATH or conda-forge"]
fn every_workload_takes_every_value_and_keeps_its_selector() {
    let objects = render(&[EVERY_VALUE]).unwrap();
    let workloads = Vec::from_iter(objects.values().filter(|object| object["apiVersion"] == "apps/v1"));
    assert_eq!(workloads.len(), 8);
    for workload in workloads {
        let (selector, pod) = (&workload["spec"]["selector"], &workload["spec"]["template"]["spec"]);
        let container = json!({
            "envFrom": [{"configMapRef": {"name": "proxy"}}],
            "securityContext": {"readOnlyRootFilesystem": false, "allowPrivilegeEscalation": false},
        });
        let expected = json!({
            "metadata": {"labels": {"team": "platform", "tier": "ops"}, "annotations": {"example.com/owner": "ops"}},
            "spec": {"template": {
                "metadata": {
                    "labels": merged(json!({"team": "platform", "azure.workload.identity/use": "true"}), selector["matchLabels"].clone()),
                    "annotations": {"example.com/owner": "platform", "example.com/scrape": "true"},
                },
                "spec": {
                    "priorityClassName": "system-node-critical",
                    "securityContext": {"fsGroup": 1_000_680_000, "seccompProfile": {"type": "RuntimeDefault"}},
                    "topologySpreadConstraints": [{"topologyKey": "zone", "labelSelector": selector}],
                    "containers": [container],
                },
            }},
        });
        assert!(holds(workload, &expected), "{workload}");
        assert_says(&pod.to_string(), &["NO_PROXY", "fieldRef", "/roots", "configMap\"", "not-ready", "excluded"]);
        let account = format!("/api/v1/namespaces/keelson-system/serviceaccounts/{}", text(&pod["serviceAccountName"]));
        assert_eq!(objects[&account]["metadata"]["annotations"]["example.com/role"], "keelson");
    }
    let says = |path: &str, parts: &[&str]| assert_says(&objects[path].to_string(), parts);
    says(
        &format!("{WORKLOADS}/deployments/keelson-reboot"),
        &["unschedulable", "exclude-from-external-load-balancers"],
    );
    says(&format!("{WORKLOADS}/daemonsets/keelson-agent-flatcar"), &["--update-engine", "/host/usr", "fargate"]);
    says(&format!("{POLICIES}/gpus"), &["Observe"]);
    says("/api/v1/namespaces/keelson-system/configmaps/roots", &["{{ kept }}"]);
    says("/api/v1/namespaces/keelson-system/configmaps/proxy", &[r#""RELEASE":"keelson""#]);

    let plain = render(&["--set=reboot.priorityClassName=,agent.priorityClassName=,criticalPodsQuota=false"]).unwrap();
    assert!(!json!(plain).to_string().contains("-critical"));
}

#[test]
#[ignore = "needs helm, from the PATH or conda-forge"]
fn a_tag_of_digits_and_a_digest_reach_the_image() {
    let digest = format!("sha256:{}", "a".repeat(64));
    for (setting, image) in [
        ("--set=image.tag=20261229".into(), "keelson:20261229".into()),
        ("--set-json=image.tag=20261229".into(), "keelson:20261229".into()),
        ("--set=image.tag=0".into(), "keelson:0".into()),
        (format!("--set=image.tag=v1,image.digest={digest}"), format!("keelson:v1@{digest}")),
    ] {
        let agent = &render(&[&setting]).unwrap()[&format!("{WORKLOADS}/daemonsets/keelson-agent")];
        assert_eq!(agent["spec"]["template"]["spec"]["containers"][0]["image"], json!(image));
    }
}

#[test]
#[ignore = "needs helm, from the PATH or conda-forge"]
fn it_works_as_a_subchart_and_for_a_newer_kubernetes() {
    let scratch = ProcessGroup::new().unwrap();
    let parent = scratch.folder().join("parent");
    output_of(assets::helm().args(["package", "charts/keelson", "--destination"]).arg(parent.join("charts"))).unwrap();
    let dependency = json!({"name": "keelson", "version": "*", "alias": "nodes", "condition": "nodes.enabled"});
    let chart = json!({"apiVersion": "v2", "name": "parent", "version": "1.0.0", "dependencies": [dependency]});
    let values = json!({"global": {"site": "a"}, "nodes": {"enabled": true, "namespaceOverride": "keelson-system"}});
    std::fs::write(parent.join("Chart.yaml"), chart.to_string()).unwrap();
    std::fs::write(parent.join("values.yaml"), values.to_string()).unwrap();

    let parent = parent.to_str().unwrap();
    assert_eq!(render_chart(parent, &["--namespace=other", "--kube-version=1.40.0-gke.1"]), render(&[]));
    assert_eq!(render_chart(parent, &["--set=nodes.enabled=false"]), Ok(BTreeMap::new()));
}

#[tokio::test]
#[ignore = "needs helm, from the PATH or conda-forge"]
async fn behind_a_quota_rule_each_node_gets_one_agent_and_a_second_sync_changes_nothing() {
    let plane = ControlPlane::start_limiting_critical_pods().await.unwrap();
    let api = plane.api().await;
    let nodes = [
        ("both", json!({"os": "flatcar", "vendor": "suse", "gpu": "true"}), "flatcar"),
        ("flatcar", json!({"os": "flatcar"}), "flatcar"),
        ("gpu", json!({"gpu": "true"}), ""),
        ("plain", json!({}), ""),
        ("suse-gpu", json!({"vendor": "suse", "gpu": "true"}), "suse-gpu"),
    ];
    let left_out = [("fargate", json!({"os": "flatcar", "eks.amazonaws.com/compute-type": "fargate"}), "")];
    for (name, labels, _) in nodes.iter().chain(&left_out) {
        let labels = merged(json!({"kubernetes.io/os": "linux"}), labels.clone());
        api.apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}})).await;
    }
    // These nodes have no kubelet, and so get taints.
    let values = [EVERY_VALUE, r#"--set-json=agent.tolerations=[{"operator":"Exists"}]"#];
    let helm = |command: &[&str]| {
        let mut helm = assets::helm();
        helm.env("KUBECONFIG", plane.kubeconfig()).env("KUBECACHEDIR", plane.kubeconfig().with_file_name("helm-cache"));
        output_of(helm.args(command).args(["keelson", "charts/keelson", "--namespace=keelson-system"]).args(values))
            .unwrap()
    };
    plane.kubectl(&["apply", "-f", "deploy/namespace.yaml"]).unwrap();
    helm(&["install"]);

    let expected = Vec::from_iter(nodes.iter().map(|(node, _, pool)| format!("{node} {pool}")));
    let placement = |pod: &Value| {
        let required = &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        let node = &required["nodeSelectorTerms"][0]["matchFields"][0]["values"][0];
        format!("{} {}", text(node), text(&pod["metadata"]["labels"]["keelson.dev/agent-pool"]))
    };
    until("one agent for each node, from its pool", async || {
        let agents = api.list("/api/v1/pods?labelSelector=app.kubernetes.io/name%3Dkeelson-agent").await;
        let mut placed = Vec::from_iter(agents.iter().map(placement));
        placed.sort();
        placed == expected
    })
    .await;

    let objects = render(&values).unwrap();
    let generations = async || {
        let mut generations = BTreeMap::new();
        for (path, object) in &objects {
            let live = api.get(path).await;
            assert!(holds(&live, object), "{object} became {live}");
            generations.insert(path, live["metadata"]["generation"].clone());
        }
        generations
    };
    let before = generations().await;
    helm(&["upgrade"]);
    let file = plane.kubeconfig().with_file_name("rendered.yaml");
    std::fs::write(&file, helm(&["template"])).unwrap();
    plane.kubectl(&["apply", "--server-side", "--force-conflicts", "-f", file.to_str().unwrap()]).unwrap();
    assert_eq!(generations().await, before);
}
