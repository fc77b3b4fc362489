//! Hands the Bundles that need a reconcile from the watches' tasks to the controller's loop.

use std::{collections::BTreeSet, sync::Mutex};

use keelson_api::Bundle;
use tokio::sync::Notify;

use crate::cluster::{cache::lock, meta::Meta};

/// A Bundle's namespace and name.
pub type BundleKey = (String, String);

pub fn key_of(bundle: &Bundle) -> BundleKey {
    (bundle.namespace().into(), bundle.name().into())
}

/// The Bundles that a watch has reported on. A set, so that a burst of changes cannot grow it without bound.
#[derive(Default)]
pub struct DirtySet {
    due: Mutex<BTreeSet<BundleKey>>,
    pub changed: Notify,
}

impl DirtySet {
    pub fn add(&self, bundles: impl IntoIterator<Item = BundleKey>) {
        lock(&self.due).extend(bundles);
        self.changed.notify_one();
    }

    pub fn take(&self) -> BTreeSet<BundleKey> {
        std::mem::take(&mut lock(&self.due))
    }
}
