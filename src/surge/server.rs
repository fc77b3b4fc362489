//! The webhook's HTTPS server. A caller without the secret path is answered before its body is read.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{StreamExt, channel::mpsc};
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use tokio::{
    net::TcpListener,
    sync::oneshot,
    time::{Instant, timeout_at},
};

use super::{
    answer::EvictionAnswer,
    examine::examine,
    registration::{PROBE, probe_answer},
    replica::SurgeReplica,
    review::{self, EvictionRequest, EvictionReview},
};
use crate::{
    cluster::cache::lock,
    http::server::{self, Handler},
};

const MAX_REVIEW_BYTES: usize = 1 << 20;
/// Of the registration's 2 s.
const ANSWER_WITHIN: Duration = Duration::from_millis(1500);
const EXAMINED_AT_ONCE: usize = 8;
/// Longer than any drainer waits before it asks again.
const LATE_ANSWER_KEPT_FOR: Duration = Duration::from_secs(30);

type Examination = (EvictionRequest, oneshot::Sender<EvictionAnswer>);

struct EvictionHandler {
    replica: Arc<SurgeReplica>,
    examinations: mpsc::UnboundedSender<Examination>,
    /// When the API server last served a whole examination.
    last_examined: Mutex<Option<Instant>>,
    /// By namespace and name: answers that hold nothing, and came after their caller was told to ask again.
    late_answers: Mutex<HashMap<(String, String), (Instant, EvictionAnswer)>>,
}

/// Serves until `stop`, and then finishes the calls that it has begun.
pub async fn serve(listener: TcpListener, replica: Arc<SurgeReplica>, stop: impl Future<Output = ()>) {
    let (examinations, queue) = mpsc::unbounded();
    let identity = replica.identity.clone();
    let handler = Arc::new(EvictionHandler {
        replica,
        examinations,
        last_examined: Mutex::default(),
        late_answers: Mutex::default(),
    });
    tokio::select! {
        () = server::serve(listener, identity, Arc::new(handler.clone()), stop) => {}
        () = queue.for_each_concurrent(EXAMINED_AT_ONCE, |examination| handler.examine(examination)) => {}
    }
}

impl EvictionHandler {
    async fn examine(&self, (eviction, mut caller): Examination) {
        // A caller that was let through has closed its end. One that was told to ask again is still owed a surge.
        let answer = tokio::select! {
            biased;
            () = caller.closed() => return,
            answer = examine(&self.replica, &eviction) => answer,
        };
        if !matches!(answer, EvictionAnswer::Failed(_)) {
            *lock(&self.last_examined) = Some(Instant::now());
        }
        let _ = caller.send(answer);
    }

    async fn answer(self: &Arc<Self>, eviction: &EvictionRequest, began: Instant) -> EvictionAnswer {
        let (replica, key) = (&self.replica, (eviction.namespace.clone(), eviction.name.clone()));
        if eviction.is_exempt(&replica.namespace) {
            return EvictionAnswer::Allowed;
        }
        let late = lock(&self.late_answers).remove(&key).filter(|(at, _)| at.elapsed() < LATE_ANSWER_KEPT_FOR);
        if let Some(answer) = replica.answer_from_summaries(&key.0, &key.1).or(late.map(|(_, answer)| answer)) {
            if !matches!(answer, EvictionAnswer::Held(_)) {
                replica.note_leaving(&key.0, &key.1);
            }
            return answer;
        }
        let (caller, mut examined) = oneshot::channel();
        let _ = self.examinations.unbounded_send((eviction.clone(), caller));
        if let Ok(Ok(answer)) = timeout_at(began + ANSWER_WITHIN, &mut examined).await {
            return answer;
        }
        if lock(&self.last_examined).is_none_or(|at| at < began) {
            return EvictionAnswer::Failed(
                "Keelson could not read this pod's Deployment in time, and does not surge it".into(),
            );
        }
        // The API server does answer, so this is only the queue of a drainer that evicts all its pods at once.
        let handler = self.clone();
        tokio::spawn(async move {
            let answer = timeout_at(began + handler.replica.timeout, examined).await;
            if let Ok(Ok(answer)) = answer
                && !matches!(answer, EvictionAnswer::Held(_))
            {
                let mut late_answers = lock(&handler.late_answers);
                late_answers.retain(|_, (at, _)| at.elapsed() < LATE_ANSWER_KEPT_FOR);
                late_answers.insert(key, (Instant::now(), answer));
            }
        });
        EvictionAnswer::Held("Keelson is still checking whether this pod needs a replacement first; ask again".into())
    }
}

impl Handler for Arc<EvictionHandler> {
    async fn respond(&self, request: Request<Incoming>) -> Response<Full<Bytes>> {
        let (began, (head, body)) = (Instant::now(), request.into_parts());
        let refusal = |status, why: &str| server::response(status, "text/plain", why.into());
        let token = head.uri.path().rsplit('/').next().unwrap_or_default();
        if head.method != Method::POST || !self.replica.identity.accepts(token) {
            return refusal(StatusCode::NOT_FOUND, "not found");
        }
        let Ok(Ok(body)) = timeout_at(began + ANSWER_WITHIN, Limited::new(body, MAX_REVIEW_BYTES).collect()).await
        else {
            return refusal(
                StatusCode::PAYLOAD_TOO_LARGE,
                "the review is larger than the limit of 1 MiB, or did not arrive",
            );
        };
        let Ok(EvictionReview { request }) = serde_json::from_slice(&body.to_bytes()) else {
            return refusal(StatusCode::BAD_REQUEST, "this is not the AdmissionReview of an eviction");
        };
        let answer = match request.name == PROBE {
            true => EvictionAnswer::Held(probe_answer(token)),
            false => {
                let answer = self.answer(&request, began).await;
                self.replica.metrics.count_review(&answer);
                answer
            }
        };
        server::response(StatusCode::OK, "application/json", review::response(&request.uid, &answer).to_string())
    }
}
