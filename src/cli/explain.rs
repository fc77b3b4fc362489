//! `keelson explain`. It runs the chain's own matching, and calls no step.

use k8s_openapi::api::core::v1::Namespace;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Access, Failure,
    inputs::Files,
    output::{self, Format, row},
};
use crate::{
    admission::{
        initializer_exemption,
        matching::{self, Fit, LabelMap, Subject},
        plan::{Plan, Step},
    },
    api::{self, AdmissionStep, admission_step::Operation},
    cluster::{Cluster, Target, discovery::Discovery},
    json::text,
};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    files: Files,
    /// What is done to the objects
    #[arg(long, value_enum, default_value = "create", ignore_case = true)]
    operation: Operation,
    /// How to print; json is one line per object
    #[arg(short, long, value_enum, default_value = "table")]
    output: Format,
}

#[derive(Serialize)]
struct Explanation {
    kind: String,
    name: String,
    /// All steps, in order.
    steps: Vec<Line>,
}

#[derive(Serialize)]
struct Line {
    name: String,
    runs: bool,
    why: String,
}

pub async fn run(access: &Access, options: Options) -> Result<(), Failure> {
    let manifests = options.files.read();
    if !manifests.faults.is_empty() {
        return Err(Failure::Usage(manifests.faults.join("\n")));
    }
    let (cluster, steps) = (access.connect().await?, Target::all::<AdmissionStep>());
    let (discovery, steps) = futures::try_join!(Discovery::read(&cluster), cluster.list(&steps))?;
    let (plan, mut namespaces) = (Plan::new(&steps), std::collections::BTreeMap::new());
    for document in &manifests.documents {
        let object = &document.object;
        let kind = discovery
            .find(text(&object["apiVersion"]), text(&object["kind"]))
            .map_err(|why| Failure::Usage(format!("{}: {why}", document.origin)))?;
        let namespace =
            kind.namespaced.then(|| object["metadata"]["namespace"].as_str().unwrap_or(access.namespace(&cluster)));
        if let Some(name) = namespace.filter(|name| !namespaces.contains_key(name)) {
            namespaces.insert(name, labels_of(&cluster, name).await?);
        }
        let resource = json!({"group": kind.all.group, "version": kind.all.version, "resource": kind.all.plural});
        let request =
            json!({"operation": options.operation, "resource": resource, "namespace": namespace, "object": object});
        let subject = Subject { request: &request, namespace: namespace.map(|name| &namespaces[name]) };
        let name = object["metadata"]["name"].as_str().unwrap_or(text(&object["metadata"]["generateName"])).into();
        let explanation = Explanation {
            kind: text(&object["kind"]).into(),
            name,
            steps: plan.steps.iter().map(|step| line(&plan, step, subject)).collect(),
        };
        match options.output {
            Format::Json => output::say(json!(explanation).to_string()),
            Format::Table => print(&explanation),
        }
    }
    Ok(())
}

/// A namespace that is still to be made has only the label that every namespace gets.
async fn labels_of(cluster: &Cluster, name: &str) -> Result<LabelMap, Failure> {
    let found = cluster.get::<Value>(&Target::all::<Namespace>().named(name)).await?;
    Ok(found.map_or_else(
        || [("kubernetes.io/metadata.name".into(), name.into())].into(),
        |namespace| matching::labels_of(&namespace),
    ))
}

fn line(plan: &Plan, step: &Step, subject: Subject) -> Line {
    let (request, fit) = (subject.request, subject.fit(step));
    let home = if matching::is_about_a_namespace(request) {
        &request["object"]["metadata"]["name"]
    } else {
        &request["namespace"]
    };
    let consequence = if step.fails_closed() { "the request is refused" } else { "it is passed over" };
    let inactive =
        step.source.status.iter().flat_map(|status| &status.conditions).find(|active| active.status == "False");
    let passed_over = match fit {
        Fit::OtherRules
            if matching::is_exempt(text(&request["resource"]["group"]), &matching::resource_of(request)) =>
        {
            Some("this resource is exempt".into())
        }
        Fit::OtherRules => Some(format!(
            "its rules do not cover {} of {}",
            text(&request["operation"]),
            matching::resource_of(request)
        )),
        _ if matching::exempt_namespaces(api::NAMESPACE).contains(&text(home)) => {
            Some(format!("the namespace {} is exempt", text(home)))
        }
        Fit::OtherNamespaces => Some(format!("the namespace does not match {}", step.namespaces.selector)),
        Fit::OtherObjects => {
            Some(format!("the object does not match {}, unless an earlier step labels it so", step.objects.selector))
        }
        Fit::OtherVersion => Some(format!("its rules lack this version, so {consequence}")),
        Fit::Matches => (step.spec().initializer.as_ref().and_then(|_| initializer_exemption(&request["object"])))
            .map(Into::into)
            .or_else(|| step.problem.as_ref().map(|problem| format!("{}. Until then, {consequence}", problem.1)))
            .or_else(|| inactive.map(|inactive| format!("it is not Active: {}", inactive.message))),
    };
    Line {
        name: step.name().into(),
        runs: passed_over.is_none(),
        why: passed_over.unwrap_or_else(|| why_here(plan, step)),
    }
}

fn why_here(plan: &Plan, step: &Step) -> String {
    let is_before = |first: &Step, second: &Step| {
        second.spec().after.iter().any(|name| name == first.name())
            || first.spec().before.iter().any(|name| name == second.name())
    };
    let named = |word: &str, test: &dyn Fn(&Step) -> bool| {
        let names: Vec<_> = plan.steps.iter().filter(|other| test(other)).map(Step::name).collect();
        (!names.is_empty()).then(|| format!("{word} {}", names.join(", ")))
    };
    let place = [named("after", &|other| is_before(other, step)), named("before", &|other| is_before(step, other))]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>();
    let what = if step.spec().initializer.is_some() { "holds the object once it is stored" } else { "is called" };
    format!("it matches, and {what} {}", if place.is_empty() { "in order of name".into() } else { place.join(" and ") })
}

fn print(explanation: &Explanation) {
    let (running, others): (Vec<_>, Vec<_>) = explanation.steps.iter().partition(|line| line.runs);
    output::say(format!(
        "{}/{}: {} would run",
        explanation.kind,
        explanation.name,
        crate::text::counted(running.len(), "step")
    ));
    let numbered =
        running.iter().enumerate().map(|(index, line)| row([&format!("  {}", index + 1), &line.name, &line.why]));
    output::say_all(output::table(&Vec::from_iter(
        numbered.chain(others.iter().map(|line| row(["  -", &line.name, &line.why]))),
    )));
}
