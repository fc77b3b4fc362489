//! `keelson explain`. It runs the chain's own matching, and calls no step.

use k8s_openapi::api::core::v1::Namespace;
use keelson_api as api;
use keelson_api::{AdmissionStep, admission_step::AdmissionOperation};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    error::CliError,
    inputs::Files,
    options::ClusterOptions,
    output::{self, OutputFormat, row},
};
use crate::{
    admission::{
        initializers,
        matching::{self, LabelMap, Match, MatchInput},
        plan::{AdmissionPlan, PlannedStep},
        review::{AdmissionRequest, RequestResource},
    },
    cluster::{Cluster, ResourceRef, discovery::Discovery},
    json::text,
};

#[derive(clap::Args)]
pub struct ExplainOptions {
    #[command(flatten)]
    files: Files,
    /// What is done to the objects
    #[arg(long, value_enum, default_value = "create", ignore_case = true)]
    operation: OperationArg,
    /// How to print; json is one line per object
    #[arg(short, long, value_enum, default_value = "table")]
    output: OutputFormat,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum OperationArg {
    Create,
    Update,
    Delete,
    Connect,
}

impl From<OperationArg> for AdmissionOperation {
    fn from(operation: OperationArg) -> Self {
        match operation {
            OperationArg::Create => Self::Create,
            OperationArg::Update => Self::Update,
            OperationArg::Delete => Self::Delete,
            OperationArg::Connect => Self::Connect,
        }
    }
}

#[derive(Serialize)]
struct Explanation {
    kind: String,
    name: String,
    /// All steps, in order.
    steps: Vec<StepRow>,
}

#[derive(Serialize)]
struct StepRow {
    name: String,
    runs: bool,
    why: String,
}

pub async fn run(cluster_options: &ClusterOptions, options: ExplainOptions) -> Result<(), CliError> {
    let manifests = options.files.read();
    if !manifests.errors.is_empty() {
        return Err(CliError::Usage(manifests.errors.join("\n")));
    }
    let (cluster, steps) = (cluster_options.connect().await?, ResourceRef::all::<AdmissionStep>());
    let (discovery, steps) = futures::try_join!(Discovery::read(&cluster), cluster.list(&steps))?;
    let (plan, mut namespaces) = (AdmissionPlan::new(&steps), std::collections::BTreeMap::new());
    let objects = Vec::from_iter(manifests.documents.iter().map(|document| document.object.parsed()));
    for (document, object) in manifests.documents.iter().zip(&objects) {
        let kind = discovery
            .find(text(&object["apiVersion"]), text(&object["kind"]))
            .map_err(|why| CliError::Usage(format!("{}: {why}", document.origin)))?;
        let namespace = kind
            .namespaced
            .then(|| object["metadata"]["namespace"].as_str().unwrap_or(cluster_options.namespace(&cluster)));
        if let Some(name) = namespace.filter(|name| !namespaces.contains_key(name)) {
            namespaces.insert(name, labels_of(&cluster, name).await?);
        }
        let resource = RequestResource {
            group: kind.all.group.clone(),
            version: kind.all.version.clone(),
            resource: kind.all.plural.clone(),
        };
        let request = AdmissionRequest::hypothetical(options.operation.into(), resource, namespace, object.clone());
        let subject = MatchInput { request: &request, namespace: namespace.map(|name| &namespaces[name]) };
        let name = object["metadata"]["name"].as_str().unwrap_or(text(&object["metadata"]["generateName"])).into();
        let explanation = Explanation {
            kind: text(&object["kind"]).into(),
            name,
            steps: plan.steps.iter().map(|step| line(&plan, step, subject)).collect(),
        };
        match options.output {
            OutputFormat::Json => output::print(json!(explanation).to_string()),
            OutputFormat::Table => print(&explanation),
        }
    }
    Ok(())
}

/// A namespace that is still to be made has only the label that every namespace gets.
async fn labels_of(cluster: &Cluster, name: &str) -> Result<LabelMap, CliError> {
    let found = cluster.get::<Value>(&ResourceRef::all::<Namespace>().named(name)).await?;
    Ok(found.map_or_else(
        || [("kubernetes.io/metadata.name".into(), name.into())].into(),
        |namespace| matching::labels_of(&namespace),
    ))
}

fn line(plan: &AdmissionPlan, step: &PlannedStep, subject: MatchInput) -> StepRow {
    let (request, matched) = (subject.request, subject.match_step(step));
    let namespace = if request.is_about_a_namespace() {
        text(&request.object["metadata"]["name"])
    } else {
        request.namespace.as_deref().unwrap_or_default()
    };
    let consequence = if step.fails_closed() { "the request is refused" } else { "it is skipped" };
    let inactive =
        step.source.status.iter().flat_map(|status| &status.conditions).find(|active| active.status == "False");
    let skipped = match matched {
        Match::OtherRules if matching::is_exempt(&request.resource.group, &request.resource_path()) => {
            Some("this resource is exempt".into())
        }
        Match::OtherRules => {
            Some(format!("its rules do not cover {} of {}", request.operation.as_str(), request.resource_path()))
        }
        _ if matching::exempt_namespaces(api::NAMESPACE).contains(&namespace) => {
            Some(format!("the namespace {namespace} is exempt"))
        }
        Match::OtherNamespaces => Some(format!("the namespace does not match {}", step.namespaces.selector)),
        Match::OtherObjects => {
            Some(format!("the object does not match {}, unless an earlier step labels it so", step.objects.selector))
        }
        Match::OtherVersion => Some(format!("its rules lack this version, so {consequence}")),
        Match::Matches => (step.spec().initializer.as_ref().and_then(|_| initializers::exemption(&request.object)))
            .map(Into::into)
            .or_else(|| step.problem.as_ref().map(|problem| format!("{problem}. Until then, {consequence}")))
            .or_else(|| inactive.map(|inactive| format!("it is not Active: {}", inactive.message))),
    };
    StepRow {
        name: step.name().into(),
        runs: skipped.is_none(),
        why: skipped.unwrap_or_else(|| why_it_runs(plan, step)),
    }
}

fn why_it_runs(plan: &AdmissionPlan, step: &PlannedStep) -> String {
    let is_before = |first: &PlannedStep, second: &PlannedStep| {
        second.spec().after.iter().any(|name| name == first.name())
            || first.spec().before.iter().any(|name| name == second.name())
    };
    let named = |word: &str, test: &dyn Fn(&PlannedStep) -> bool| {
        let names: Vec<_> = plan.steps.iter().filter(|other| test(other)).map(PlannedStep::name).collect();
        (!names.is_empty()).then(|| format!("{word} {}", names.join(", ")))
    };
    let place = [named("after", &|other| is_before(other, step)), named("before", &|other| is_before(step, other))]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>();
    let what = if step.spec().initializer.is_some() { "holds the object once it is stored" } else { "is called" };
    let place = if place.is_empty() { "in order of name".into() } else { place.join(" and ") };
    // They may read the user and the older object, which a file does not give.
    let proviso = if step.conditions.is_empty() { "" } else { ", if its matchConditions hold" };
    let again = if step.is_reinvocable() { "; and once more if a later step changes the object" } else { "" };
    format!("it matches, and {what} {place}{proviso}{again}")
}

fn print(explanation: &Explanation) {
    let (running, others): (Vec<_>, Vec<_>) = explanation.steps.iter().partition(|line| line.runs);
    output::print(format!(
        "{}/{}: {} would run",
        explanation.kind,
        explanation.name,
        crate::text::counted(running.len(), "step")
    ));
    let numbered =
        running.iter().enumerate().map(|(index, line)| row([&format!("  {}", index + 1), &line.name, &line.why]));
    output::print_all(output::table(&Vec::from_iter(
        numbered.chain(others.iter().map(|line| row(["  -", &line.name, &line.why]))),
    )));
}
