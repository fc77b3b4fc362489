//! Turns each Plan of system-upgrade-controller into PodTemplates, a NodeUpgrade and a RebootPolicy.

use std::collections::BTreeSet;

use keelson_api::{node_upgrade::JOBS_NAMESPACE, values::parse_duration};
use serde_json::{Value, json};

use super::{
    error::{MigrateError, SettingError},
    migration::Migration,
    windows,
};
use crate::json::{items, text};

pub const API_VERSION: &str = "upgrade.cattle.io/v1";
/// Images whose version is that of the kubelet afterwards, and whose `prepare PLAN` only waits for that Plan.
const KUBERNETES_IMAGES: [&str; 2] = ["k3s-upgrade", "rke2-upgrade"];
const CARRIED: &str = "concurrency nodeSelector serviceAccountName version channel secrets tolerations exclusive window prepare upgrade \
    cordon drain imagePullSecrets postCompleteDelay priorityClassName jobActiveDeadlineSecs";
/// What a drain of Keelson's does anyway.
const USUAL_DRAIN_FIELDS: [&str; 5] = ["timeout", "force", "deleteLocalData", "deleteEmptydirData", "ignoreDaemonSets"];

#[derive(Debug, Default)]
pub struct PlanMigration {
    pub objects: Vec<Value>,
    pub notes: Vec<String>,
}

struct Plan<'a> {
    name: &'a str,
    spec: &'a Value,
    /// Empty if only its channel could tell.
    version: &'a str,
}

pub fn migrate(objects: &[Value]) -> Result<PlanMigration, MigrateError> {
    let plans = Vec::from_iter(objects.iter().filter(|it| it["apiVersion"] == API_VERSION && it["kind"] == "Plan"));
    let names = Vec::from_iter(plans.iter().map(|plan| text(&plan["metadata"]["name"])));
    if let Some(twice) = names.iter().find(|name| names.iter().filter(|other| other == name).count() > 1) {
        return Err(MigrateError::Ambiguous { kind: "Plan of one name", workloads: vec![(*twice).into()] });
    }
    if names.contains(&"") {
        return Err(MigrateError::Setting { workload: "a Plan".into(), error: SettingError::Missing("metadata.name") });
    }
    if plans.is_empty() {
        return Err(MigrateError::NotFound("Plan of system-upgrade-controller"));
    }
    let mut all = PlanMigration::default();
    for (object, name) in plans.into_iter().zip(&names) {
        let version = object["spec"]["version"].as_str().unwrap_or(text(&object["status"]["latestVersion"]));
        let plan = Plan { name, spec: &object["spec"], version };
        let made =
            plan.carry(&names).map_err(|error| MigrateError::Setting { workload: format!("Plan {name}"), error })?;
        all.objects.extend(made.objects);
        all.notes.extend(made.notes.iter().map(|note| format!("Plan {name}: {note}")));
    }
    all.notes.extend([
        "note: each NodeUpgrade is suspended. Install the component jobs, delete the Plans, and then remove `suspend`".into(),
        "note: a policy also reboots its nodes when their agents ask. Where two select one node, give one a higher priority".into(),
    ]);
    Ok(all)
}

fn is_kubernetes_image(container: &Value) -> bool {
    let repository = text(&container["image"]).rsplit('/').next().unwrap_or_default().split([':', '@']).next();
    repository.is_some_and(|name| KUBERNETES_IMAGES.contains(&name))
}

fn without_nulls(mut object: Value) -> Value {
    object.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    object
}

impl Plan<'_> {
    fn carry(&self, all_plans: &[&str]) -> Result<PlanMigration, SettingError> {
        let (spec, mut policy) = (self.spec, Migration::default());
        if text(&spec["upgrade"]["image"]).is_empty() {
            return Err(SettingError::Missing("spec.upgrade.image"));
        }
        let mut upgrade = json!({"suspend": true, "reboot": "Never", "nodeSelector": self.selector()});
        let timeout = self.timeout(&mut policy);
        let mut objects = vec![self.template("run", &spec["upgrade"])];
        upgrade["run"] = json!({"podTemplate": format!("{}-run", self.name), "timeout": timeout});
        match (items(&spec["prepare"]["args"]), is_kubernetes_image(&spec["prepare"])) {
            ([verb, first], true) if verb == "prepare" && all_plans.contains(&text(first)) => {
                policy.set("after", json!([{"policy": first}]))
            }
            ([verb, first], true) if verb == "prepare" => {
                policy.only_observe(format!("it waits for Plan {}, which was not read", text(first)))
            }
            _ if spec["prepare"].is_object() => {
                objects.push(self.template("prepare", &spec["prepare"]));
                upgrade["prepare"] = json!({"podTemplate": format!("{}-prepare", self.name), "timeout": timeout});
            }
            _ => {}
        }
        if is_kubernetes_image(&spec["upgrade"]) && !self.version.is_empty() {
            // The controller stores a channel's version as a tag would spell it.
            let version = self.version.replace("-k3s", "+k3s").replace("-rke2", "+rke2");
            upgrade["verify"] = format!("self.status.nodeInfo.kubeletVersion == {}", json!(version)).into();
        } else {
            upgrade["revision"] = self.version.into();
            policy.notes.push("note: with no verify, it runs again on the nodes that the Plan has done. If its Job reboots the node, \
                remove that and set `reboot: Always`, or add a verify".into());
        }
        policy.set("nodeSelector", self.selector());
        self.carry_policy(&mut policy)?;
        self.name_the_rest(&mut policy);
        objects.push(json!({"apiVersion": "keelson.dev/v1alpha1", "kind": "NodeUpgrade", "metadata": {"name": self.name}, "spec": upgrade}));
        objects.push(policy.policy(self.name));
        Ok(PlanMigration { objects, notes: policy.notes })
    }

    /// A Plan with no selector selects no node. Nor does it select one that is labelled `disabled` for it.
    fn selector(&self) -> Value {
        let (own, label) = (&self.spec["nodeSelector"], format!("plan.upgrade.cattle.io/{}", self.name));
        let mut terms = items(&own["matchExpressions"]).to_vec();
        terms.push(json!({"key": label, "operator": "NotIn", "values": ["disabled"]}));
        terms.extend((!own.is_object()).then(|| json!({"key": "kubernetes.io/hostname", "operator": "DoesNotExist"})));
        without_nulls(json!({"matchLabels": own["matchLabels"], "matchExpressions": terms}))
    }

    /// The controller's own default is 15 minutes.
    fn timeout(&self, policy: &mut Migration) -> String {
        match self.spec["jobActiveDeadlineSecs"].as_u64() {
            Some(0) => {
                policy
                    .notes
                    .push("not carried over: jobActiveDeadlineSecs: a Job must have a timeout, and gets 24h".into());
                "24h".into()
            }
            seconds => format!("{}s", seconds.unwrap_or(900)),
        }
    }

    /// With what the controller gives every such pod.
    fn template(&self, purpose: &str, own: &Value) -> Value {
        let image = text(&own["image"]);
        let has_tag = image.rsplit('/').next().is_some_and(|name| name.contains([':', '@']));
        let image = if has_tag || self.version.is_empty() {
            image.into()
        } else {
            format!("{image}:{}", self.version.replace('+', "-"))
        };
        let variables = [
            ("SYSTEM_UPGRADE_NODE_NAME", "$(NODE_NAME)"),
            ("SYSTEM_UPGRADE_PLAN_NAME", self.name),
            ("SYSTEM_UPGRADE_PLAN_LATEST_VERSION", self.version),
        ];
        let env = variables
            .map(|(name, value)| json!({"name": name, "value": value}))
            .into_iter()
            .chain(items(&own["envs"]).to_vec());
        let mut volumes = vec![json!({"name": "host-root", "hostPath": {"path": "/", "type": "Directory"}})];
        let mut mounts = vec![json!({"name": "host-root", "mountPath": "/host"})];
        for volume in items(&own["volumes"]) {
            volumes.push(json!({"name": volume["name"], "hostPath": {"path": volume["source"]}}));
            mounts.push(json!({"name": volume["name"], "mountPath": volume["destination"]}));
        }
        for (index, secret) in items(&self.spec["secrets"]).iter().enumerate() {
            let path = secret["path"].as_str().filter(|path| !path.is_empty()).unwrap_or(text(&secret["name"]));
            let path = if path.starts_with('/') { path.into() } else { format!("/run/system-upgrade/secrets/{path}") };
            let source = without_nulls(json!({"secretName": secret["name"], "defaultMode": secret["defaultMode"]}));
            volumes.push(json!({"name": format!("secret-{index}"), "secret": source}));
            mounts.push(json!({"name": format!("secret-{index}"), "mountPath": path, "readOnly": true}));
        }
        let container = without_nulls(json!({
            "name": purpose, "image": image, "command": own["command"], "args": own["args"], "env": Vec::from_iter(env),
            "envFrom": own["envFrom"], "volumeMounts": mounts, "securityContext": own.get("securityContext").unwrap_or(&json!({"privileged": true})),
        }));
        let pod = without_nulls(json!({
            "hostPID": true, "hostIPC": true, "hostNetwork": true, "dnsPolicy": "ClusterFirstWithHostNet", "restartPolicy": "Never",
            "priorityClassName": self.spec["priorityClassName"], "imagePullSecrets": self.spec["imagePullSecrets"],
            "containers": [container], "volumes": volumes,
        }));
        let metadata = json!({"name": format!("{}-{purpose}", self.name), "namespace": JOBS_NAMESPACE});
        json!({"apiVersion": "v1", "kind": "PodTemplate", "metadata": metadata, "template": {"spec": pod}})
    }

    fn carry_policy(&self, policy: &mut Migration) -> Result<(), SettingError> {
        let (spec, drain) = (self.spec, &self.spec["drain"]);
        match spec["concurrency"].as_u64() {
            Some(nodes @ 1..) => policy.set("maxConcurrent", nodes),
            _ => policy.only_observe("its concurrency is not above zero"),
        }
        if !drain.is_object() {
            policy.set("drain.mode", "Skip");
            policy.notes.push(
                "note: it did not drain, so neither does its policy, also for reboots. Remove drain.mode to drain"
                    .into(),
            );
        }
        // A number is in nanoseconds.
        let drain_timeout = drain["timeout"]
            .as_u64()
            .map(|it| json!(format!("{}s", it / 1_000_000_000)))
            .unwrap_or(drain["timeout"].clone());
        for (field, own, value) in [
            ("drain.timeout", "drain.timeout", &drain_timeout),
            ("recovery.soak", "postCompleteDelay", &spec["postCompleteDelay"]),
        ] {
            match value.as_str().map(parse_duration) {
                Some(Ok(duration)) if duration.as_secs() > 0 => {
                    policy.set(field, keelson_api::values::show_duration(duration))
                }
                Some(Err(_)) => return Err(invalid(own, value, "a duration such as 90s")),
                _ => {}
            }
        }
        let window = &spec["window"];
        if window.is_object() {
            let zone = window["timeZone"].as_str().filter(|zone| !zone.is_empty()).unwrap_or("UTC");
            windows::check_zone("window.timeZone", zone)?;
            let day = |it: &Value| {
                windows::day(it.as_str().unwrap_or(&it.to_string())).ok_or_else(|| invalid("window.days", it, "a day"))
            };
            let days: BTreeSet<_> = items(&window["days"]).iter().map(day).collect::<Result<_, _>>()?;
            let time = |field: &'static str, default| {
                windows::time(window[field].as_str().unwrap_or(default))
                    .ok_or_else(|| invalid(field, &window[field], "a time such as 22:00"))
            };
            // The controller has kured's code for windows.
            let days = if days.is_empty() { (0..7).collect() } else { days };
            match windows::of_kured(&days, time("startTime", "0:00")?, time("endTime", "23:59:59")?, zone) {
                Some(windows) if windows.is_empty() => policy.only_observe("its window is shorter than a minute"),
                Some(windows) => policy.set("windows", json!(windows)),
                None => {}
            }
        }
        Ok(())
    }

    fn name_the_rest(&self, policy: &mut Migration) {
        let spec = self.spec;
        let mut skip = |field: &str, why: &str| policy.notes.push(format!("not carried over: {field}: {why}"));
        let keys =
            |object: &Value| Vec::from_iter(object.as_object().into_iter().flatten().map(|(key, _)| key.clone()));
        for field in keys(spec).iter().filter(|field| !CARRIED.split_whitespace().any(|known| known == *field)) {
            skip(field, "Keelson has nothing like it");
        }
        for field in keys(&spec["drain"]).iter().filter(|field| !USUAL_DRAIN_FIELDS.contains(&field.as_str())) {
            skip(&format!("drain.{field}"), "Keelson evicts every pod, within its budget and its own grace period");
        }
        let version = if self.version.is_empty() {
            "put a version in the image's tag".into()
        } else {
            format!("the version stays {}", self.version)
        };
        for (field, why) in [
            ("channel", format!("Keelson follows no channel; {version}")),
            (
                "serviceAccountName",
                format!(
                    "the Job needs no rights to drain. If it calls the API itself, give it an account in {JOBS_NAMESPACE}"
                ),
            ),
            ("tolerations", "a Job runs on every selected node, whatever its taints".into()),
            ("secrets", format!("copy them to {JOBS_NAMESPACE}. A change to one starts no new run")),
            ("imagePullSecrets", format!("copy them to {JOBS_NAMESPACE}")),
        ] {
            if !spec[field].is_null() {
                skip(field, &why);
            }
        }
        if ["upgrade", "prepare"]
            .iter()
            .any(|it| json!([spec[it]["envFrom"], spec[it]["envs"]]).to_string().contains("Ref\""))
        {
            skip("envs and envFrom", &format!("copy the Secrets and ConfigMaps that they name to {JOBS_NAMESPACE}"));
        }
        if spec["nodeSelector"].to_string().contains("plan.upgrade.cattle.io/") {
            skip(
                "nodeSelector",
                "nothing will set the labels plan.upgrade.cattle.io/ that it reads; order the policies with `after`",
            );
        }
    }
}

fn invalid(field: &'static str, value: &Value, expected: &'static str) -> SettingError {
    SettingError::InvalidField { field, value: value.to_string(), expected }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(name: &str, change: Value) -> Value {
        let mut spec = json!({"concurrency": 2, "nodeSelector": {}, "version": "v1.35.2+k3s1", "upgrade": {"image": "rancher/k3s-upgrade"}});
        json_patch::merge(&mut spec, &change);
        json!({"apiVersion": API_VERSION, "kind": "Plan", "metadata": {"name": name}, "spec": spec})
    }

    #[test]
    fn agents_that_wait_for_servers_become_a_policy_after_theirs_with_proof_of_the_version() {
        let prepare = json!({"image": "rancher/k3s-upgrade", "args": ["prepare", "server"]});
        let window = json!({"days": ["sa"], "startTime": "02:00", "endTime": "04:00"});
        let agent =
            plan("agent", json!({"prepare": prepare, "drain": {"timeout": 90_000_000_000u64}, "window": window}));
        let objects = migrate(&[agent, plan("server", json!({}))]).unwrap().objects;
        let [template, upgrade, policy] = [0, 1, 2].map(|index| &objects[index]);
        assert_eq!(template["template"]["spec"]["containers"][0]["image"], "rancher/k3s-upgrade:v1.35.2-k3s1");
        assert_eq!(upgrade["spec"]["verify"], "self.status.nodeInfo.kubeletVersion == \"v1.35.2+k3s1\"");
        assert_eq!(json!([upgrade["spec"]["prepare"], upgrade["spec"]["suspend"]]), json!([null, true]));
        let spec = &policy["spec"];
        assert_eq!(
            json!([spec["after"], spec["drain"], spec["maxConcurrent"]]),
            json!([[{"policy": "server"}], {"timeout": "1m30s"}, 2])
        );
        assert_eq!(spec["windows"], json!([{"days": ["Sat"], "start": "02:00", "duration": "2h", "timeZone": "UTC"}]));
        assert_eq!(objects[5]["spec"]["drain"]["mode"], "Skip");
    }

    #[test]
    fn a_plan_with_no_name_is_refused() {
        assert!(migrate(&[plan("", json!({}))]).is_err_and(|error| error.to_string().contains("metadata.name")));
    }

    #[test]
    fn what_cannot_be_carried_over_is_named() {
        for (change, expected) in [
            (json!({"channel": "https://example.com/stable", "version": null}), "follows no channel"),
            (json!({"postCompleteLabels": {"a": "b"}}), "postCompleteLabels"),
            (json!({"drain": {"disableEviction": true}}), "drain.disableEviction"),
            (json!({"secrets": [{"name": "script"}]}), "secrets: copy"),
            (json!({"concurrency": 0}), "only observes"),
            (json!({"window": {"days": ["someday"]}}), "window.days"),
            (json!({"upgrade": null}), "spec.upgrade.image"),
        ] {
            let said = migrate(&[plan("p", change)]).map_or_else(|error| error.to_string(), |it| it.notes.join("\n"));
            assert!(said.contains(expected), "{said}");
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_json_in_a_plan_gives_a_suspended_upgrade_or_an_error(
            field in proptest::sample::select(Vec::from_iter(CARRIED.split_whitespace())),
            value in crate::testing::any_json(),
        ) {
            if let Ok(made) = migrate(&[plan("p", json!({field: value}))]) {
                proptest::prop_assert!(made.objects.iter().any(|it| it["kind"] == "NodeUpgrade" && it["spec"]["suspend"] == true));
            }
        }
    }
}
