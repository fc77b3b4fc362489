//! Lists and watches within a budget. kube's watcher cannot: it holds a whole page, several times over, before it
//! gives out the first object.

use std::{convert::Infallible, io, pin::Pin, sync::Arc, time::Duration};

use futures::{AsyncBufRead, AsyncBufReadExt};
use kube::{
    api::{ListParams, WatchParams},
    core::{ListMeta, Request, request},
    runtime::watcher::Event,
};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::{
    sync::SemaphorePermit,
    time::{Instant, sleep_until, timeout},
};

use super::{
    budget::{Budget, Charge},
    raw::Raw,
    sink::{Failure, PAGE_DEADLINE, PAGE_SIZE, Sink, WATCH_SECONDS},
    splitter::Splitter,
};
use crate::{
    cluster::{client::Cluster, error::ErrorKind, resource_ref::ResourceRef},
    text::causes,
};

/// An idle connection, with its TLS state and its tasks.
const CONNECTION_BYTES: usize = 64 << 10;
/// hyper's buffer grows up to this with the messages that it carries, and stays so.
const MOST_BUFFER_BYTES: usize = 400 << 10;
const PROMPT_ANSWER: Duration = Duration::from_secs(2);
/// A server or a proxy may close every watch at once.
const ONE_WATCH_EVERY: Duration = Duration::from_secs(1);
const SILENCE: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 5);

pub struct BudgetedWatch<'a> {
    pub cluster: &'a Cluster,
    pub target: &'a ResourceRef,
    pub budget: &'a Arc<Budget>,
    pub sink: &'a mut dyn Sink,
}

impl<'a> BudgetedWatch<'a> {
    pub async fn until_error(mut self) -> Failure {
        match self.list().await {
            Ok(version) => ("watch", self.watch(version).await.unwrap_err()),
            Err(cause) => ("list", cause),
        }
    }

    /// Gives the version to watch from.
    async fn list(&mut self) -> Result<String, ErrorKind> {
        #[derive(Deserialize)]
        struct Page {
            metadata: ListMeta,
        }
        let (label_selector, field_selector) = (self.target.labels.clone(), self.target.fields.clone());
        let mut params = ListParams { label_selector, field_selector, ..ListParams::default().limit(PAGE_SIZE) };
        self.sink.event(Event::Init)?;
        loop {
            let request = Request::new(self.target.collection_path()).list(&params);
            let (_permit, mut answer) = self.open_list(request).await?;
            let read_page = async {
                while let Some(item) = answer.next_object().await? {
                    self.sink.event(Event::InitApply(parse(&item)?))?;
                }
                parse::<Page>(answer.splitter.rest())
            };
            let page = timeout(PAGE_DEADLINE, read_page).await.map_err(|_| ErrorKind::timeout(PAGE_DEADLINE))??;
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                let version = required_version(page.metadata.resource_version)?;
                return self.sink.event(Event::InitDone).map(|()| version);
            }
        }
    }

    /// The API server's work begins with the request, so that waits for its turn too. But an API that does not answer
    /// must hold up no other list.
    async fn open_list(
        &mut self,
        request: Result<http::Request<Vec<u8>>, request::Error>,
    ) -> Result<(Option<SemaphorePermit<'a>>, Answer), ErrorKind> {
        let lists = &self.budget.lists;
        let (permit, mut opening) =
            (lists.acquire().await.ok(), std::pin::pin!(self.open(request, Splitter::of_items())));
        if let Ok(answer) = timeout(PROMPT_ANSWER, &mut opening).await {
            return Ok((permit, answer?));
        }
        drop(permit);
        let answer = opening.await?;
        Ok((lists.acquire().await.ok(), answer))
    }

    async fn watch(&mut self, mut version: String) -> Result<Infallible, ErrorKind> {
        #[derive(Deserialize)]
        struct WatchEvent<'a> {
            r#type: &'a str,
            object: &'a RawValue,
        }
        let (label_selector, field_selector) = (self.target.labels.clone(), self.target.fields.clone());
        let params = WatchParams { label_selector, field_selector, ..WatchParams::default().timeout(WATCH_SECONDS) };
        loop {
            let request = Request::new(self.target.collection_path()).watch(&params, &version);
            let next_watch = Instant::now() + ONE_WATCH_EVERY;
            let mut answer = self.open(request, Splitter::of_events()).await?;
            while let Some(event) = timeout(SILENCE, answer.next_object()).await.unwrap_or(Ok(None))? {
                let WatchEvent { r#type, object } = parse(&event)?;
                if r#type == "ERROR" {
                    return Err(ErrorKind::Refused(parse(object.get().as_bytes())?));
                }
                let object: Raw = parse(object.get().as_bytes())?;
                version = required_version(object.metadata.resource_version.clone())?;
                match r#type {
                    "ADDED" | "MODIFIED" => self.sink.event(Event::Apply(object))?,
                    "DELETED" => self.sink.event(Event::Delete(object))?,
                    _ => {}
                }
            }
            drop(answer);
            sleep_until(next_watch).await;
        }
    }

    async fn open(
        &mut self,
        request: Result<http::Request<Vec<u8>>, request::Error>,
        splitter: Splitter,
    ) -> Result<Answer, ErrorKind> {
        let request = request.map_err(|error| ErrorKind::refused(400, "BadRequest", &error.to_string()))?;
        let mut charge = Charge::new(self.budget);
        charge.set(CONNECTION_BYTES);
        charge.check()?;
        let body = timeout(PAGE_DEADLINE, self.cluster.client().request_stream(request))
            .await
            .map_err(|_| ErrorKind::timeout(PAGE_DEADLINE))??;
        Ok(Answer { body: Box::pin(body), splitter, budget: self.budget.clone(), charge, buffer_bytes: 0 })
    }
}

/// The body of a response, which is charged for as it arrives.
struct Answer {
    body: Pin<Box<dyn AsyncBufRead + Send>>,
    splitter: Splitter,
    budget: Arc<Budget>,
    charge: Charge,
    buffer_bytes: usize,
}

impl Answer {
    async fn next_object(&mut self) -> Result<Option<Vec<u8>>, ErrorKind> {
        loop {
            let bytes = match self.body.fill_buf().await {
                Ok([]) => return Ok(None),
                Ok(bytes) => bytes,
                // Proxies end idle watches so. A list that ends so is not JSON, and fails for that.
                Err(error) if matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::TimedOut) => {
                    return Ok(None);
                }
                Err(error) => return Err(ErrorKind::Unreachable(causes(&error))),
            };
            self.buffer_bytes = self.buffer_bytes.max(bytes.len()).min(MOST_BUFFER_BYTES);
            let (taken, object) = self.splitter.feed(bytes);
            self.body.consume_unpin(taken);
            let object_bytes = object.as_ref().map_or(0, Vec::len);
            let connection_bytes = CONNECTION_BYTES + self.buffer_bytes;
            self.charge.set(connection_bytes + self.splitter.held_bytes() + object_bytes);
            self.charge.check()?;
            self.budget.pace(taken + object_bytes).await;
            if object.is_some() {
                // From here the cache pays for it.
                self.charge.set(connection_bytes + self.splitter.held_bytes());
                return Ok(object);
            }
        }
    }
}

fn parse<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, ErrorKind> {
    serde_json::from_slice(json).map_err(|error| ErrorKind::Unreadable(error.to_string()))
}

fn required_version(version: Option<String>) -> Result<String, ErrorKind> {
    version
        .filter(|version| !version.is_empty())
        .ok_or_else(|| ErrorKind::Unreadable("it has no resourceVersion".into()))
}
