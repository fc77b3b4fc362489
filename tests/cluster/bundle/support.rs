//! What the tests of sets share.

use keelson_testbed::process::Process;

use crate::support::*;

pub fn annotated(object: Value, annotations: Value) -> Value {
    merged(object, json!({"metadata": {"annotations": annotations}}))
}

/// Its pods have the label `app: NAME-VERSION`, so that a test can stall or finish those of one version.
pub fn versioned(name: &str, version: &str) -> Value {
    let (stable, labels) = (json!({"name": name}), json!({"name": name, "app": format!("{name}-{version}")}));
    let mut object = merged(deployment(name, 1), json!({"spec": {"template": {"metadata": {"labels": labels}}}}));
    object["spec"]["selector"]["matchLabels"] = stable;
    object
}

pub fn hook(name: &str, version: &str, moment: &str) -> Value {
    let template = json!({"metadata": {"labels": {"app": format!("{name}-{version}")}}});
    let mut job = merged(job(name, 0), json!({"spec": {"backoffLimit": 0, "template": template}}));
    job["spec"].as_object_mut().unwrap().remove("ttlSecondsAfterFinished");
    annotated(job, json!({"keelson.dev/hook": moment}))
}

/// The version of a [`versioned`] Deployment that is in the cluster, or nothing.
pub async fn version_of(world: &World, name: &str) -> String {
    let object = live(world, &deployment(name, 0)).await;
    text(&object["spec"]["template"]["metadata"]["labels"]["app"]).rsplit('-').next().unwrap().into()
}

pub async fn exists(world: &World, object: &Value) -> bool {
    !live(world, object).await.is_null()
}

pub async fn until_running(world: &World, app: &str) {
    until(app, async || world.pods(app).await.iter().any(|pod| pod["status"]["phase"] == "Running")).await;
}

pub fn start_apply(world: &World, kubeconfig: &std::path::Path, objects: &[Value], flags: &[&str]) -> Process {
    world.spawn(kubeconfig, &[&["apply", "app", "-n", &world.namespace, "-f", &world.file(objects)], flags].concat())
}

/// Returns all that it printed.
pub async fn ends_with(process: &Process, code: i32) -> String {
    assert_eq!(process.exited().await.code(), Some(code), "{}", process.log());
    process.log()
}

pub fn kubectl(world: &World, tenant: &Tenant, arguments: &[&str]) -> String {
    let own = ["--kubeconfig", tenant.kubeconfig.to_str().unwrap(), "-n", &tenant.namespace];
    world.plane().kubectl(&[arguments, &own].concat()).unwrap()
}
