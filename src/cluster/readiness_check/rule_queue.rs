//! Runs users' readiness rules away from the runtime's one thread, which also renews the Lease.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use tokio::sync::{Mutex, Semaphore};

/// Two, so that one namespace alone delays no other.
const AT_ONCE: usize = 2;

/// A namespace has one place in the queue however many rules it has waiting, so namespaces take turns.
pub struct RuleQueue {
    threads: Arc<Semaphore>,
    namespaces: RefCell<BTreeMap<String, Weak<Mutex<()>>>>,
}

impl Default for RuleQueue {
    fn default() -> Self {
        Self { threads: Arc::new(Semaphore::new(AT_ONCE)), namespaces: RefCell::default() }
    }
}

impl RuleQueue {
    /// `prepare` is called when the turn has come, so that what it copies takes no memory in the queue.
    pub async fn run<T, W>(&self, namespace: &str, prepare: impl FnOnce() -> W) -> T
    where
        T: Send + 'static,
        W: FnOnce() -> T + Send + 'static,
    {
        let place = self.place_of(namespace).lock_owned().await;
        let thread = self.threads.clone().acquire_owned().await;
        let work = prepare();
        let task = tokio::task::spawn_blocking(move || {
            // The work goes on if its caller is dropped, and must keep its place until it ends.
            let _held = (thread, place);
            work()
        });
        match task.await.map_err(tokio::task::JoinError::try_into_panic) {
            Ok(outcome) => outcome,
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            // The runtime is shutting down.
            Err(Err(_)) => std::future::pending().await,
        }
    }

    fn place_of(&self, namespace: &str) -> Arc<Mutex<()>> {
        let mut namespaces = self.namespaces.borrow_mut();
        namespaces.get(namespace).and_then(Weak::upgrade).unwrap_or_else(|| {
            let place = Arc::default();
            namespaces.retain(|_, place| place.strong_count() > 0);
            namespaces.insert(namespace.into(), Arc::downgrade(&place));
            place
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Sender, channel};

    use futures::{FutureExt, future::LocalBoxFuture, poll};

    use super::*;

    /// Work that is recorded when it starts, and ends when the sender is dropped.
    fn held<'a>(
        queue: &'a RuleQueue,
        started: &'a RefCell<Vec<&'static str>>,
        namespace: &'static str,
    ) -> (Sender<()>, LocalBoxFuture<'a, ()>) {
        let (release, released) = channel();
        let prepare = move || {
            started.borrow_mut().push(namespace);
            move || _ = released.recv()
        };
        (release, queue.run(namespace, prepare).boxed_local())
    }

    #[tokio::test]
    async fn two_run_at_once_and_namespaces_take_turns() {
        let (queue, started) = (RuleQueue::default(), RefCell::default());
        let (mut releases, mut runs): (Vec<_>, Vec<_>) =
            ["a", "a", "a", "b", "c"].into_iter().map(|namespace| held(&queue, &started, namespace)).unzip();
        for run in &mut runs {
            assert!(poll!(run).is_pending());
        }
        assert_eq!(*started.borrow(), ["a", "b"]);

        releases.remove(0);
        runs.remove(0).await;
        for run in &mut runs {
            assert!(poll!(run).is_pending());
        }
        assert_eq!(*started.borrow(), ["a", "b", "c"]);
        releases.clear();
        futures::future::join_all(runs).await;
    }

    #[tokio::test]
    async fn work_keeps_its_place_when_its_caller_is_dropped() {
        let (queue, started) = (RuleQueue::default(), RefCell::default());
        let ((release, mut first), (_, mut second)) = (held(&queue, &started, "a"), held(&queue, &started, "a"));
        assert!(poll!(&mut first).is_pending());
        drop(first);
        assert!(poll!(&mut second).is_pending());
        assert_eq!(started.borrow().len(), 1);
        drop(release);
        second.await;
    }
}
