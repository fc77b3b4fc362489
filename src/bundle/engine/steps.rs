//! The steps of a run, in order, and when each is skipped. Pure.

use std::collections::BTreeSet;

use super::item::WriteGroup;
use crate::bundle::order::ApplyStage;

#[derive(Clone, Debug, PartialEq)]
pub enum ApplyStep {
    /// Sends a server-side dry run for each change that has not passed one yet.
    Check,
    /// Saves an inventory that names every object about to be written.
    RecordInventory,
    KeepRevision,
    Apply(WriteGroup),
    /// Waits until the API server serves the kinds whose CRDs were just applied.
    AwaitKinds,
    /// Gathers what became of each object. No object can be checked or applied after this.
    CollectResults,
    /// Prunes if it is time, and says what to wait for.
    Advance,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunIf {
    Always,
    NotHeld,
    InventoryRecorded,
    /// For a step after `RecordInventory` this implies `InventoryRecorded`: whatever skips or fails that step lasts.
    NoProblem,
}

impl RunIf {
    /// A run is held once it has been stopped, or has to wait for an old object to go.
    pub fn holds(self, is_recorded: bool, has_problem: bool, is_held: bool) -> bool {
        match self {
            Self::Always => true,
            Self::NotHeld => !is_held,
            Self::InventoryRecorded => is_recorded && !is_held,
            Self::NoProblem => !has_problem && !is_held,
        }
    }
}

/// `groups` are those of the objects that are due.
pub fn steps(groups: &BTreeSet<WriteGroup>, dry_run: bool, keep_going: bool) -> Vec<(ApplyStep, RunIf)> {
    let mut steps = vec![(ApplyStep::Check, RunIf::Always)];
    if !dry_run {
        let (record_if, apply_if) =
            if keep_going { (RunIf::NotHeld, RunIf::InventoryRecorded) } else { (RunIf::NoProblem, RunIf::NoProblem) };
        steps.extend([(ApplyStep::RecordInventory, record_if), (ApplyStep::KeepRevision, RunIf::InventoryRecorded)]);
        let mut is_checked = false;
        for group in groups {
            let is_foundation = group.1 == ApplyStage::Foundations;
            // Objects in a new namespace or of a new kind could not be checked before.
            steps.extend((!is_foundation && !is_checked).then_some((ApplyStep::Check, RunIf::InventoryRecorded)));
            steps.push((ApplyStep::Apply(group.clone()), apply_if));
            steps.extend(is_foundation.then_some((ApplyStep::AwaitKinds, RunIf::InventoryRecorded)));
            is_checked = !is_foundation;
        }
    }
    steps.extend([(ApplyStep::CollectResults, RunIf::Always), (ApplyStep::Advance, RunIf::NoProblem)]);
    steps
}

#[cfg(test)]
mod tests {
    use super::{ApplyStage::*, ApplyStep::*, *};
    use crate::bundle::order::Position;

    /// The steps that run if the first run of `failing` meets a problem.
    fn taken(dry_run: bool, keep_going: bool, failing: &Option<ApplyStep>) -> Vec<ApplyStep> {
        let (mut taken, mut is_recorded, mut has_problem) = (Vec::new(), false, false);
        let groups = [Workloads, Foundations, Configuration].map(|stage| (Position::FIRST, stage));
        for (step, run_if) in steps(&groups.into(), dry_run, keep_going) {
            if run_if.holds(is_recorded, has_problem, false) {
                let fails = failing.as_ref() == Some(&step);
                has_problem |= fails;
                is_recorded |= step == RecordInventory && !fails;
                taken.push(step);
            }
        }
        taken
    }

    #[test]
    fn a_problem_stops_later_writes_and_always_stops_pruning() {
        let apply = |stage| Apply((Position::FIRST, stage));
        let start = [Check, RecordInventory, KeepRevision, apply(Foundations), AwaitKinds, Check];
        let after_start = |rest: &[ApplyStep]| [&start[..], rest].concat();
        let all_but_prune = after_start(&[apply(Configuration), apply(Workloads), CollectResults]);
        for (dry_run, keep_going, failing, expected) in [
            (false, false, None, [&all_but_prune[..], &[Advance]].concat()),
            (false, false, Some(Check), vec![Check, CollectResults]),
            (false, false, Some(RecordInventory), vec![Check, RecordInventory, CollectResults]),
            (false, false, Some(apply(Foundations)), after_start(&[CollectResults])),
            (false, false, Some(apply(Configuration)), after_start(&[apply(Configuration), CollectResults])),
            (false, true, None, [&all_but_prune[..], &[Advance]].concat()),
            (false, true, Some(Check), all_but_prune.clone()),
            (false, true, Some(RecordInventory), vec![Check, RecordInventory, CollectResults]),
            (false, true, Some(apply(Configuration)), all_but_prune.clone()),
            (true, false, None, vec![Check, CollectResults, Advance]),
            (true, true, Some(Check), vec![Check, CollectResults]),
        ] {
            let case = format!("dry_run: {dry_run}, keep_going: {keep_going}, failing: {failing:?}");
            assert_eq!(taken(dry_run, keep_going, &failing), expected, "{case}");
        }
    }
}
