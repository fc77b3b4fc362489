//! What a seed draws: nodes, workloads, a policy, disturbances, foreign drains and an upgrade.
//!
//! Times are in milliseconds unless they say otherwise.

use fastrand::Rng;

use super::upgrades::{self, Upgrade};

pub struct Scenario {
    pub seed: u64,
    pub nodes: Vec<Node>,
    pub workloads: Vec<Workload>,
    pub policy: Policy,
    /// In order. Those before 0 come before any node needs its reboot.
    pub disturbances: Vec<(i64, Disturbance)>,
    pub foreign: Option<Foreign>,
    /// With this, the nodes that need a reboot need this instead.
    pub upgrade: Option<Upgrade>,
}

/// Drains by others than Keelson, and the surge controller that reviews their evictions.
#[derive(Debug)]
pub struct Foreign {
    /// Each of a node of its own.
    pub drains: Vec<Drain>,
    pub timeout_seconds: u64,
    /// With two, the one that does not answer leads at first.
    pub replicas: usize,
    /// When the last of the replicas is killed, in order.
    pub kills: Vec<u64>,
}

#[derive(Debug)]
pub struct Drain {
    pub at: u64,
    pub node: String,
    pub drainer: Drainer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Drainer {
    Kubectl,
    Karpenter,
    ClusterAutoscaler,
    ClusterApi,
    Descheduler,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Worker,
    Kubeadm,
    K3sServer,
    K3sEtcd,
    K3sApi,
    RkeServer,
    RkeEtcd,
    RkeApi,
    MicroK8s,
}

/// When something comes back after a boot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Return {
    After(u64),
    Never,
}

pub struct Node {
    pub name: String,
    pub role: Role,
    pub tainted: bool,
    pub needs_reboot: bool,
    pub boot_time: u64,
    pub ready: Return,
    pub hook: Return,
    /// By component.
    pub static_pods: Vec<(&'static str, Return)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Deployment,
    StatefulSet,
    ReplicaSet,
    DaemonSet,
    Job,
    FinishedJob,
    Pod,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Placement {
    Anywhere,
    Prefers(String),
    NodeSelector(String),
    Affinity(Vec<String>),
    NodeName(String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strategy {
    Default,
    SurgeOnly,
    NoSurge,
    Recreate,
    OptedOut,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Budget {
    MaxUnavailable(usize),
    MinAvailable(usize),
}

pub struct Workload {
    /// Also the `app` label of its pods, and of no others.
    pub name: String,
    pub kind: Kind,
    pub replicas: usize,
    /// It selects a label that other workloads' pods have too, and so does its budget.
    pub wide_selector: bool,
    pub min_ready_seconds: i64,
    pub budget: Option<Budget>,
    pub priority_class: Option<&'static str>,
    pub placement: Placement,
    pub tolerates_cordon: bool,
    pub strategy: Strategy,
    pub local_service: bool,
    pub start_time: u64,
    pub stop_time: u64,
}

#[derive(Debug)]
pub struct Policy {
    pub max_concurrent: usize,
    pub max_failures: usize,
    pub tolerates_unavailable: bool,
    pub allow_outage: bool,
    pub skip_drain: bool,
    pub surge: bool,
    pub retries_soon: bool,
    pub hook: bool,
    pub surge_seconds: u64,
    pub drain_seconds: u64,
    pub recovery_seconds: u64,
    pub balancer_seconds: u64,
    pub soak_seconds: u64,
}

#[derive(Clone, Debug)]
pub enum Disturbance {
    Scale(String, usize),
    RollOut(String),
    Delete(String),
    DeletePod(String),
    Crash(String, bool),
    FailOver { gracefully: bool },
    Freeze(&'static str, bool),
}

impl Role {
    pub fn is_member(self) -> bool {
        !matches!(self, Self::Worker | Self::K3sApi | Self::RkeApi)
    }

    pub fn is_api_server(self) -> bool {
        !matches!(self, Self::Worker | Self::K3sEtcd | Self::RkeEtcd)
    }
}

impl Kind {
    pub fn has_replicas(self) -> bool {
        matches!(self, Self::Deployment | Self::StatefulSet | Self::ReplicaSet)
    }
}

impl Drainer {
    pub fn cordons(self) -> bool {
        matches!(self, Self::Kubectl | Self::ClusterAutoscaler | Self::ClusterApi)
    }
}

impl Scenario {
    pub fn draw(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let mut nodes = nodes(rng);
        let workloads: Vec<_> = (1..=rng.usize(2..=6)).map(|number| workload(rng, number, &nodes)).collect();
        let mut disturbances: Vec<_> = (0..rng.usize(0..=5)).flat_map(|_| disturbance(rng, &workloads)).collect();
        let policy = policy(rng);
        disturbances.extend(workloads.iter().filter_map(|workload| change_under_way(rng, workload)));
        disturbances.sort_by_key(|(at, _)| *at);
        // From a stream of its own, so that it changes no other draw.
        let foreign = foreign(&mut Rng::with_seed(seed ^ (106 << 32)), &mut nodes);
        let upgrade = upgrades::draw(&mut Rng::with_seed(seed ^ (7 << 40)), &nodes);
        Self { seed, nodes, workloads, policy, disturbances, foreign, upgrade }
    }

    pub fn drains(&self) -> bool {
        self.nodes.len() > 1 && !self.policy.skip_drain
    }

    pub fn workload(&self, name: &str) -> Option<&Workload> {
        self.workloads.iter().find(|workload| workload.name == name)
    }

    pub fn role(&self, node: &str) -> Role {
        self.nodes.iter().find(|it| it.name == node).map_or(Role::Worker, |node| node.role)
    }
}

pub fn chance(rng: &mut Rng, percent: u8) -> bool {
    rng.u8(..100) < percent
}

pub fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

fn comes_back(rng: &mut Rng, slow_percent: u8, never_percent: u8) -> Return {
    match rng.u8(..100) {
        roll if roll < never_percent => Return::Never,
        roll if roll < never_percent + slow_percent => Return::After(rng.u64(1000..4000)),
        _ => Return::After(0),
    }
}

fn roles(rng: &mut Rng) -> Vec<Role> {
    use Role::*;
    let members = pick(rng, &[1, 2, 3, 3, 3, 3]);
    let mut roles = match rng.u8(..12) {
        0..=4 => Vec::new(),
        5..=7 => vec![Kubeadm; members],
        8 => vec![pick(rng, &[MicroK8s, MicroK8s, K3sServer, RkeServer]); members],
        9 => vec![MicroK8s; members],
        _ => {
            let (etcd, api) = pick(rng, &[(K3sEtcd, K3sApi), (RkeEtcd, RkeApi)]);
            [vec![etcd; members], vec![api; rng.usize(1..=2)]].concat()
        }
    };
    let workers = if roles.is_empty() { pick(rng, &[1, 2, 2, 2, 3, 3, 3, 4, 4]) } else { rng.usize(0..=2) };
    roles.extend(vec![Worker; workers.min(6 - roles.len())]);
    roles
}

fn nodes(rng: &mut Rng) -> Vec<Node> {
    let roles = roles(rng);
    let taints = roles.contains(&Role::Worker) && chance(rng, 40);
    let node = |(index, role): (usize, Role)| {
        let components: &[_] = if role == Role::Kubeadm { &["etcd", "kube-apiserver"] } else { &[] };
        Node {
            name: format!("node-{}", index + 1),
            role,
            tainted: taints && role == Role::Kubeadm,
            needs_reboot: index == 0 || chance(rng, 75),
            boot_time: pick(rng, &[0, 300, 1500]),
            ready: comes_back(rng, 10, 3),
            hook: comes_back(rng, 20, 20),
            static_pods: components.iter().map(|component| (*component, comes_back(rng, 40, 12))).collect(),
        }
    };
    roles.into_iter().enumerate().map(node).collect()
}

fn workload(rng: &mut Rng, number: usize, nodes: &[Node]) -> Workload {
    use Kind::*;
    let others = [StatefulSet, StatefulSet, ReplicaSet, DaemonSet, DaemonSet, Job, FinishedJob, Pod];
    let kind = if chance(rng, 60) { Deployment } else { pick(rng, &others) };
    let replicas = if kind.has_replicas() { pick(rng, &[1, 1, 1, 2, 2, 3, 4]) } else { 1 };
    let open: Vec<_> = nodes.iter().filter(|node| !node.tainted).map(|node| node.name.clone()).collect();
    let placement = match rng.u8(..20) {
        _ if kind == DaemonSet => Placement::Anywhere,
        0 => Placement::NodeSelector(pick(rng, &open)),
        1 => Placement::NodeName(pick(rng, &open)),
        2..=3 => Placement::Affinity(vec![pick(rng, &open), pick(rng, &open)]),
        4..=9 => Placement::Prefers(pick(rng, &open)),
        _ => Placement::Anywhere,
    };
    let budgets = [
        Budget::MaxUnavailable(0),
        Budget::MaxUnavailable(1),
        Budget::MaxUnavailable(1),
        Budget::MinAvailable(1),
        Budget::MinAvailable(replicas - 1),
    ];
    let strategies = [Strategy::SurgeOnly, Strategy::NoSurge, Strategy::Recreate, Strategy::OptedOut];
    Workload {
        name: format!("{kind:?}-{number}").to_lowercase(),
        kind,
        replicas,
        wide_selector: kind.has_replicas() && chance(rng, 25),
        min_ready_seconds: if kind.has_replicas() && chance(rng, 20) { rng.i64(2..=4) } else { 0 },
        budget: (kind.has_replicas() && chance(rng, 25)).then(|| pick(rng, &budgets)),
        priority_class: chance(rng, 15).then(|| pick(rng, &["system-cluster-critical", "system-node-critical"])),
        placement,
        tolerates_cordon: chance(rng, 8),
        strategy: if kind == Deployment && chance(rng, 25) { pick(rng, &strategies) } else { Strategy::Default },
        local_service: kind == Deployment && chance(rng, 25),
        start_time: pick(rng, &[0, 0, 300, 300, 1000, 1000, 2000, 2000, 2000, 7000]),
        stop_time: pick(rng, &[0, 0, 0, 500, 2000, 4000]),
    }
}

fn policy(rng: &mut Rng) -> Policy {
    Policy {
        max_concurrent: pick(rng, &[1, 1, 2, 2, 3]),
        max_failures: pick(rng, &[1, 5]),
        tolerates_unavailable: chance(rng, 60),
        allow_outage: chance(rng, 10),
        skip_drain: chance(rng, 4),
        surge: chance(rng, 92),
        retries_soon: chance(rng, 30),
        hook: chance(rng, 25),
        surge_seconds: pick(rng, &[4, 5, 6, 20]),
        drain_seconds: rng.u64(9..=13),
        recovery_seconds: rng.u64(6..=10),
        balancer_seconds: rng.u64(0..=2),
        soak_seconds: pick(rng, &[0, 0, 1, 2]),
    }
}

/// A real cluster is never at rest when a roll begins.
fn change_under_way(rng: &mut Rng, workload: &Workload) -> Option<(i64, Disturbance)> {
    let (at, name) = (rng.i64(-600..0), workload.name.clone());
    match rng.u8(..10) {
        0..=2 if workload.replicas > 1 => Some((at, Disturbance::Scale(name, rng.usize(1..workload.replicas)))),
        3 if workload.kind.has_replicas() => Some((at, Disturbance::Scale(name, workload.replicas + 1))),
        4 if workload.kind.has_replicas() => Some((at, Disturbance::RollOut(name))),
        _ => None,
    }
}

/// One disturbance, with its end if it has one.
fn disturbance(rng: &mut Rng, workloads: &[Workload]) -> Vec<(i64, Disturbance)> {
    use Disturbance::*;
    let at = if chance(rng, 35) { rng.i64(-1000..0) } else { rng.i64(0..8000) };
    let end = at + rng.i64(2000..12000);
    let Workload { name, kind, .. } = &workloads[rng.usize(..workloads.len())];
    let name = name.clone();
    match rng.u8(..20) {
        0..=4 if kind.has_replicas() => vec![(at, Scale(name, pick(rng, &[0, 1, 1, 1, 2, 3, 4])))],
        5..=7 if kind.has_replicas() || *kind == Kind::DaemonSet => vec![(at, RollOut(name))],
        8 => vec![(at, Delete(name))],
        0..=9 => vec![(at, DeletePod(name))],
        10..=11 => vec![(at, Crash(name, true))],
        12 => vec![(at, Crash(name.clone(), true)), (end, Crash(name, false))],
        13..=15 => vec![(at, FailOver { gracefully: rng.bool() })],
        _ => {
            let binary = pick(rng, &["kube-controller-manager", "kube-controller-manager", "kube-scheduler"]);
            vec![(at, Freeze(binary, true)), (end, Freeze(binary, false))]
        }
    }
}

/// Takes the need for a reboot from all nodes if the drains come alone, and else from those that a drainer cordons:
/// its uncordon in the middle of a turn would not be Keelson's fault.
fn foreign(rng: &mut Rng, nodes: &mut [Node]) -> Option<Foreign> {
    use Drainer::*;
    if nodes.len() < 2 || !chance(rng, 50) {
        return None;
    }
    let is_alone = rng.bool();
    let mut open: Vec<_> = nodes.iter().filter(|node| !node.tainted).map(|node| node.name.clone()).collect();
    rng.shuffle(&mut open);
    open.truncate(pick(rng, &[1, 2, 2, 3]));
    let drain = |node| {
        let drainer = pick(rng, &[Kubectl, Karpenter, ClusterAutoscaler, ClusterApi, Descheduler]);
        Drain { at: if chance(rng, 40) { rng.u64(0..500) } else { rng.u64(0..6000) }, node, drainer }
    };
    let drains: Vec<_> = open.into_iter().map(drain).collect();
    for node in nodes {
        node.needs_reboot &= !is_alone && !drains.iter().any(|it| it.node == node.name && it.drainer.cordons());
    }
    let replicas = rng.usize(1..=2);
    let kill = |rng: &mut Rng| drains[rng.usize(..drains.len())].at + rng.u64(0..2500);
    let mut kills: Vec<_> = (0..pick(rng, &[1, 2]) + 1 - replicas).map(|_| kill(rng)).collect();
    kills.sort();
    // Each is longer than any minReadySeconds, which would otherwise forbid the surge.
    Some(Foreign { drains, timeout_seconds: pick(rng, &[5, 6, 6, 12]), replicas, kills })
}
