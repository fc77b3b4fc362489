//! The steps of a run, in order, and when each is skipped. Pure.

use std::collections::BTreeSet;

use crate::bundle::desired::ApplyStage;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ApplyStep {
    /// Sends a server-side dry run for each change that has not passed one yet.
    Check,
    /// Saves an inventory that names every object about to be written.
    RecordInventory,
    Apply(ApplyStage),
    /// Waits until the API server serves the kinds whose CRDs were just applied.
    AwaitKinds,
    /// Gathers what became of each object. No object can be checked or applied after this.
    CollectResults,
    Prune,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunIf {
    Always,
    InventoryRecorded,
    /// For a step after `RecordInventory` this implies `InventoryRecorded`: only a problem skips or fails that step.
    NoProblem,
}

impl RunIf {
    pub fn holds(self, is_recorded: bool, has_problem: bool) -> bool {
        match self {
            Self::Always => true,
            Self::InventoryRecorded => is_recorded,
            Self::NoProblem => !has_problem,
        }
    }
}

/// `stages` are those of the set's objects.
pub fn steps(stages: &BTreeSet<ApplyStage>, dry_run: bool, keep_going: bool) -> Vec<(ApplyStep, RunIf)> {
    let mut steps = vec![(ApplyStep::Check, RunIf::Always)];
    if !dry_run {
        let (record_if, apply_if) =
            if keep_going { (RunIf::Always, RunIf::InventoryRecorded) } else { (RunIf::NoProblem, RunIf::NoProblem) };
        steps.extend([
            (ApplyStep::RecordInventory, record_if),
            (ApplyStep::Apply(ApplyStage::Foundations), RunIf::InventoryRecorded),
            (ApplyStep::AwaitKinds, RunIf::InventoryRecorded),
            // Objects in a new namespace or of a new kind could not be checked before.
            (ApplyStep::Check, RunIf::InventoryRecorded),
        ]);
        let later = stages.iter().filter(|stage| **stage != ApplyStage::Foundations);
        steps.extend(later.map(|stage| (ApplyStep::Apply(*stage), apply_if)));
    }
    steps.extend([(ApplyStep::CollectResults, RunIf::Always), (ApplyStep::Prune, RunIf::NoProblem)]);
    steps
}

#[cfg(test)]
mod tests {
    use super::{ApplyStage::*, ApplyStep::*, *};

    /// The steps that run if the first run of `failing` meets a problem.
    fn taken(dry_run: bool, keep_going: bool, failing: Option<ApplyStep>) -> Vec<ApplyStep> {
        let (mut taken, mut is_recorded, mut has_problem) = (Vec::new(), false, false);
        for (step, run_if) in steps(&[Workloads, Foundations, Configuration].into(), dry_run, keep_going) {
            if run_if.holds(is_recorded, has_problem) {
                taken.push(step);
                has_problem |= failing == Some(step);
                is_recorded |= step == RecordInventory && failing != Some(step);
            }
        }
        taken
    }

    #[test]
    fn a_problem_stops_later_writes_and_always_stops_pruning() {
        let start = [Check, RecordInventory, Apply(Foundations), AwaitKinds, Check];
        let after_start = |rest: &[ApplyStep]| [&start[..], rest].concat();
        let all_but_prune = after_start(&[Apply(Configuration), Apply(Workloads), CollectResults]);
        for (dry_run, keep_going, failing, expected) in [
            (false, false, None, [&all_but_prune[..], &[Prune]].concat()),
            (false, false, Some(Check), vec![Check, CollectResults]),
            (false, false, Some(RecordInventory), vec![Check, RecordInventory, CollectResults]),
            (false, false, Some(Apply(Foundations)), after_start(&[CollectResults])),
            (false, false, Some(Apply(Configuration)), after_start(&[Apply(Configuration), CollectResults])),
            (false, true, None, [&all_but_prune[..], &[Prune]].concat()),
            (false, true, Some(Check), all_but_prune.clone()),
            (false, true, Some(RecordInventory), vec![Check, RecordInventory, CollectResults]),
            (false, true, Some(Apply(Configuration)), all_but_prune.clone()),
            (true, false, None, vec![Check, CollectResults, Prune]),
            (true, true, Some(Check), vec![Check, CollectResults]),
        ] {
            let case = format!("dry_run: {dry_run}, keep_going: {keep_going}, failing: {failing:?}");
            assert_eq!(taken(dry_run, keep_going, failing), expected, "{case}");
        }
    }
}
