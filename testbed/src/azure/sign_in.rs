//! The sign-in service, and a stand-in for the instance metadata service.

use std::{collections::BTreeMap, time::Instant};

use serde_json::json;

use super::{Call, Cloud, Reply, TENANT, guid};

fn refusal(status: u16, error: &str, description: &str) -> Reply {
    let trace = guid();
    let description = format!("{description}\r\nTrace ID: {trace}\r\nTimestamp: {}", jiff::Timestamp::now());
    Reply::new(status, &json!({"error": error, "error_description": description, "trace_id": trace}))
}

impl Cloud {
    pub(super) fn sign_in(&mut self, call: &Call) -> Reply {
        let form: BTreeMap<_, _> = form_urlencoded::parse(call.body.as_bytes()).into_owned().collect();
        let field = |name: &str| form.get(name).map_or("", String::as_str);
        let life = self.token_life.as_secs();
        if call.path == "/metadata/identity/oauth2/token" {
            return match call.header("metadata") == Some("true") && call.query.contains_key("resource") {
                true => Reply::new(200, &json!({"access_token": self.give_token(), "expires_in": life.to_string()})),
                false => refusal(400, "invalid_request", "The metadata header or the resource is missing."),
            };
        }
        if call.path != format!("/{TENANT}/oauth2/v2.0/token") {
            return refusal(400, "invalid_request", "AADSTS90002: There is no such tenant.");
        }
        if field("grant_type") != "client_credentials"
            || !field("scope").ends_with("/.default")
            || field("client_id").is_empty()
        {
            return refusal(400, "invalid_request", "AADSTS900144: A parameter is missing.");
        }
        let is_federated = field("client_assertion_type") == "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";
        if field(if is_federated { "client_assertion" } else { "client_secret" }) != self.secret {
            return refusal(401, "invalid_client", "AADSTS7000222: The credential is wrong or has expired.");
        }
        Reply::new(200, &json!({"token_type": "Bearer", "access_token": self.give_token(), "expires_in": life}))
    }

    pub fn give_token(&mut self) -> String {
        let token = format!("token-{}", guid());
        self.tokens.insert(token.clone(), Instant::now() + self.token_life);
        token
    }

    pub(super) fn check_token(&self, call: &Call) -> Result<(), Reply> {
        match call.header("authorization").and_then(|header| self.tokens.get(header.strip_prefix("Bearer ")?)) {
            Some(expires) if Instant::now() < *expires => Ok(()),
            Some(_) => Err(Reply::error(401, "ExpiredAuthenticationToken", "The token has expired.")),
            None => Err(Reply::error(401, "InvalidAuthenticationToken", "The token is not known.")),
        }
    }
}
