//! Reads the API server's answer to a call: its body, its warnings, or its refusal.

use std::sync::atomic::{AtomicUsize, Ordering};

use http::{Response, header::WARNING};
use http_body_util::BodyExt;
use kube::{client::Body, core::Status};

use super::error::ErrorKind;
use crate::text::causes;

/// The code of Keelson's own refusal to read more than a limit.
pub const TOO_LARGE: u16 = 413;

pub struct ApiAnswer<T> {
    pub body: T,
    /// Such as that of a deprecated field, or of Pod Security.
    pub warnings: Vec<String>,
}

/// It is read as it comes, since kube's own text holds a long list three times over.
pub(super) async fn read(
    response: Response<Body>,
    bytes_left: Option<&AtomicUsize>,
) -> Result<ApiAnswer<Vec<u8>>, ErrorKind> {
    let ((head, mut stream), mut body) = (response.into_parts(), Vec::new());
    while let Some(frame) = stream.frame().await {
        let data = frame.map_err(|error| ErrorKind::Unreachable(causes(&error)))?.into_data().unwrap_or_default();
        let spend = |left: usize| left.checked_sub(data.len());
        if bytes_left.is_some_and(|left| left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, spend).is_err()) {
            return Err(ErrorKind::refused(TOO_LARGE, "TooLarge", "there is more to read than the limit"));
        }
        body.extend_from_slice(&data);
    }
    if head.status.is_client_error() || head.status.is_server_error() {
        // A proxy, or a path that does not exist, answers with plain text.
        let plain = |_| ErrorKind::refused(head.status.as_u16(), "", String::from_utf8_lossy(&body).trim());
        return Err(serde_json::from_slice::<Box<Status>>(&body).map_or_else(plain, ErrorKind::Refused));
    }
    let warnings =
        head.headers.get_all(WARNING).iter().map(|value| warning_text(&String::from_utf8_lossy(value.as_bytes())));
    Ok(ApiAnswer { body, warnings: warnings.collect() })
}

/// A header reads `299 - "text"`, and its quoting is a subset of JSON's.
fn warning_text(header: &str) -> String {
    header.splitn(3, ' ').nth(2).and_then(|quoted| serde_json::from_str(quoted).ok()).unwrap_or_else(|| header.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_loses_its_code_and_its_quoting() {
        assert_eq!(warning_text(r#"299 - "would violate \"restricted\"""#), "would violate \"restricted\"");
        assert_eq!(warning_text("odd"), "odd");
    }
}
