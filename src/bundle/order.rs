//! The order in which a set's objects are applied, and the steps after which an operation waits. Pure.
//!
//! Negative waves come first, then the hooks that precede the rest, then the other waves, then the hooks that follow.

use std::collections::BTreeSet;

use keelson_api::revision::SetOperation;

use super::hook::{Hook, HookPhase};

/// Within a wave, the objects of a stage are applied together, after those of the stages before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ApplyStage {
    Foundations,
    Configuration,
    Bindings,
    Workloads,
    Custom,
    /// Last, because they can refuse or break what is applied after them while their servers start.
    Interceptors,
}

pub fn stage(group: &str, kind: &str) -> ApplyStage {
    match (group, kind) {
        ("", "Namespace") | ("apiextensions.k8s.io", _) => ApplyStage::Foundations,
        ("rbac.authorization.k8s.io", "RoleBinding" | "ClusterRoleBinding") => ApplyStage::Bindings,
        ("", "Pod" | "ReplicationController") | ("apps" | "batch", _) | (_, "Ingress") => ApplyStage::Workloads,
        ("admissionregistration.k8s.io" | "apiregistration.k8s.io", _) => ApplyStage::Interceptors,
        ("" | "policy" | "networking.k8s.io", _) => ApplyStage::Configuration,
        _ if crate::readiness::never_has_status(group, kind) => ApplyStage::Configuration,
        _ => ApplyStage::Custom,
    }
}

/// What a manifest says about when it is applied.
#[derive(Clone, Debug, PartialEq)]
pub struct Ordering {
    pub stage: ApplyStage,
    pub wave: Option<i32>,
    pub hook: Option<Hook>,
    /// Such as a Service. It is no configuration that a hook needs, and a change to it would reach users early.
    pub directs_traffic: bool,
    pub name: String,
}

impl Ordering {
    pub fn wave(&self) -> i32 {
        self.wave.unwrap_or_default()
    }

    fn hook_position(&self, hook: &Hook, phase: HookPhase) -> Position {
        let part = |wave| (wave, hook.weight, hook.runs.then(|| self.name.clone()));
        match phase {
            HookPhase::Pre => Position { wave: self.wave().min(0), part: WavePart::PreHook(part(self.wave())) },
            HookPhase::Post => Position { wave: i32::MAX, part: WavePart::PostHook(part(self.wave())) },
        }
    }

    fn hook_positions(&self, operation: SetOperation) -> impl Iterator<Item = Position> {
        self.hook.iter().flat_map(move |hook| hook.phases(operation).map(|phase| self.hook_position(hook, phase)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    wave: i32,
    part: WavePart,
}

/// A hook's wave, its weight, and its name if it runs. So hooks run one at a time, after the others of their weight.
type HookRank = (i32, i32, Option<String>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum WavePart {
    Preparation,
    PreHook(HookRank),
    Objects,
    PostHook(HookRank),
}

impl Position {
    pub const FIRST: Self = Self { wave: i32::MIN, part: WavePart::Preparation };

    fn objects(wave: i32) -> Self {
        Self { wave, part: WavePart::Objects }
    }

    /// `None` for a hook's position.
    pub fn wave(&self) -> Option<i32> {
        (self.part == WavePart::Objects).then_some(self.wave)
    }

    pub fn hook_phase(&self) -> Option<HookPhase> {
        match self.part {
            WavePart::PreHook(_) => Some(HookPhase::Pre),
            WavePart::PostHook(_) => Some(HookPhase::Post),
            WavePart::Preparation | WavePart::Objects => None,
        }
    }
}

pub struct SetSchedule {
    operation: SetOperation,
    /// Everything up to a step is applied, and then that step is awaited.
    steps: Vec<Position>,
    /// The lowest and highest wave of Keelson's own hooks that precede the rest.
    prepared_waves: Option<(i32, i32)>,
    has_own_post_hook: bool,
}

impl SetSchedule {
    pub fn new<'a>(objects: impl Iterator<Item = &'a Ordering>, operation: SetOperation) -> Self {
        let (mut steps, mut hooks, mut own_waves) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        let mut has_own_post_hook = false;
        for object in objects {
            let Some(hook) = &object.hook else {
                steps.insert(Position::objects(object.wave()));
                continue;
            };
            for position in object.hook_positions(operation) {
                match position.hook_phase().filter(|_| !hook.is_helms) {
                    Some(HookPhase::Pre) => drop(own_waves.insert(object.wave())),
                    Some(HookPhase::Post) => has_own_post_hook = true,
                    None => {}
                }
                steps.extend(hook.runs.then(|| position.clone()));
                hooks.insert(position);
            }
        }
        // A phase ends with a step even if its last hook does not run, so that its hooks are made exactly then.
        for phase in [HookPhase::Pre, HookPhase::Post] {
            steps.extend(hooks.iter().rfind(|position| position.hook_phase() == Some(phase)).cloned());
        }
        if steps.iter().all(|step| step.wave().is_none()) {
            steps.insert(Position::objects(0));
        }
        let prepared_waves = own_waves.first().zip(own_waves.last()).map(|(low, high)| (*low.min(&0), *high.max(&0)));
        Self { operation, steps: steps.into_iter().collect(), prepared_waves, has_own_post_hook }
    }

    pub fn step(&self, index: usize) -> Option<&Position> {
        self.steps.get(index)
    }

    pub fn is_last_wave(&self, index: usize) -> bool {
        self.steps.iter().rposition(|step| step.wave().is_some()) == Some(index)
    }

    /// The step that is next once so many are done. Only the last wave may go unawaited, and not before a post-apply hook.
    pub fn next_step(&self, completed: usize, awaits_last_wave: bool) -> usize {
        completed + usize::from(!awaits_last_wave && !self.has_own_post_hook && self.is_last_wave(completed))
    }

    /// Where an object is applied once so many steps are done. `None` for a hook with nothing left to do.
    pub fn position(&self, object: &Ordering, completed: usize) -> Option<Position> {
        let Some(hook) = &object.hook else {
            let is_configuration = object.stage <= ApplyStage::Bindings && !object.directs_traffic;
            return Some(match self.prepared_waves {
                _ if object.stage == ApplyStage::Foundations && object.wave.is_none() => Position::FIRST,
                Some((low, high)) if is_configuration && (low..=high).contains(&object.wave()) => {
                    Position { wave: low, part: WavePart::Preparation }
                }
                _ => Position::objects(object.wave()),
            });
        };
        let left = self.steps.get(completed..).unwrap_or_default();
        // A hook that does not run is needed for as long as its phase lasts.
        object.hook_positions(self.operation).find(|position| match hook.runs {
            true => left.contains(position),
            false => position.hook_phase().is_some_and(|phase| !self.has_ended(phase, completed)),
        })
    }

    pub fn has_ended(&self, phase: HookPhase, completed: usize) -> bool {
        self.steps.iter().skip(completed).all(|step| step.hook_phase() != Some(phase))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};

    use super::{ApplyStage::*, HookPhase::*, *};

    fn object(name: &str, stage: ApplyStage, wave: Option<i32>) -> Ordering {
        Ordering { stage, wave, hook: None, directs_traffic: name == "service", name: name.into() }
    }

    fn hook(name: &str, phase: HookPhase, helm_weight: Option<i32>, runs: bool) -> Ordering {
        let (moments, weight) = (vec![(phase, SetOperation::Upgrade)], helm_weight.unwrap_or_default());
        let hook = Hook { moments, is_helms: helm_weight.is_some(), weight, runs, ..Hook::default() };
        Ordering { hook: Some(hook), ..object(name, if runs { Workloads } else { Configuration }, None) }
    }

    /// For each step, the objects that are first applied before it.
    fn batches(objects: &[Ordering]) -> Vec<Vec<&str>> {
        let (schedule, mut applied) = (SetSchedule::new(objects.iter(), SetOperation::Upgrade), BTreeSet::new());
        let batch = |(index, step): (usize, &Position)| {
            let placed =
                objects.iter().filter_map(|it| Some((schedule.position(it, index)?, it.stage, it.name.as_str())));
            let due = BTreeSet::from_iter(placed.filter(|(position, ..)| position <= step));
            due.into_iter().map(|(.., name)| name).filter(|name| applied.insert(*name)).collect()
        };
        schedule.steps.iter().enumerate().map(batch).collect()
    }

    #[test]
    fn a_migration_follows_its_database_and_its_configuration_and_precedes_the_rest() {
        let objects = [
            object("web", Workloads, None),
            object("service", Configuration, None),
            object("settings", Configuration, None),
            object("database", Workloads, Some(-1)),
            object("namespace", Foundations, None),
            object("late", Configuration, Some(1)),
            hook("migrate", Pre, None, true),
            hook("smoke", Post, None, true),
        ];
        let expected: [&[&str]; 5] =
            [&["namespace", "database"], &["settings", "migrate"], &["service", "web"], &["late"], &["smoke"]];
        assert_eq!(batches(&objects), expected);
        assert_eq!(SetSchedule::new(objects.iter(), SetOperation::Upgrade).next_step(3, false), 3);
    }

    #[test]
    fn helms_hooks_go_by_weight_and_before_the_charts_own_configuration() {
        let objects = [
            object("settings", Configuration, None),
            hook("a", Pre, Some(5), true),
            hook("b", Pre, Some(-5), true),
            hook("account", Pre, Some(-5), false),
            hook("note", Post, Some(0), false),
        ];
        let expected: [&[&str]; 4] = [&["account", "b"], &["a"], &["settings"], &["note"]];
        assert_eq!(batches(&objects), expected);
        assert_eq!(SetSchedule::new(objects.iter(), SetOperation::Upgrade).next_step(2, false), 3);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn everything_is_applied_and_no_workload_before_a_lower_wave_or_its_hooks(
            drawn in prop::collection::vec((select(vec![Foundations, Configuration, Workloads]), prop::option::of(-2..3), 0..5), 1..9),
        ) {
            let objects = Vec::from_iter(drawn.iter().enumerate().map(|(name, &(stage, wave, role))| match role {
                0 | 1 => Ordering { wave, ..hook(&name.to_string(), if role == 0 { Pre } else { Post }, None, true) },
                _ => object(&name.to_string(), stage, wave),
            }));
            let batches = batches(&objects);
            let batch_of = |object: &Ordering| batches.iter().position(|batch| batch.contains(&object.name.as_str()));
            prop_assert!(objects.iter().all(|object| batch_of(object).is_some()));
            for workload in objects.iter().filter(|object| object.hook.is_none() && object.stage == Workloads) {
                for other in &objects {
                    match other.hook.as_ref().map(|hook| hook.moments[0].0) {
                        None if other.wave() < workload.wave() => prop_assert!(batch_of(other) < batch_of(workload)),
                        Some(Pre) if workload.wave() >= 0 => prop_assert!(batch_of(other) < batch_of(workload)),
                        Some(Post) => prop_assert!(batch_of(other) > batch_of(workload)),
                        _ => {}
                    }
                }
            }
        }
    }
}
