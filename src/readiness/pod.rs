//! The built-in rule for Pods.

use keelson_api::inventory::State;
use serde::Deserialize;
use serde_json::Value;

use super::{
    conditions::{find, find_true},
    section,
    verdict::Verdict,
};

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RestartSpec {
    restart_policy: Option<String>,
    init_containers: Option<Vec<ContainerPolicy>>,
    containers: Option<Vec<ContainerPolicy>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ContainerPolicy {
    name: Option<String>,
    termination_message_policy: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PodReport {
    phase: Option<String>,
    reason: Option<String>,
    message: Option<String>,
    init_container_statuses: Option<Vec<ContainerReport>>,
    container_statuses: Option<Vec<ContainerReport>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ContainerReport {
    name: Option<String>,
    ready: Option<bool>,
    state: Option<ContainerState>,
    last_state: Option<ContainerState>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ContainerState {
    waiting: Option<StateDetail>,
    terminated: Option<StateDetail>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StateDetail {
    reason: Option<String>,
    message: Option<String>,
    exit_code: Option<i64>,
}

pub fn judge(pod: &Value) -> Verdict {
    let (spec, mut status): (RestartSpec, PodReport) = (section::read(&pod["spec"]), section::read(&pod["status"]));
    drop_logs(&spec, &mut status);
    let containers = || status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    match status.phase.as_deref() {
        Some("Succeeded") => return Verdict::new(State::Ready, "it ran to its end"),
        Some("Failed") => {
            let exit = containers().find_map(|container| container.failed_exit(&container.state));
            let cause = || format!("it failed: {}", join(status.reason.as_deref(), status.message.as_deref()));
            return Verdict::new(State::Failed, exit.unwrap_or_else(cause));
        }
        _ => {}
    }
    if let Some(error) = containers().find_map(ContainerReport::waiting_error) {
        return Verdict::new(State::Failed, error);
    }
    if find_true(pod, "Ready").is_some() {
        return match spec.restart_policy.as_deref() {
            Some("Never" | "OnFailure") => Verdict::new(State::Progressing, "it is running, and is meant to finish"),
            _ => Verdict::new(State::Ready, "it is running and ready"),
        };
    }
    // An autoscaler may yet bring a node, so this is no failure.
    if let Some(unscheduled) = find(pod, "PodScheduled").filter(|condition| condition.holds() == Some(false)) {
        return Verdict::new(State::Progressing, join(Some(unscheduled.reason()), Some(unscheduled.message())));
    }
    let crashed = containers().filter(|container| container.ready != Some(true)).find_map(|container| {
        container.failed_exit(&container.state).or_else(|| container.failed_exit(&container.last_state))
    });
    let unready = || find(pod, "Ready").map_or_else(|| "it has not started".into(), |condition| condition.describe());
    Verdict::new(State::Progressing, crashed.unwrap_or_else(unready))
}

/// Under this policy a termination message is the end of the log, and a verdict may go into a status or an Event.
fn drop_logs(spec: &RestartSpec, status: &mut PodReport) {
    let policies = spec.init_containers.iter().chain(&spec.containers).flatten();
    let quoting_logs = Vec::from_iter(
        policies
            .filter(|it| it.termination_message_policy.as_deref() == Some("FallbackToLogsOnError"))
            .map(|it| &it.name),
    );
    for container in status
        .init_container_statuses
        .iter_mut()
        .chain(&mut status.container_statuses)
        .flatten()
        .filter(|it| quoting_logs.contains(&&it.name))
    {
        let states = container.state.iter_mut().chain(&mut container.last_state);
        states.filter_map(|state| state.terminated.as_mut()).for_each(|terminated| terminated.message = None);
    }
}

fn join(reason: Option<&str>, message: Option<&str>) -> String {
    [reason, message].into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ")
}

impl StateDetail {
    fn describe(&self) -> String {
        join(self.reason.as_deref(), self.message.as_deref())
    }
}

impl ContainerReport {
    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    fn failed_exit(&self, state: &Option<ContainerState>) -> Option<String> {
        let terminated = state.as_ref()?.terminated.as_ref()?;
        let code = terminated.exit_code.filter(|code| *code != 0)?;
        Some(format!("container {} exited with {code} ({})", self.name(), terminated.describe()))
    }

    /// It cannot be pulled or started, or it is in back-off.
    fn waiting_error(&self) -> Option<String> {
        let waiting = self.state.as_ref()?.waiting.as_ref()?;
        let reason = waiting.reason.as_deref()?;
        let is_error = ["Err", "Invalid"].iter().any(|start| reason.starts_with(start))
            || ["Error", "BackOff"].iter().any(|end| reason.ends_with(end));
        is_error.then(|| match self.failed_exit(&self.last_state) {
            Some(exit) => format!("{reason}: {exit}"),
            None => format!("container {}: {}", self.name(), waiting.describe()),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_termination_message_is_shown_unless_it_is_the_log() {
        for (policy, is_shown) in [("File", true), ("FallbackToLogsOnError", false)] {
            let container = json!({"name": "c", "state": {"terminated": {"exitCode": 1, "message": "hunter2"}}});
            let spec = json!({"containers": [{"name": "c", "terminationMessagePolicy": policy}]});
            let verdict =
                judge(&json!({"spec": spec, "status": {"phase": "Failed", "containerStatuses": [container]}}));
            assert_eq!((verdict.state, verdict.message.contains("hunter2")), (State::Failed, is_shown));
        }
    }
}
