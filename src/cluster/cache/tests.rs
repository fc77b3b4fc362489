//! Caches with a budget, against a server in memory. The clock is simulated.

use std::{
    convert::Infallible,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use futures::{StreamExt, channel::mpsc, stream};
use http_body_util::StreamBody;
use hyper::body::{Bytes, Frame};
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::json;

use super::*;

const OBJECT_BYTES: usize = 200 << 10;
const LIMIT: usize = 8 * OBJECT_BYTES;

#[derive(Clone, Debug, PartialEq, Deserialize, kube::Resource)]
#[resource(inherit = k8s_openapi::api::core::v1::ConfigMap)]
struct Blob {
    metadata: ObjectMeta,
    data: String,
}

impl Cached for Blob {
    fn held_bytes(&self) -> usize {
        self.data.len()
    }
}

fn blob(index: usize) -> String {
    let metadata = json!({"name": index.to_string(), "resourceVersion": (index + 1).to_string()});
    format!(r#"{{"metadata":{metadata},"data":"{}"}}"#, "a".repeat(OBJECT_BYTES))
}

#[derive(Default)]
struct Server {
    objects: AtomicUsize,
    objects_sent: AtomicUsize,
    lists: AtomicUsize,
    watch: Mutex<Option<mpsc::UnboundedSender<String>>>,
    signal: ChangeSignal,
}

impl Server {
    fn with(objects: usize) -> Arc<Self> {
        Arc::new(Self { objects: objects.into(), ..Self::default() })
    }

    fn answer(self: Arc<Self>, is_watch: bool) -> stream::BoxStream<'static, String> {
        if is_watch {
            let (sender, events) = mpsc::unbounded();
            *lock(&self.watch) = Some(sender);
            return events.boxed();
        }
        self.lists.fetch_add(1, Relaxed);
        let items = (0..self.objects.load(Relaxed)).map(move |index| {
            self.objects_sent.fetch_add(1, Relaxed);
            format!("{}{}", if index == 0 { "" } else { "," }, blob(index))
        });
        let start = r#"{"metadata":{"resourceVersion":"99"},"items":["#.to_owned();
        stream::iter([start].into_iter().chain(items).chain(["]}".into()])).boxed()
    }

    fn cache(self: &Arc<Self>, budget: &Arc<Budget>) -> Cache<Blob> {
        let (server, signal) = (self.clone(), self.signal.clone());
        let service = tower::service_fn(move |request: http::Request<kube::client::Body>| {
            let body = server.clone().answer(request.uri().to_string().contains("watch=true"));
            let frames = body.map(|text| Ok::<_, Infallible>(Frame::data(Bytes::from(text))));
            async { Ok::<_, Infallible>(http::Response::new(StreamBody::new(frames))) }
        });
        let (cluster, target) = (Cluster::new(kube::Client::new(service, "a")), ResourceRef::new("v1", "blobs"));
        Cache::watch_within(&cluster, &target, Arc::new(move |_| signal.send_replace(())), budget)
    }

    async fn until(&self, holds: impl Fn() -> bool) {
        let mut changes = self.signal.subscribe();
        let wait = changes.wait_for(|()| holds());
        tokio::time::timeout(std::time::Duration::from_secs(100), wait).await.unwrap().unwrap();
    }

    async fn send(&self, kind: &str, object: &str) {
        while lock(&self.watch).as_ref().is_none_or(mpsc::UnboundedSender::is_closed) {
            tokio::time::advance(std::time::Duration::from_millis(1)).await;
        }
        let event = format!("{{\"type\":\"{kind}\",\"object\":{object}}}\n");
        lock(&self.watch).as_ref().unwrap().unbounded_send(event).unwrap();
    }
}

fn is_refused(cache: &Cache<Blob>) -> bool {
    cache.error().is_some_and(|error| error.code() == 413 && error.to_string().ends_with("no room"))
}

#[tokio::test(start_paused = true)]
async fn a_page_past_the_budget_is_not_read_to_its_end() {
    let (server, budget) = (Server::with(100), Budget::new(LIMIT, "no room".into()));
    let cache = server.cache(&budget);
    server.until(|| is_refused(&cache)).await;
    assert!(server.objects_sent.load(Relaxed) <= 8);
    assert_eq!((cache.len(), budget.used()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn the_watch_that_passes_the_budget_is_emptied_and_recovers_when_there_is_room() {
    let (first, second, budget) = (Server::with(3), Server::with(1), Budget::new(LIMIT, "no room".into()));
    let calm = first.cache(&budget);
    first.until(|| calm.is_current()).await;
    let growing = second.cache(&budget);
    second.until(|| growing.is_current()).await;
    second.objects.store(5, Relaxed);
    for index in 1..5 {
        second.send("ADDED", &blob(index)).await;
    }
    second.until(|| is_refused(&growing)).await;
    growing.remember(serde_json::from_str(&blob(200)).unwrap());
    assert_eq!((calm.is_current(), calm.len(), growing.len()), (true, 3, 0));

    drop(calm);
    second.until(|| growing.is_current()).await;
    second.send("DELETED", &blob(4)).await;
    second.until(|| growing.len() == 4).await;
    assert_eq!(lock(&growing.state).contents.bytes(), 4 * OBJECT_BYTES);
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_is_closed_at_once_is_opened_once_a_second() {
    let (server, began) = (Server::with(0), tokio::time::Instant::now());
    let _cache = server.cache(&Budget::new(LIMIT, "no room".into()));
    for _ in 0..4 {
        server.send("BOOKMARK", r#"{"metadata": {"resourceVersion": "100"}}"#).await;
        *lock(&server.watch) = None;
    }
    assert_eq!((began.elapsed().as_secs(), server.lists.load(Relaxed)), (3, 1));
}

#[tokio::test(start_paused = true)]
async fn a_second_list_is_not_charged_on_top_of_the_first() {
    let (server, budget) = (Server::with(5), Budget::new(LIMIT, "no room".into()));
    let cache = server.cache(&budget);
    server.until(|| cache.is_current()).await;
    server.send("ERROR", r#"{"code": 410, "status": "Failure", "message": "expired"}"#).await;
    server.until(|| server.lists.load(Relaxed) == 2 && (cache.is_current() || is_refused(&cache))).await;
    assert_eq!((cache.is_current(), cache.len()), (true, 5));
}

#[tokio::test(start_paused = true)]
async fn other_tasks_run_between_large_objects_however_many_caches_are_busy() {
    let (server, budget) = (Server::with(5), Budget::new(usize::MAX, String::new()));
    let caches = Vec::from_iter((0..8).map(|_| server.cache(&budget)));
    let taken_in = || -> usize {
        let count = |state: MutexGuard<CacheState<Blob>>| state.contents.all().len() + state.relisting.all().len();
        caches.iter().map(|cache| count(lock(&cache.state))).sum()
    };
    while taken_in() < 40 {
        let before = taken_in();
        tokio::time::advance(std::time::Duration::from_millis(1)).await;
        assert!(taken_in() - before <= 1);
    }
}
