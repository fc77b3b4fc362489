//! A stand-in for a machine's management controller, which speaks as much Redfish as a power cycle needs.

use std::{
    net::SocketAddr,
    path::Path,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use axum::response::{IntoResponse, Response};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures::future::BoxFuture;
use http::{HeaderMap, Method, StatusCode, Uri};
use serde_json::{Value, json};
use tokio::{net::TcpListener, task::JoinSet};

use crate::{api::text, tls::TlsListener, workloads::merged};

pub const USERNAME: &str = "bmc-user";
pub const PASSWORD: &str = "made-up-password";
pub const SYSTEM: &str = "/redfish/v1/Systems/System.Embedded.1";
pub const RESET: &str = "/redfish/v1/Systems/System.Embedded.1/Actions/Reset";

/// Switches the machine itself on or off.
pub type Switch = Arc<dyn Fn(bool) -> BoxFuture<'static, ()> + Send + Sync>;

#[derive(Default)]
pub struct BmcState {
    pub uuid: String,
    pub is_off: bool,
    /// It accepts resets, and does nothing.
    pub is_deaf: bool,
    /// How long a reset takes to land.
    pub delay: Duration,
    /// Merged into the system.
    pub system: Value,
    /// Answers in place of the usual ones: a path, how many times, and the status, `Location` and body.
    pub overrides: Vec<(&'static str, usize, u16, String, Value)>,
    /// The types of the resets that it accepted.
    pub resets: Vec<String>,
    pub calls: usize,
    pub refused_sign_ins: usize,
}

struct Shared {
    state: Mutex<BmcState>,
    switch: Switch,
    /// The power changes once at a time.
    switching: tokio::sync::Mutex<()>,
    landings: Mutex<JoinSet<()>>,
}

pub struct Bmc {
    pub url: String,
    shared: Arc<Shared>,
    _server: JoinSet<std::io::Result<()>>,
}

impl Bmc {
    /// With `tls`, it serves a certificate for its address, whose authority is `ca.crt` in that folder.
    pub async fn start(address: &str, tls: Option<&Path>, uuid: &str, switch: Switch) -> Self {
        let state = Mutex::new(BmcState { uuid: uuid.into(), system: json!({}), ..BmcState::default() });
        let shared = Arc::new(Shared { state, switch, switching: Default::default(), landings: Mutex::default() });
        let (listener, served) = (TcpListener::bind((address, 0)).await.unwrap(), shared.clone());
        let (bound, mut server): (SocketAddr, _) = (listener.local_addr().unwrap(), JoinSet::new());
        let answer = async move |method: Method, uri: Uri, headers: HeaderMap, body: String| {
            served.answer(&method, uri.path(), &headers, &body)
        };
        let routes = axum::Router::new().fallback(answer);
        match tls {
            Some(folder) => {
                server.spawn(axum::serve(TlsListener::new(listener, folder, &[address.into()]), routes).into_future())
            }
            None => server.spawn(axum::serve(listener, routes).into_future()),
        };
        Self { url: format!("http{}://{bound}", if tls.is_some() { "s" } else { "" }), shared, _server: server }
    }

    pub fn state(&self) -> MutexGuard<'_, BmcState> {
        self.shared.state.lock().unwrap()
    }

    pub fn resets(&self) -> Vec<String> {
        self.state().resets.clone()
    }

    /// As a late reset would, or a person at the button.
    pub async fn set_power(&self, is_on: bool) {
        self.shared.set_power(is_on).await;
    }
}

impl Drop for Bmc {
    fn drop(&mut self) {
        self.shared.landings.lock().unwrap().abort_all();
    }
}

impl Shared {
    /// It says Off only while nothing runs.
    async fn set_power(&self, is_on: bool) {
        let _switching = self.switching.lock().await;
        if self.state.lock().unwrap().is_off != is_on {
            return;
        }
        self.state.lock().unwrap().is_off = false;
        (self.switch)(is_on).await;
        self.state.lock().unwrap().is_off = !is_on;
    }

    fn answer(self: &Arc<Self>, method: &Method, path: &str, headers: &HeaderMap, body: &str) -> Response {
        let mut state = self.state.lock().unwrap();
        state.calls += 1;
        let expected = format!("Basic {}", BASE64_STANDARD.encode(format!("{USERNAME}:{PASSWORD}")));
        if headers.get("authorization").is_none_or(|given| *given != expected) {
            state.refused_sign_ins += 1;
            return StatusCode::UNAUTHORIZED.into_response();
        }
        if let Some((_, left, code, location, body)) = state.overrides.iter_mut().find(|it| it.0 == path && it.1 > 0) {
            *left -= 1;
            return (StatusCode::from_u16(*code).unwrap(), [("location", location.clone())], body.to_string())
                .into_response();
        }
        let found = match (method.as_str(), path.trim_end_matches('/')) {
            ("GET", "/redfish/v1/Systems") => json!({"Members": [{"@odata.id": SYSTEM}]}),
            ("GET", SYSTEM) => {
                let (power, actions) =
                    (if state.is_off { "Off" } else { "On" }, json!({"#ComputerSystem.Reset": {"target": RESET}}));
                merged(json!({"UUID": state.uuid, "PowerState": power, "Actions": actions}), state.system.clone())
            }
            ("POST", RESET) => {
                let kind = text(&serde_json::from_str::<Value>(body).unwrap()["ResetType"]).to_owned();
                let (is_on, delay, shared) = (kind != "ForceOff", state.delay, self.clone());
                // As an iDRAC does.
                if is_on != state.is_off {
                    return StatusCode::CONFLICT.into_response();
                }
                state.resets.push(kind);
                if !state.is_deaf {
                    self.landings.lock().unwrap().spawn(async move {
                        tokio::time::sleep(delay).await;
                        shared.set_power(is_on).await;
                    });
                }
                return StatusCode::NO_CONTENT.into_response();
            }
            _ => return StatusCode::NOT_FOUND.into_response(),
        };
        found.to_string().into_response()
    }
}
