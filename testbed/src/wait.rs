//! Waiting on conditions. The deadline only ends a test that has failed anyway.

use std::time::{Duration, Instant};

pub(crate) fn deadline() -> Duration {
    Duration::from_secs(
        std::env::var("KEELSON_TEST_DEADLINE").ok().and_then(|seconds| seconds.parse().ok()).unwrap_or(180),
    )
}

/// What a check returns: `true` or `Some` ends the wait.
pub trait Condition {
    type Found;
    fn found(self) -> Option<Self::Found>;
}

impl Condition for bool {
    type Found = ();

    fn found(self) -> Option<()> {
        self.then_some(())
    }
}

impl<T> Condition for Option<T> {
    type Found = T;

    fn found(self) -> Option<T> {
        self
    }
}

pub async fn until<C: Condition>(what: &str, mut check: impl AsyncFnMut() -> C) -> C::Found {
    let began = Instant::now();
    loop {
        if let Some(found) = check().await.found() {
            return found;
        }
        assert!(began.elapsed() < deadline(), "gave up waiting for {what}");
        tokio::time::sleep((began.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(100))).await;
    }
}
