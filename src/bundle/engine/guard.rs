//! Stops a command's writes when it is interrupted, or has lost the set's lock.

use std::{cell::Cell, time::Duration};

use tokio::sync::watch;

use crate::{
    bundle::inventory_store::{ConfigMapStore, LOCKED},
    cluster::{ApiError, ResourceRef, error::ErrorKind},
};

/// How long an interrupted run waits for the answers to the calls that it has sent.
const LAST_ANSWERS: Duration = Duration::from_secs(2);

pub struct WriteGuard<'a> {
    store: &'a ConfigMapStore<'a>,
    interrupted: watch::Receiver<bool>,
    has_lost_lock: Cell<bool>,
    has_abandoned_call: Cell<bool>,
}

impl<'a> WriteGuard<'a> {
    pub fn new(store: &'a ConfigMapStore<'a>, interrupted: watch::Receiver<bool>) -> Self {
        Self { store, interrupted, has_lost_lock: Cell::default(), has_abandoned_call: Cell::default() }
    }

    pub fn is_stopped(&self) -> bool {
        *self.interrupted.borrow() || self.has_lost_lock.get()
    }

    /// A write whose answer was not seen may yet land.
    pub fn has_abandoned_call(&self) -> bool {
        self.has_abandoned_call.get()
    }

    pub async fn write<T>(
        &self,
        target: &ResourceRef,
        call: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        let confirmed = async {
            self.store.confirm_lock().await.inspect_err(|error| self.has_lost_lock.set(error.code() == LOCKED))?;
            call.await
        };
        let given_up = async {
            if self.interrupted.clone().wait_for(|interrupted| *interrupted).await.is_err() {
                std::future::pending::<()>().await;
            }
            tokio::time::sleep(LAST_ANSWERS).await;
        };
        tokio::select! {
            biased;
            answer = confirmed => answer,
            () = given_up => {
                self.has_abandoned_call.set(true);
                let why = "it was sent and not answered, so it may or may not have taken effect";
                Err(ApiError::new("patch", target, ErrorKind::refused(499, "Interrupted", why)))
            }
        }
    }
}
