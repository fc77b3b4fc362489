//! The Jobs of one node's turns and their pods, by watch or live.

use crate::{
    cluster::{
        ApiError, Cluster,
        cache::{Cache, ChangeSignal},
    },
    reboot::model::job::{Job, JobPod, TurnJobs, of_turns},
};

/// The Jobs first: one that is seen to have ended then has no pod that was missed.
pub async fn read(cluster: &Cluster, turns: &[&str]) -> Result<TurnJobs, ApiError> {
    if turns.is_empty() {
        return Ok(TurnJobs::default());
    }
    let jobs = cluster.list(&of_turns::<Job>(turns)).await?;
    Ok(TurnJobs { jobs, pods: cluster.list(&of_turns::<JobPod>(turns)).await? })
}

struct Caches {
    turns: Vec<String>,
    jobs: Cache<Job>,
    pods: Cache<JobPod>,
}

/// Each watch takes a connection, so a turn with no Job has none.
#[derive(Default)]
pub struct JobWatch(Option<Caches>);

impl JobWatch {
    pub async fn jobs_of(
        &mut self,
        cluster: &Cluster,
        turns: &[&str],
        signal: &ChangeSignal,
    ) -> Result<TurnJobs, ApiError> {
        self.0.take_if(|caches| caches.turns != turns);
        if turns.is_empty() {
            return Ok(TurnJobs::default());
        }
        let Caches { jobs, pods, .. } = self.0.get_or_insert_with(|| Caches {
            turns: turns.iter().map(|turn| (*turn).into()).collect(),
            jobs: Cache::watch(cluster, &of_turns::<Job>(turns), signal),
            pods: Cache::watch(cluster, &of_turns::<JobPod>(turns), signal),
        });
        match jobs.is_current() && pods.is_current() {
            true => Ok(TurnJobs { jobs: jobs.all(), pods: pods.all() }),
            false => read(cluster, turns).await,
        }
    }
}
