//! The `oidc` auth-provider. kube's own takes no proxy and no issuer's authority, and loses a rotated refresh token.

use std::{
    collections::HashMap,
    fs,
    io::{self, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, fchown},
    path::{Path, PathBuf},
    time::Duration,
};

use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use http::{
    Request,
    header::{AUTHORIZATION, CONTENT_TYPE},
};
use jiff::Timestamp;
use serde_json::Value;

use super::{
    error::{KubeconfigError, SignInError},
    kubeconfig::load_authorities,
};
use crate::http::{
    client::{Http, Limits, Origin, Reply, escape, form},
    proxy::Proxies,
    trust::Authorities,
};

const LIMITS: Limits = Limits { time: Duration::from_secs(30), bytes: 1 << 20 };
/// As in client-go.
const RENEW_EARLY: Duration = Duration::from_secs(10);

pub struct Oidc {
    settings: HashMap<String, String>,
    authorities: Option<Authorities>,
    file: Option<PathBuf>,
}

impl Oidc {
    pub fn new(mut settings: HashMap<String, String>, file: Option<PathBuf>) -> Result<Self, KubeconfigError> {
        settings.retain(|_, value| !value.is_empty());
        let [data, path] = ["idp-certificate-authority-data", "idp-certificate-authority"]
            .map(|key| settings.get(key).map(String::as_str));
        let authorities = load_authorities("idp-certificate-authority", data, path)?;
        Ok(Self { settings, authorities, file })
    }

    fn setting(&self, key: &'static str) -> Result<&str, SignInError> {
        self.settings.get(key).map(String::as_str).ok_or(SignInError::OidcSetting(key))
    }

    /// An ID token, and when to ask for the next.
    pub async fn token(&mut self) -> Result<(String, Option<Timestamp>), SignInError> {
        let is_good = |token: &str| renew_at(token).is_none_or(|time| Timestamp::now() < time);
        if !self.setting("id-token").is_ok_and(is_good) {
            let answer = self.refresh().await?.json();
            let mut changes = Vec::new();
            for (key, field) in [("id-token", "id_token"), ("refresh-token", "refresh_token")] {
                let Some(new) = answer[field].as_str().filter(|new| !new.is_empty()) else { continue };
                changes.extend(self.settings.insert(key.into(), new.into()).map(|old| (key, old, new.to_owned())));
            }
            // Many issuers take a refresh token only once, so kubectl needs the new one.
            if let Some(Err(error)) = self.file.as_deref().map(|file| store(file, &changes)) {
                let _ = writeln!(io::stderr(), "warning: the renewed OIDC tokens are not in the kubeconfig: {error}");
            }
        }
        let token = self.setting("id-token")?;
        Ok((token.into(), renew_at(token)))
    }

    async fn refresh(&self) -> Result<Reply, SignInError> {
        let (client, issuer) = (self.setting("client-id")?, self.setting("idp-issuer-url")?);
        let grant = [("grant_type", "refresh_token"), ("refresh_token", self.setting("refresh-token")?)];
        let check = |url: &str| Origin::of(url).filter(Origin::is_private).ok_or(SignInError::OidcUrl);
        let http = Http::new(self.authorities.clone(), None, Proxies::from_environment());

        check(issuer)?;
        let discovery = Request::get(format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/')));
        let reply = http.send(discovery, Vec::new(), LIMITS).await?;
        let metadata = reply.json();
        let endpoint = metadata["token_endpoint"].as_str();
        let endpoint = endpoint.ok_or(SignInError::OidcAnswer(reply.status, "token endpoint"))?;
        check(endpoint)?;

        // Issuers differ in where they want the client's name, so Go's oauth2 tries the header and then the form.
        let post = || Request::post(endpoint).header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        let secret = self.setting("client-secret").ok();
        let pair = BASE64_STANDARD.encode(format!("{}:{}", escape(client), escape(secret.unwrap_or_default())));
        let in_header = post().header(AUTHORIZATION, format!("Basic {pair}"));
        let mut reply = http.send(in_header, form(&grant).into(), LIMITS).await?;
        if !reply.is_success() {
            let mut fields = [&grant[..], &[("client_id", client)]].concat();
            fields.extend(secret.map(|secret| ("client_secret", secret)));
            reply = http.send(post(), form(&fields).into(), LIMITS).await?;
        }
        match reply.is_success() && reply.json()["id_token"].is_string() {
            true => Ok(reply),
            false => Err(SignInError::OidcAnswer(reply.status, "ID token")),
        }
    }
}

fn renew_at(token: &str) -> Option<Timestamp> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?.trim_end_matches('=')).ok()?;
    let expires = serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_f64()?;
    Timestamp::from_second(expires as i64).ok()?.checked_sub(RENEW_EARLY).ok()
}

/// A key, with its old value and its new one.
type Change = (&'static str, String, String);

/// The new text is written to kubectl's lock file, which then takes the kubeconfig's place.
fn store(file: &Path, changes: &[Change]) -> io::Result<()> {
    let file = fs::canonicalize(file)?;
    let lock = file.with_added_extension("lock");
    let mut new = fs::File::options().write(true).create_new(true).mode(0o600).open(&lock)?;
    let mut replace = || {
        let old = fs::metadata(&file)?;
        if old.permissions().readonly() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let text = changes.iter().try_fold(fs::read_to_string(&file)?, |text, change| with_change(&text, change));
        let text = text.ok_or_else(|| io::Error::other("the old ones were not found in it"))?;
        // Under sudo the new file is root's. Whoever may not give it away writes in place, as kubectl does.
        if fchown(&new, Some(old.uid()), Some(old.gid())).is_err() {
            return fs::write(&file, text).and_then(|()| fs::remove_file(&lock));
        }
        new.write_all(text.as_bytes())?;
        new.set_permissions(old.permissions())?;
        new.sync_all()?;
        fs::rename(&lock, &file)
    };
    replace().inspect_err(|_| drop(fs::remove_file(&lock)))
}

/// Changes the value alone, so that the file keeps its comments and its layout. The result is good in YAML and JSON.
fn with_change(text: &str, (key, old, new): &Change) -> Option<String> {
    let (mut changed, mut rest) = (String::new(), 0);
    for (start, _) in text.match_indices(old.as_str()) {
        let (before, after) = (&text[..start], &text[start + old.len()..]);
        let is_whole = after.chars().next().is_none_or(|next| next.is_whitespace() || "\"',}".contains(next));
        if is_whole && before.trim_end_matches([' ', ':', '"', '\'']).ends_with(key) {
            let quote = usize::from(before.ends_with(['"', '\'']) && after.starts_with(['"', '\'']));
            changed += text.get(rest..start - quote)?;
            changed += &Value::from(new.as_str()).to_string();
            rest = start + old.len() + quote;
        }
    }
    (rest > 0).then(|| changed + &text[rest..])
}

#[test]
fn only_the_value_under_its_key_is_changed() {
    let change = |text| with_change(text, &("id-token", "a".into(), "b: #".into()));
    assert_eq!(change("# a\nname: a\nid-token: a\n").unwrap(), "# a\nname: a\nid-token: \"b: #\"\n");
    assert_eq!(change(r#"{"id-token":"a","x":"a"}"#).unwrap(), r#"{"id-token":"b: #","x":"a"}"#);
    assert_eq!(change("id-token: 'a'").unwrap(), "id-token: \"b: #\"");
    assert_eq!(change("id-token: ab"), None);
}

#[test]
#[ignore = "needs root, to give a file away"]
fn the_kubeconfig_keeps_its_owner_and_its_group() {
    let file = std::env::temp_dir().join(format!("keelson-{}.kubeconfig", fastrand::u64(..)));
    fs::write(&file, "id-token: a").unwrap();
    std::os::unix::fs::chown(&file, Some(1234), Some(5678)).unwrap();
    store(&file, &[("id-token", "a".into(), "b".into())]).unwrap();
    let (text, stored) = (fs::read_to_string(&file).unwrap(), fs::metadata(&file).unwrap());
    fs::remove_file(&file).unwrap();
    assert_eq!((text.as_str(), stored.uid(), stored.gid()), ("id-token: \"b\"", 1234, 5678));
}
