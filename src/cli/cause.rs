//! Prints the way from an object down to why it is not ready, and the end of a failing container's log.
//!
//! Only commands read logs. They can hold anything, so they go to no status and no Event.

use keelson_api::node_upgrade::JOBS_NAMESPACE;
use kube::api::LogParams;
use serde_json::Value;

use crate::{
    cluster::{Cluster, ResourceRef, root_cause::Link},
    json::{items, text},
    readiness::{self, State, group_and_kind},
    text::{clip, one_line},
};

const LOG_LINES: i64 = 20;
const LOG_BYTES: usize = 1 << 20;
const LONGEST_LOG_LINE: usize = 500;

/// One line for each object from the top down to the root cause, each indented further.
pub async fn lines(cluster: &Cluster, chain: &[Link]) -> Vec<String> {
    let mut lines = Vec::new();
    for (depth, Link { object, verdict, whole, notes }) in chain.iter().enumerate() {
        let indent = "  ".repeat(depth);
        lines.push(format!("{indent}{object} is {:?}: {}", verdict.state, verdict.message));
        lines.extend(notes.iter().map(|note| format!("{indent}  ! {note}")));
        let Some(whole) = whole.as_ref().filter(|_| verdict.state != State::Ready) else { continue };
        lines.extend(log(cluster, whole).await.into_iter().map(|line| format!("{indent}  {line}")));
        if let Some(rule) =
            readiness::starter_rule(whole).filter(|_| verdict.state == State::Unknown && !verdict.is_from_user_rule())
        {
            lines.extend(rule.lines().map(String::from));
        }
    }
    lines.iter().map(|line| one_line(line)).collect()
}

/// The end of the log of a turn's Job.
pub async fn job_log(cluster: &Cluster, job: &str) -> Vec<String> {
    let pods =
        ResourceRef::new("v1", "pods").within(JOBS_NAMESPACE).labelled(&format!("batch.kubernetes.io/job-name={job}"));
    let mut lines = match cluster.list::<Value>(&pods).await.map(|mut pods| pods.pop()) {
        Ok(Some(mut pod)) => {
            (pod["apiVersion"], pod["kind"]) = ("v1".into(), "Pod".into());
            log(cluster, &pod).await
        }
        Ok(None) => vec!["! its pod is gone, and with it its log".into()],
        Err(error) => vec![format!("! its log is not shown: {error}")],
    };
    lines.iter_mut().for_each(|line| line.insert_str(0, "  "));
    [vec![format!("Job {JOBS_NAMESPACE}/{job} failed")], lines].concat()
}

/// The container whose log would tell most, and whether that is the log of its previous run.
fn failing_container(pod: &Value) -> Option<(&str, bool)> {
    let all = || {
        ["initContainerStatuses", "containerStatuses"]
            .into_iter()
            .flat_map(|list| items(&pod["status"][list]))
            .filter(|it| it["ready"] != true)
    };
    let has_failed = |state: &Value| state["terminated"]["exitCode"].as_i64().is_some_and(|code| code != 0);
    let (container, is_previous) = (all().find(|it| has_failed(&it["state"])).map(|it| (it, false)))
        .or_else(|| all().find(|it| has_failed(&it["lastState"])).map(|it| (it, true)))
        .or_else(|| all().find(|it| it["state"]["running"].is_object()).map(|it| (it, false)))?;
    Some((text(&container["name"]), is_previous))
}

async fn log(cluster: &Cluster, pod: &Value) -> Vec<String> {
    let Some((container, previous)) = failing_container(pod).filter(|_| group_and_kind(pod) == ("", "Pod")) else {
        return Vec::new();
    };
    let target = ResourceRef::new("v1", "pods")
        .within(text(&pod["metadata"]["namespace"]))
        .named(text(&pod["metadata"]["name"]));
    let params = LogParams {
        container: Some(container.into()),
        previous,
        tail_lines: Some(LOG_LINES),
        limit_bytes: Some(LOG_BYTES as i64),
        ..LogParams::default()
    };
    match cluster.log(&target, params).await {
        Ok(log) if log.trim().is_empty() => vec![format!("! container {container} has logged nothing")],
        Ok(log) => {
            let lines = Vec::from_iter(log.lines());
            let last = lines[lines.len().saturating_sub(LOG_LINES as usize)..]
                .iter()
                .map(|line| format!("| {}", clip(line, LONGEST_LOG_LINE)));
            [format!("the last lines of container {container}:")].into_iter().chain(last).collect()
        }
        Err(error) => vec![format!("! the log of container {container} is not shown: {error}")],
    }
}
