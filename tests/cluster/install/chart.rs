//! The Helm chart, against `deploy/`.

use std::{collections::BTreeMap, process::Command};

use keelson_testbed::{assets, process::output_of, repository};

use crate::support::*;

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
    let mut helm = assets::helm();
    helm.args(["template", "keelson", "charts/keelson", "--namespace=keelson-system", "--kube-version=1.32.0"])
        .args(settings);
    output_of(&mut helm)
        .map(|yaml| by_name(&yaml))
        .map_err(|error| error.to_string().rsplit("failed: ").next().unwrap().into())
}

fn kustomize(components: &[&str]) -> BTreeMap<String, Value> {
    let processes = keelson_testbed::process::ProcessGroup::new().unwrap();
    output_of(Command::new("cp").arg("-r").arg(repository().join("deploy")).arg(processes.folder())).unwrap();
    let components = Vec::from_iter(components.iter().map(|name| format!("deploy/components/{name}")));
    std::fs::write(
        processes.folder().join("kustomization.yaml"),
        json!({"resources": ["deploy"], "components": components}).to_string(),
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
    let all = "--set=cloud.enabled=true,admission.enabled=true,monitoring.alerts=true,monitoring.serviceMonitor=true,monitoring.dashboard=true";
    let flatcar = "--set=agent.flags={--sentinel=/host/run/reboot-required,--update-engine,--os-root=/host}";
    for (settings, components) in [
        (&[][..], &[][..]),
        (&[all, flatcar], &["cloud", "admission", "alerts", "service-monitor", "dashboard", "flatcar"]),
    ] {
        let [chart, deploy] = [render(settings).unwrap(), kustomize(components)].map(|mut objects| {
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
fn values_reach_the_objects_and_no_other_namespace_is_named() {
    let values = "--set=image.repository=r.example/k,image.tag=v2,reboot.replicas=3,agent.resources.limits.memory=1Gi,bundle.enabled=false";
    let objects = render(&[values, "--namespace=ops", "--set=cloud.enabled=true,admission.enabled=true"]).unwrap();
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
    ] {
        let error = render(&[&format!("--set={setting}")]).unwrap_err();
        assert!(error.contains("schema") && error.contains(name), "{error}");
    }
}
