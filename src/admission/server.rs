//! The webhook's HTTPS server. A caller without the secret path is answered before its body is read.

use std::{sync::Arc, time::Duration};

use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Body, Bytes, Incoming};
use keelson_api::values::parse_duration;
use serde_json::json;
use tokio::{
    net::TcpListener,
    time::{Instant, timeout_at},
};

use super::{
    chain::{self, ChainCall},
    registration::WebhookEntry,
    replica::AdmissionReplica,
    review::{AdmissionResponse, AdmissionReview, MAX_REVIEW_BYTES},
};
use crate::http::server::{self, Handler, LONGEST_CALL};

/// Of the API server's time, for the answer to get back.
const RESPONSE_MARGIN: Duration = Duration::from_millis(500);

/// Serves until `stop`, and then finishes the calls that it has begun.
pub async fn serve(listener: TcpListener, replica: Arc<AdmissionReplica>, stop: impl Future<Output = ()>) {
    server::serve(listener, replica.identity.clone(), replica, stop).await;
}

impl Handler for AdmissionReplica {
    async fn respond(&self, request: Request<Incoming>) -> Response<Full<Bytes>> {
        to_http(handle(self, request).await)
    }
}

#[derive(Debug, thiserror::Error)]
enum WebhookRequestError {
    #[error("not found")]
    UnknownPath,
    #[error("the review is larger than the limit of {} MiB, or did not arrive", MAX_REVIEW_BYTES >> 20)]
    TooLarge,
    #[error("this is not an AdmissionReview, or it nests deeper than the limit of 128")]
    NotAReview,
}

impl WebhookRequestError {
    fn status(&self) -> StatusCode {
        match self {
            Self::UnknownPath => StatusCode::NOT_FOUND,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::NotAReview => StatusCode::BAD_REQUEST,
        }
    }
}

fn to_http(answer: Result<AdmissionResponse, WebhookRequestError>) -> Response<Full<Bytes>> {
    let (status, kind, body) = match answer {
        Ok(response) => {
            let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
            (StatusCode::OK, "application/json", review.to_string())
        }
        Err(error) => (error.status(), "text/plain", error.to_string()),
    };
    server::response(status, kind, body)
}

async fn handle(
    replica: &AdmissionReplica,
    request: Request<Incoming>,
) -> Result<AdmissionResponse, WebhookRequestError> {
    let (head, body) = request.into_parts();
    // From the end, since a URL in front of it may have a path of its own.
    let [revision, entry, token, ..] = head.uri.path().rsplit('/').collect::<Vec<_>>()[..] else {
        return Err(WebhookRequestError::UnknownPath);
    };
    let is_api_server = head.method == Method::POST && replica.identity.accepts(token);
    let entry = [WebhookEntry::Closed, WebhookEntry::Open]
        .into_iter()
        .find(|known| known.name() == entry)
        .filter(|_| is_api_server)
        .ok_or(WebhookRequestError::UnknownPath)?;
    let time =
        head.uri.query().and_then(|query| parse_duration(query.strip_prefix("timeout=")?).ok()).unwrap_or(LONGEST_CALL);
    let deadline = Instant::now() + time.min(LONGEST_CALL).saturating_sub(RESPONSE_MARGIN);

    if body.size_hint().lower() > MAX_REVIEW_BYTES as u64 {
        return Err(WebhookRequestError::TooLarge);
    }
    let Ok(Ok(body)) = timeout_at(deadline, Limited::new(body, MAX_REVIEW_BYTES).collect()).await else {
        return Err(WebhookRequestError::TooLarge);
    };
    let review: AdmissionReview =
        serde_json::from_slice(&body.to_bytes()).map_err(|_| WebhookRequestError::NotAReview)?;
    Ok(chain::answer(replica, &ChainCall { entry, token, revision, deadline }, review).await)
}
