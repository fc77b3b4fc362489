//! All that is stored about a set, and how its history moves on. Pure.

use keelson_api::{
    bundle::BundleStatus,
    inventory::Entry,
    revision::{Revision, RevisionState, SetOperation, SetProgress},
    values::stored_time,
};

pub const REVISIONS_KEPT: usize = 10;
const LONGEST_MESSAGE: usize = 256;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SetState {
    pub inventory: Vec<Entry>,
    /// Absent in a set that only an earlier release has applied.
    pub progress: Option<SetProgress>,
    /// The oldest first.
    pub revisions: Vec<Revision>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum NoRollback {
    #[error("there is no earlier revision that did not fail")]
    NoneEarlier,
    #[error("there is no revision {0}")]
    Unknown(u32),
    #[error("the manifests of revision {0} were not kept")]
    NotKept(u32),
}

impl SetState {
    pub fn of_bundle(BundleStatus { inventory, progress, revisions, .. }: &BundleStatus) -> Self {
        Self { inventory: inventory.clone(), progress: progress.clone(), revisions: revisions.clone() }
    }

    pub fn revision(&self) -> Option<&Revision> {
        self.revisions.last()
    }

    pub fn progress_id(&self) -> &str {
        self.progress.as_ref().map_or("", |progress| &progress.id)
    }

    pub fn is_finished(&self) -> bool {
        self.progress.as_ref().is_none_or(|progress| progress.finished)
    }

    pub fn is_being_deleted(&self) -> bool {
        self.progress.as_ref().is_some_and(|progress| progress.operation == SetOperation::Delete)
    }

    /// `has_objects` says whether the cluster has some of the manifests' objects, as after a move from another tool.
    pub fn next_apply_is(&self, has_objects: impl FnOnce() -> bool) -> SetOperation {
        let is_install = match &self.progress {
            Some(last) if last.operation == SetOperation::Delete => !has_objects(),
            Some(last) => last.operation == SetOperation::Install && !last.written,
            None => self.inventory.is_empty() && !has_objects(),
        };
        if is_install { SetOperation::Install } else { SetOperation::Upgrade }
    }

    pub fn begin(&mut self, progress: SetProgress, restores: Option<u32>, now: jiff::Timestamp) {
        if progress.operation != SetOperation::Delete {
            let number = self.revision().map_or(1, |last| last.number + 1);
            self.revisions.push(Revision {
                number,
                restores,
                started_at: Some(stored_time(now)),
                ..Revision::default()
            });
        }
        self.progress = Some(progress);
    }

    /// Another process may have completed the same step, and more.
    pub fn complete_step(&mut self, index: usize) {
        self.progress
            .iter_mut()
            .for_each(|progress| progress.completed_steps = progress.completed_steps.max(index as u32 + 1));
    }

    pub fn conclude(&mut self, state: RevisionState, message: &str) {
        let is_being_deleted = self.is_being_deleted();
        let may_change = |revision: &&mut Revision| match revision.state {
            // What breaks later is no fault of its rollout.
            RevisionState::Ready => false,
            // It keeps its first cause, and only a new attempt can clear it.
            RevisionState::Failed => matches!(state, RevisionState::Progressing | RevisionState::Ready),
            RevisionState::Progressing | RevisionState::Applied => true,
        };
        if let Some(revision) = self.revisions.last_mut().filter(may_change).filter(|_| !is_being_deleted) {
            (revision.state, revision.message) =
                (state, crate::text::clip(&crate::text::one_line(message), LONGEST_MESSAGE));
        }
    }

    /// `number`, or else the latest before the current one that did not fail.
    pub fn rollback_target(&self, number: Option<u32>) -> Result<&Revision, NoRollback> {
        let target = match number {
            Some(number) => self.revisions.iter().find(|it| it.number == number).ok_or(NoRollback::Unknown(number))?,
            None => {
                let mut earlier = self.revisions.iter().rev().skip(1);
                earlier
                    .find(|it| matches!(it.state, RevisionState::Applied | RevisionState::Ready))
                    .ok_or(NoRollback::NoneEarlier)?
            }
        };
        if target.checksum.is_empty() { Err(NoRollback::NotKept(target.number)) } else { Ok(target) }
    }

    /// The oldest ones, past `kept`. However many revisions fail in a row, the one to roll back to stays.
    pub fn surplus_revisions(&self, kept: usize) -> Vec<Revision> {
        let rollback_target = self.rollback_target(None).ok().filter(|_| kept > 1);
        let others = self.revisions.iter().filter(|it| Some(*it) != rollback_target);
        others.take(self.revisions.len().saturating_sub(kept)).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};

    use super::{RevisionState::*, *};

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn ten_revisions_stay_and_the_last_good_one_is_among_them(
            outcomes in prop::collection::vec(select(vec![Failed, Failed, Failed, Failed, Progressing, Progressing, Applied, Ready]), 1..40),
        ) {
            let (mut state, mut last_good) = (SetState::default(), None);
            for (index, outcome) in outcomes.into_iter().enumerate() {
                state.begin(SetProgress::default(), None, jiff::Timestamp::UNIX_EPOCH);
                state.revisions.last_mut().unwrap().checksum = "kept".into();
                let surplus = state.surplus_revisions(REVISIONS_KEPT);
                state.revisions.retain(|revision| !surplus.contains(revision));
                prop_assert_eq!(state.revisions.len(), REVISIONS_KEPT.min(index + 1));
                prop_assert_eq!(state.rollback_target(None).ok().map(|target| target.number), last_good);
                state.conclude(outcome, "");
                last_good = matches!(outcome, Applied | Ready).then_some(index as u32 + 1).or(last_good);
            }
        }
    }
}
