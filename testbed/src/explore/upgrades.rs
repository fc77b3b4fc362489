//! Draws an upgrade to kernel 1, plays its Jobs, and checks them. To the other checks a run Job is an order too.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use futures::StreamExt;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    Finding, Promise,
    history::{History, Moment, Recorder, Run, is_cordoned, now, revision},
    hosts, proof,
    scenario::{Node, Scenario, chance, pick},
    turns::Turn,
};
use crate::{
    World,
    upgrades::{kernel_is, template_of},
};

#[derive(Debug)]
pub struct Upgrade {
    pub reboot: &'static str,
    pub has_prepare: bool,
    pub has_verify: bool,
    pub has_canary: bool,
    /// For each node that it selects, what its run Job does and after how many milliseconds.
    pub jobs: BTreeMap<String, (Effect, u64)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    Installs,
    InstallsNothing,
    Fails,
    RebootsNode,
}

pub fn draw(rng: &mut Rng, nodes: &[Node]) -> Option<Upgrade> {
    use Effect::*;
    let (is_drawn, has_verify) = (chance(rng, 45), chance(rng, 70));
    let others: &[_] = if has_verify { &[InstallsNothing, Fails, RebootsNode, RebootsNode] } else { &[Fails] };
    let mut job = || (if chance(rng, 75) { Installs } else { pick(rng, others) }, pick(rng, &[0, 300, 2000, 6000]));
    let jobs: BTreeMap<_, _> = nodes.iter().filter(|it| it.needs_reboot).map(|it| (it.name.clone(), job())).collect();
    let reboot = pick(rng, &["IfRequired", "Always", "Never"]);
    (is_drawn && !jobs.is_empty()).then(|| Upgrade {
        reboot,
        has_prepare: chance(rng, 30),
        has_verify,
        has_canary: chance(rng, 30),
        jobs,
    })
}

pub async fn start(world: &World, upgrade: &Upgrade) {
    world.job_template("download").await;
    let term =
        json!({"key": "kubernetes.io/hostname", "operator": "In", "values": Vec::from_iter(upgrade.jobs.keys())});
    let mut spec = json!({
        "nodeSelector": {"matchExpressions": [term]},
        "prepare": upgrade.has_prepare.then(|| json!({"podTemplate": "download"})),
        "reboot": upgrade.reboot,
        "verify": upgrade.has_verify.then(|| kernel_is(1)),
    });
    spec.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    world.upgrade("kernel", spec).await;
}

/// Never returns.
pub async fn run_jobs(world: &World, scenario: &Scenario, recorder: &Recorder) {
    world.job_pods().for_each_concurrent(None, async |pod| run_job(world, scenario, recorder, &pod).await).await;
}

async fn run_job(world: &World, scenario: &Scenario, recorder: &Recorder, pod: &Value) {
    let (Some(upgrade), "install") = (&scenario.upgrade, template_of(pod)) else {
        return world.end_job_pod(pod, 0).await;
    };
    let (machine, start) = (world.host_of(pod), Moment { revision: revision(pod), time: now() });
    let (effect, time) = upgrade.jobs[&machine.name];
    let run = Run { node: machine.name.clone(), start, end: None, has_succeeded: effect != Effect::Fails };
    recorder.amend(|history| history.runs.push(run));
    sleep(Duration::from_millis(time)).await;
    let end = recorder.moment().await;
    recorder.amend(|it| {
        it.runs.iter_mut().filter(|run| run.start.revision == start.revision).for_each(|run| run.end = Some(end))
    });
    match effect {
        Effect::Fails => return world.end_job_pod(pod, 100).await,
        Effect::RebootsNode => {
            machine.install_kernel(1);
            let node = scenario.nodes.iter().find(|node| node.name == machine.name).unwrap();
            return hosts::go_down_and_up(world, machine, node, recorder, world.end_job_pod(pod, 255)).await;
        }
        Effect::Installs if upgrade.reboot == "Never" => machine.switch_kernel(1).await,
        Effect::Installs => machine.install_kernel(1),
        Effect::InstallsNothing => {}
    }
    if upgrade.reboot == "IfRequired" {
        machine.need_reboot();
    }
    world.end_job_pod(pod, 0).await;
}

pub fn check(scenario: &Scenario, history: &History, turns: &[Turn]) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut find = |promise, revision, (app, what)| findings.push(Finding { promise, revision, app, what });
    for (index, Run { node, start, end, .. }) in history.runs.iter().enumerate() {
        let (start, end) = (start.revision, end.map_or(u64::MAX, |end| end.revision));
        let of_node = |what: &str| (String::new(), format!("{node} {what}"));
        if history.runs[..index].iter().any(|earlier| earlier.node == *node) {
            find(Promise::Once, start, of_node("ran its upgrade twice"));
        }
        if let Some(violation) = proof::undrained(scenario, history, turns, node, start) {
            find(Promise::Drained, start, violation);
        }
        if scenario.drains() && !history.node(node).during(start, end).all(is_cordoned) {
            find(Promise::Drained, end, of_node("was uncordoned while its upgrade ran"));
        }
        if history.orders.iter().any(|(at, host)| host == node && (start..end).contains(&at.revision)) {
            find(Promise::Drained, end, of_node("was rebooted while its upgrade ran"));
        }
    }
    for turn in turns.iter().filter(|turn| scenario.upgrade.is_some() && turn.outcome == "Succeeded") {
        if !history.runs.iter().any(|run| run.node == turn.node && run.has_succeeded) {
            let what = format!("the turn of {} succeeded, and no Job had", turn.node);
            find(Promise::Proved, turn.end.revision, (String::new(), what));
        }
    }
    findings
}
