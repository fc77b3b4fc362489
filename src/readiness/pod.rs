//! Pods.

use serde_json::Value;

use super::{
    State, Verdict,
    conditions::{find, holding},
    items, text,
};

pub fn judge(pod: &Value) -> Verdict {
    let status = &pod["status"];
    let containers = || items(&status["initContainerStatuses"]).iter().chain(items(&status["containerStatuses"]));
    match text(&status["phase"]) {
        "Succeeded" => return Verdict::new(State::Ready, "it ran to its end"),
        "Failed" => {
            let exit = containers().find_map(|container| exit(container, &container["state"]));
            return Verdict::new(
                State::Failed,
                exit.unwrap_or_else(|| format!("it failed: {}", reason_and_message(status))),
            );
        }
        _ => {}
    }
    if let Some(stuck) = containers().find_map(stuck) {
        return Verdict::new(State::Failed, stuck);
    }
    if holding(pod, "Ready").is_some() {
        return match text(&pod["spec"]["restartPolicy"]) {
            "Never" | "OnFailure" => Verdict::new(State::Progressing, "it is running, and is meant to finish"),
            _ => Verdict::new(State::Ready, "it is running and ready"),
        };
    }
    // An autoscaler may yet bring a node, so this is no failure.
    if let Some(unplaced) = find(pod, "PodScheduled").filter(|condition| condition.holds() == Some(false)) {
        return Verdict::new(State::Progressing, reason_and_message(unplaced.0));
    }
    let crashed = containers().filter(|container| container["ready"] != true).find_map(|container| {
        exit(container, &container["state"]).or_else(|| exit(container, &container["lastState"]))
    });
    let unready = || find(pod, "Ready").map_or_else(|| "it has not started".into(), |condition| condition.describe());
    Verdict::new(State::Progressing, crashed.unwrap_or_else(unready))
}

fn reason_and_message(state: &Value) -> String {
    let parts = [text(&state["reason"]), text(&state["message"])];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ")
}

fn exit(container: &Value, state: &Value) -> Option<String> {
    let code = state["terminated"]["exitCode"].as_i64().filter(|code| *code != 0)?;
    Some(format!(
        "container {} exited with {code} ({})",
        text(&container["name"]),
        reason_and_message(&state["terminated"])
    ))
}

fn stuck(container: &Value) -> Option<String> {
    let waiting = &container["state"]["waiting"];
    let reason = text(&waiting["reason"]);
    if !(reason.starts_with("Err")
        || reason.starts_with("Invalid")
        || reason.ends_with("Error")
        || reason.ends_with("BackOff"))
    {
        return None;
    }
    Some(match exit(container, &container["lastState"]) {
        Some(exit) => format!("{reason}: {exit}"),
        None => format!("container {}: {}", text(&container["name"]), reason_and_message(waiting)),
    })
}
