//! A NodeUpgrade to the next kernel, the Job controller, and Jobs that take a while, fail or reboot their node.

use std::{collections::BTreeMap, sync::Arc};

use keelson_api::{marks, node_upgrade::RebootAfterUpgrade};
use serde_json::{Value, json};

use super::timeline::{SECOND, Sim, Who};
use crate::{
    cluster::meta::Meta,
    json::text,
    reboot::model::{
        job::Job,
        objects::Node,
        verify::{VerifyResult, VerifyResults},
    },
};

const NEWEST_KERNEL: u32 = 6;

pub struct RunningPod {
    pub host: usize,
    pub turn: String,
    /// It is that of an upgrade's run Job.
    pub is_upgrade: bool,
}

#[derive(Default)]
pub struct Jobs {
    /// The kernel that an upgrade's Job installs.
    pub kernel: u32,
    /// The UIDs of the Jobs that have had their pod.
    started: Vec<String>,
    /// By name.
    pub running: BTreeMap<String, RunningPod>,
}

pub fn verify_of(kernel: impl std::fmt::Display) -> String {
    format!("kernel {kernel}")
}

/// It is a label here, since caches drop a Node's versions.
pub fn kernel_of(node: &Node) -> &str {
    marks::label(&node.metadata, "kernel").unwrap_or_default()
}

/// CEL itself is tested apart.
pub fn verify_results(node: &Node) -> Arc<VerifyResults> {
    let result = |kernel: u32| {
        let is_true = kernel_of(node) == kernel.to_string();
        (verify_of(kernel).into(), if is_true { VerifyResult::True } else { VerifyResult::False })
    };
    Arc::new((1..=NEWEST_KERNEL).map(result).collect())
}

fn failed(reason: &str, exit_code: i32) -> Value {
    let state = json!({"terminated": {"reason": reason, "exitCode": exit_code}});
    json!({"phase": "Failed", "containerStatuses": [{"state": state}]})
}

impl Sim {
    pub fn edit_upgrade(&mut self) {
        self.jobs.kernel = NEWEST_KERNEL.min(self.jobs.kernel + 1);
        let job = json!({"podTemplate": "install", "timeout": "1m"});
        let spec = json!({
            "prepare": self.chance(30).then_some(&job),
            "run": job,
            "reboot": (["IfRequired", "Always", "Never"][self.rng.usize(..3)]),
            "verify": self.chance(70).then(|| verify_of(self.jobs.kernel)),
            "revision": self.jobs.kernel.to_string(),
        });
        match self.truth.upgrades.get("", "kernel") {
            None => self.create(Who::Person, "nodeupgrades", json!({"metadata": {"name": "kernel"}, "spec": spec})),
            Some(_) => self.merge(Who::Person, "nodeupgrades", "kernel", json!({"spec": spec})),
        }
    }

    pub fn withdraw_upgrade(&mut self) {
        if self.chance(20) {
            return self.delete(Who::Person, "nodeupgrades", "kernel", false);
        }
        let set_suspended = |sim: &mut Self, suspend: bool| {
            sim.merge(Who::Person, "nodeupgrades", "kernel", json!({"spec": {"suspend": suspend}}));
        };
        set_suspended(self, true);
        self.after(0..20 * SECOND, move |sim| set_suspended(sim, false));
    }

    pub fn meddle_with_a_job(&mut self) {
        let Some(job) = self.truth.jobs.all().max_by_key(|job| job.metadata.creation_timestamp.clone()).cloned() else {
            return;
        };
        match self.rng.bool() {
            true => self.delete(Who::Person, "jobs", job.name(), false),
            false => self.merge(Who::Person, "jobs", job.name(), json!({"spec": {"suspend": true}})),
        }
    }

    pub fn run_job_controller(&mut self, job: &Job, is_gone: bool) {
        let (name, uid, lag) = (job.name().to_owned(), job.uid().to_owned(), self.lag(self.faults.bad_boots));
        self.after(lag, move |sim| {
            let pod = format!("{name}-{uid}");
            let job = sim.store.get("jobs", &name).filter(|job| !is_gone && job["metadata"]["uid"] == *uid);
            match job.filter(|job| job["spec"]["suspend"] == false).cloned() {
                Some(job) if !sim.jobs.started.contains(&uid) => {
                    sim.jobs.started.push(uid);
                    sim.start_job_pod(pod, &job);
                }
                None if sim.jobs.running.contains_key(&pod) => {
                    sim.delete(Who::Kubernetes, "jobpods", &pod, false);
                    sim.after(0..10 * SECOND, move |sim| sim.end_job_pod(&pod, failed("Error", 143)));
                }
                _ => {}
            }
        });
    }

    fn start_job_pod(&mut self, name: String, job: &Value) {
        let (job_name, labels) = (text(&job["metadata"]["name"]), &job["metadata"]["labels"]);
        let host = text(&job["spec"]["template"]["spec"]["nodeName"])[1..].parse().unwrap();
        let pod = RunningPod { host, turn: text(&labels[marks::TURN]).into(), is_upgrade: job_name.ends_with("-run") };
        let metadata =
            json!({"name": name, "generateName": format!("{job_name}-"), "labels": labels, "finalizers": ["kubelet"]});
        self.create(Who::Kubernetes, "jobpods", json!({"metadata": metadata, "status": {"phase": "Running"}}));
        self.judge_job_pod(&pod);
        let (is_upgrade, longest) = (pod.is_upgrade, if self.chance(self.faults.bad_boots) { 200 } else { 10 });
        self.jobs.running.insert(name.clone(), pod);
        self.after(0..longest * SECOND, move |sim| {
            if !sim.jobs.running.contains_key(&name) || !sim.hosts[host].is_up {
                return;
            }
            if sim.chance(sim.faults.bad_boots) {
                return sim.end_job_pod(&name, failed("Error", 1));
            }
            if is_upgrade {
                sim.install_kernel(host);
            }
            if is_upgrade && sim.chance(2 * sim.faults.bad_boots) {
                _ = sim.rng.bool().then(|| sim.end_job_pod(&name, failed("Error", 143)));
                sim.power_off(host);
                return sim.boot_later(host);
            }
            sim.end_job_pod(&name, json!({"phase": "Succeeded"}));
        });
    }

    /// Under `reboot: Never` it takes effect at once, as a kubelet would.
    fn install_kernel(&mut self, index: usize) {
        let (host, kernel) = (&mut self.hosts[index], self.jobs.kernel);
        host.installed = kernel;
        if self.truth.upgrades.all().any(|upgrade| upgrade.spec.reboot == RebootAfterUpgrade::Never) {
            let (name, labels) = (host.name.clone(), json!({"kernel": kernel.to_string()}));
            return self.merge(Who::Kubernetes, "nodes", &name, json!({"metadata": {"labels": labels}}));
        }
        host.needs_reboot = true;
        self.in_agent(index, 0..5 * SECOND, |_| ());
    }

    fn end_job_pod(&mut self, name: &str, status: Value) {
        if self.jobs.running.remove(name).is_some() {
            self.merge(Who::Kubernetes, "jobpods", name, json!({"metadata": {"finalizers": null}, "status": status}));
        }
    }

    fn job_pods_on(&self, host: usize) -> Vec<String> {
        self.jobs.running.iter().filter(|(_, pod)| pod.host == host).map(|(name, _)| name.clone()).collect()
    }

    pub fn fail_pods_of_last_boot(&mut self, host: usize) {
        self.job_pods_on(host).iter().for_each(|pod| self.end_job_pod(pod, failed("Unknown", 255)));
    }

    pub fn remove_job_pods(&mut self, host: usize) {
        for pod in self.job_pods_on(host) {
            self.jobs.running.remove(&pod);
            self.delete(Who::Kubernetes, "jobpods", &pod, true);
        }
    }
}
