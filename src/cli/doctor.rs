//! `keelson doctor`. A check that cannot be made is a finding too, and stops no other.

mod platform;
mod quota;
mod surge_webhook;

use std::sync::Arc;

use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, Deployment},
        coordination::v1::Lease,
        core::v1::{Node, ResourceQuota},
    },
    apimachinery::pkg::version::Info,
};
use keelson_api::{AdmissionStep, Bundle, CloudProvider, NodeAgent};
use serde::Serialize;
use serde_json::Value;

use super::{
    error::CliError,
    installed::has_controller,
    options::ClusterOptions,
    output::{self, OutputFormat},
};
use crate::{
    admission,
    cluster::{
        ApiError, Cluster, ResourceRef,
        access_review::{self, rights},
        error::INSTALL_CRDS,
        lease,
        meta::Meta,
    },
    disruption::{pdb::Pdb, pod::Pod},
    json::{items, text},
    manifest::Manifests,
    operator, power,
    reboot::{
        commands::doctor::{self, Finding},
        controller::{other_tool_watch, preflight},
        schedule::{fleet::Fleet, pass::Pass},
    },
    surge,
    text::{counted, some_of},
};

const AGENT: &str = "keelson-agent";
const OLDEST_KUBERNETES: u32 = 32;
const CRDS: [&str; 10] = [
    include_str!("../../crds/admissionsteps.yaml"),
    include_str!("../../crds/bundles.yaml"),
    include_str!("../../crds/cloudproviders.yaml"),
    include_str!("../../crds/nodeagents.yaml"),
    include_str!("../../crds/nodepowers.yaml"),
    include_str!("../../crds/nodereboots.yaml"),
    include_str!("../../crds/nodeupgrades.yaml"),
    include_str!("../../crds/readinessrules.yaml"),
    include_str!("../../crds/rebootledgers.yaml"),
    include_str!("../../crds/rebootpolicies.yaml"),
];
const REINSTALL: &str =
    "apply Keelson's manifests again, or run `helm upgrade`; if it is in another namespace, pass -n";

#[derive(clap::Args)]
pub struct DoctorOptions {
    /// How to print
    #[arg(short, long, value_enum, default_value = "table")]
    output: OutputFormat,
}

#[derive(Serialize)]
struct Check {
    check: &'static str,
    findings: Vec<Finding>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
}

type Findings = Result<Vec<Finding>, ApiError>;

pub async fn run(cluster_options: &ClusterOptions, options: DoctorOptions) -> Result<(), CliError> {
    let (cluster, namespace) = (&cluster_options.connect().await?, cluster_options.operator_namespace());
    let version: Info = cluster.get_as(&ResourceRef::discovery("version"), "application/json").await?;
    let (crds, controllers, fleet, budgets) =
        futures::join!(crds(cluster), controllers(cluster, namespace), Fleet::read_cached(cluster), budgets(cluster));
    let pass = fleet.as_ref().map(|fleet| Pass::new(fleet, jiff::Timestamp::now()));
    let of_fleet = |check: fn(&Pass) -> Vec<Finding>| pass.as_ref().map(check).map_err(|error| (*error).clone());
    let (rights, leaders) = match &controllers {
        Ok(controllers) => {
            futures::join!(accounts(cluster, namespace, controllers), leaders(cluster, namespace, controllers))
        }
        Err(error) => (Err(error.clone()), Err(error.clone())),
    };
    let checks = [
        ("Kubernetes", Ok(kubernetes(&version))),
        ("CRDs", crds),
        ("rights", rights),
        ("leaders", leaders),
        ("agents", of_fleet(doctor::agents)),
        ("policies", of_fleet(doctor::policies)),
        ("budgets", budgets),
        ("rival tools", other_tool_watch::read(cluster).await.map(|other_tools| doctor::other_tools(&other_tools))),
    ];
    let mut checks = Vec::from(checks);
    checks.extend(pass.as_ref().ok().and_then(doctor::repairs).map(|findings| ("repair", Ok(findings))));
    if controllers.as_ref().is_ok_and(|controllers| *controllers == [surge::NAME]) {
        checks.retain(|(check, _)| ["Kubernetes", "rights", "leaders", "budgets"].contains(check));
    }
    if controllers.is_ok_and(|controllers| controllers.contains(&surge::NAME)) {
        checks.push(("surge", surge_webhook::findings(cluster, namespace).await));
    }
    let checks = checks.into_iter().map(|(check, findings)| Check {
        check,
        findings: findings.unwrap_or_else(unchecked),
        notes: Vec::new(),
    });
    let checks = Vec::from_iter(checks.chain(platforms(cluster, namespace, &version).await));
    match options.output {
        OutputFormat::Json => output::print_json(&checks),
        OutputFormat::Table => checks.iter().for_each(print),
    }
    match checks.iter().map(|check| check.findings.len()).sum() {
        0 => Ok(()),
        count => Err(CliError::Failed(format!("found {}", counted(count, "problem")))),
    }
}

fn unchecked(error: ApiError) -> Vec<Finding> {
    vec![Finding::new(format!("not checked: {error}"), "fix that, and run this again")]
}

fn print(Check { check, findings, notes }: &Check) {
    if findings.is_empty() && notes.is_empty() {
        output::print(format!("ok       {check}"));
    }
    for Finding { problem, fix } in findings {
        output::print_all([format!("PROBLEM  {check}: {problem}"), format!("         fix: {fix}")]);
    }
    for note in notes {
        output::print(format!("note     {note}"));
    }
}

fn kubernetes(Info { minor, git_version, .. }: &Info) -> Vec<Finding> {
    let is_old = minor.trim_end_matches('+').parse().is_ok_and(|minor: u32| minor < OLDEST_KUBERNETES);
    let problem = format!("Kubernetes {git_version} is too old");
    Vec::from_iter(is_old.then(|| Finding::new(problem, format!("upgrade to 1.{OLDEST_KUBERNETES} or later"))))
}

/// None on a cluster that is no known platform.
async fn platforms(cluster: &Cluster, namespace: &str, version: &Info) -> Option<Check> {
    let (nodes, mut findings) = match cluster.list_quickly(&ResourceRef::all::<Node>()).await {
        Ok(nodes) => (nodes, Vec::new()),
        Err(error) => (Vec::new(), unchecked(error)),
    };
    let platforms = platform::recognise(&version.git_version, &nodes);
    if platforms.iter().any(|it| it.name == platform::GKE) {
        findings.extend(critical_pods_quota(cluster, namespace).await.unwrap_or_else(unchecked));
    }
    let notes = platforms.iter().flat_map(|it| it.notes.iter().map(|note| format!("{}: {note}", it.name))).collect();
    (!platforms.is_empty() || !findings.is_empty()).then_some(Check { check: "platform", findings, notes })
}

async fn critical_pods_quota(cluster: &Cluster, namespace: &str) -> Findings {
    let mut workloads = Vec::new();
    for kind in [ResourceRef::all::<Deployment>(), ResourceRef::all::<DaemonSet>()] {
        workloads.extend(
            cluster.list::<Value>(&kind.within(namespace).labelled("app.kubernetes.io/part-of=keelson")).await?,
        );
    }
    let quotas = cluster.list(&ResourceRef::all::<ResourceQuota>().within(namespace)).await?;
    let finding = |class| {
        Finding::new(
            format!("GKE creates no pod of the class {class}, since no ResourceQuota in {namespace} covers it"),
            "apply Keelson's manifests again, or run `helm upgrade` with criticalPodsQuota=true",
        )
    };
    Ok(quota::uncovered_classes(&workloads, &quotas).into_iter().map(finding).collect())
}

/// A field of `ours` that the other schema lacks, and that the API server would therefore drop.
fn missing_field(ours: &Value, installed: &Value) -> Option<String> {
    let mut fields = ours["properties"].as_object().into_iter().flatten();
    let in_fields = fields.find_map(|(name, field)| match installed["properties"].get(name) {
        Some(theirs) => Some(format!(".{name}{}", missing_field(field, theirs)?)),
        None => Some(format!(".{name}")),
    });
    in_fields.or_else(|| missing_field(ours.get("items")?, &installed["items"]))
}

async fn crds(cluster: &Cluster) -> Findings {
    let (mut ours, mut absent, mut findings) = (Manifests::default(), Vec::new(), Vec::new());
    CRDS.iter().for_each(|crd| ours.read("crds", crd.as_bytes()));
    let ours = Vec::from_iter(ours.documents.iter().map(|document| document.object.parsed()));
    for crd in &ours {
        let (name, version) = (text(&crd["metadata"]["name"]), &crd["spec"]["versions"][0]);
        let target = ResourceRef::new("apiextensions.k8s.io/v1", "customresourcedefinitions").named(name);
        let Some(installed) = cluster.get::<Value>(&target).await? else {
            absent.push(name);
            continue;
        };
        let served = items(&installed["spec"]["versions"])
            .iter()
            .find(|it| it["name"] == version["name"] && it["served"] == true);
        let lack = match served {
            Some(served) => missing_field(&version["schema"]["openAPIV3Schema"], &served["schema"]["openAPIV3Schema"]),
            None => Some(format!("version {}", text(&version["name"]))),
        };
        findings.extend(lack.map(|lack| Finding::new(format!("{name} is out of date: it lacks {lack}"), INSTALL_CRDS)));
    }
    findings.extend(
        (!absent.is_empty()).then(|| Finding::new(format!("these are missing: {}", some_of(absent)), INSTALL_CRDS)),
    );
    Ok(findings)
}

/// Those that have a Deployment or a leader. The reboot controller is expected too, unless surge is there alone.
async fn controllers(cluster: &Cluster, namespace: &str) -> Result<Vec<&'static str>, ApiError> {
    let mut installed = Vec::new();
    for name in [
        operator::reboot::NAME,
        operator::bundle::NAME,
        operator::cloud::NAME,
        admission::NAME,
        surge::NAME,
        operator::power::NAME,
    ] {
        if has_controller(cluster, namespace, name).await? || lease::has_leader(cluster, namespace, name).await? {
            installed.push(name);
        }
    }
    if installed != [surge::NAME] && !installed.contains(&operator::reboot::NAME) {
        installed.insert(0, operator::reboot::NAME);
    }
    Ok(installed)
}

async fn accounts(cluster: &Cluster, namespace: &str, controllers: &[&str]) -> Findings {
    let mut findings = Vec::new();
    let agent = controllers.contains(&operator::reboot::NAME).then_some(AGENT);
    for account in controllers.iter().copied().chain(agent) {
        let keeping = |kind: ResourceRef| {
            [rights(&["list", "watch"], &kind), rights(&["patch"], &kind.subresource("status"))].concat()
        };
        let mut needed = match account {
            operator::bundle::NAME => keeping(ResourceRef::all::<Bundle>()),
            operator::cloud::NAME => keeping(ResourceRef::all::<CloudProvider>()),
            admission::NAME => keeping(ResourceRef::all::<AdmissionStep>()),
            surge::NAME => surge_webhook::needed_rights(),
            operator::power::NAME => power::controller::needed_rights(),
            AGENT => keeping(ResourceRef::all::<NodeAgent>()),
            _ => preflight::all_rights(),
        };
        if account != AGENT {
            needed.extend(rights(&["watch", "patch"], &ResourceRef::all::<Lease>().within(namespace).named(account)));
        }
        let missing = access_review::missing(cluster, Some((namespace, account)), &needed).await?;
        findings.extend(
            (!missing.is_empty()).then(|| Finding::new(format!("{account} may not {}", some_of(missing)), REINSTALL)),
        );
    }
    Ok(findings)
}

async fn leaders(cluster: &Cluster, namespace: &str, controllers: &[&str]) -> Findings {
    let mut findings = Vec::new();
    for name in controllers {
        if !lease::has_leader(cluster, namespace, name).await? {
            let fix = format!(
                "see `keelson why deployment/{name} -n {namespace}` and its log; if it is in another namespace, pass -n"
            );
            findings.push(Finding::new(format!("{name} has no leader: nobody holds its Lease in {namespace}"), fix));
        }
    }
    Ok(findings)
}

async fn budgets(cluster: &Cluster) -> Findings {
    let (budgets, mut pods): (Vec<Arc<Pdb>>, _) = (cluster.list(&ResourceRef::all::<Pdb>()).await?, Vec::new());
    for constraints in
        budgets.chunk_by(|a, b| a.namespace() == b.namespace()).filter(|constraints| constraints.len() > 1)
    {
        pods.extend(cluster.list_quickly::<Pod>(&ResourceRef::all::<Pod>().within(constraints[0].namespace())).await?);
    }
    Ok(doctor::pdbs(&budgets, &pods))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_can_be_too_old_but_never_too_new() {
        for (minor, problems) in [("9", 1), ("31+", 1), ("32", 0), ("35", 0), ("37+", 0), ("100", 0)] {
            assert_eq!(kubernetes(&Info { minor: minor.into(), ..Info::default() }).len(), problems, "{minor}");
        }
    }
}
