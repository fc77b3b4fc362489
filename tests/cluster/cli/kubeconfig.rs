//! Kubeconfigs that kubectl accepts, and the credentials in them.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use keelson_testbed::{process::output_of, tls::TlsListener, world::CommandOutput};
use rustls::{
    DigitallySignedStruct, DistinguishedName, Error, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime},
    server::danger::{ClientCertVerified, ClientCertVerifier},
};
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

pub fn read(path: &Path) -> Value {
    serde_saphyr::from_str(&fs::read_to_string(path).unwrap()).unwrap()
}

pub fn cluster_of(kubeconfig: &Path) -> Value {
    read(kubeconfig)["clusters"][0]["cluster"].take()
}

pub fn user_of(kubeconfig: &Path) -> Value {
    read(kubeconfig)["users"][0]["user"].take()
}

pub fn write(world: &World, cluster: &Value, user: &Value) -> PathBuf {
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "a",
        "clusters": [{"name": "a", "cluster": cluster}], "users": [{"name": "a", "user": user}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
    });
    let path = world.folder().join(format!("{}.kubeconfig", fastrand::u64(..)));
    fs::write(&path, serde_saphyr::to_string(&config).unwrap()).unwrap();
    path
}

/// Runs a command that makes several calls, with these variables and no others.
pub async fn status(kubeconfig: &Path, variables: &[(&str, &str)]) -> CommandOutput {
    let mut command = tokio::process::Command::new(KEELSON);
    command.env_clear().env("KUBECONFIG", kubeconfig).envs(variables.iter().copied()).arg("status");
    command.stdin(std::process::Stdio::null()).kill_on_drop(true).output().await.unwrap().into()
}

pub async fn assert_works(kubeconfig: &Path, variables: &[(&str, &str)]) {
    let ran = status(kubeconfig, variables).await;
    assert_eq!(ran.code, 0, "{ran:?}");
}

async fn admin() -> (World, Value, Value) {
    let world = world(0).await;
    let kubeconfig = world.plane().kubeconfig();
    (world, cluster_of(&kubeconfig), user_of(&kubeconfig))
}

/// A user whose plugin prints these statuses in turn, and then the last again. The closure counts its runs.
fn plugin(world: &World, statuses: &[Value]) -> (Value, impl Fn() -> usize + use<>) {
    let runs = world.folder().join(format!("runs-{}", fastrand::u64(..)));
    let script =
        r#"echo >> "$RUNS"; while read -r _; do OUT=$1; [ $# = 1 ] || shift; done < "$RUNS"; printf %s "$OUT""#;
    let version = "client.authentication.k8s.io/v1";
    let outputs = statuses.iter().map(|it| json!({"apiVersion": version, "kind": "ExecCredential", "status": it}));
    let args =
        Vec::from_iter(["-c", script, "sh"].map(String::from).into_iter().chain(outputs.map(|it| it.to_string())));
    let exec = json!({
        "apiVersion": version, "command": "/bin/sh", "args": args, "interactiveMode": "IfAvailable",
        "env": [{"name": "RUNS", "value": runs}],
    });
    (json!({"exec": exec}), move || fs::read(&runs).unwrap().len())
}

#[tokio::test]
async fn what_kubectl_accepts_is_accepted() {
    let (world, cluster, user) = admin().await;
    let file = |name: &str, text: &str| {
        fs::write(world.folder().join(name), text).unwrap();
        world.folder().join(name)
    };
    let list = |first: PathBuf| PathBuf::from(format!("{}:{}", first.display(), world.plane().kubeconfig().display()));
    file("token", &format!("{}\n", text(&user["token"])));
    let blanks = json!({"proxy-url": "", "tls-server-name": "", "certificate-authority-data": ""});
    let no_certificate = json!({"client-certificate": "", "client-key": "", "tokenFile": "", "as": "", "username": ""});
    let front = Proxy::start(&world, &world.plane().kubeconfig()).await;
    let bare = text(&cluster_of(&front.kubeconfig)["server"]).replace("http://", "");
    let once = fs::read_to_string(write(&world, &cluster, &json!({"token": "old"}))).unwrap();
    let line = once.lines().find(|line| line.ends_with("token: old")).unwrap();
    let twice = once.replace(line, &format!("{line}\n{}", line.replace("old", &user["token"].to_string())));
    for kubeconfig in [
        file("repeated", &format!("current-context: gone\n{twice}")),
        list(world.folder().join("gone")),
        list(file("unset", "apiVersion: v1\nkind: Config\ncurrent-context: \"\"\nclusters: null\n")),
        write(&world, &cluster, &json!({"tokenFile": "token"})),
        write(&world, &cluster, &json!({"tokenFile": "token", "token": "old"})),
        write(&world, &merged(blanks, cluster.clone()), &merged(no_certificate, user.clone())),
        write(&world, &json!({"server": cluster["server"], "insecure-skip-tls-verify": true}), &user),
        write(&world, &json!({"server": bare}), &json!({})),
    ] {
        let mut kubectl = world.plane().kubectl_command();
        kubectl.env("KUBECONFIG", &kubeconfig).args(["get", "--raw=/api/v1/namespaces/default"]);
        tokio::task::spawn_blocking(move || output_of(&mut kubectl)).await.unwrap().unwrap();
        assert_works(&kubeconfig, &[]).await;
    }
    let ran = status(&world.folder().join("gone"), &[]).await;
    assert_says(&ran.stderr, &["no usable kubeconfig: there is no file", "gone"]);
}

#[tokio::test]
async fn plain_http_gets_no_credentials_and_runs_no_plugin_as_with_kubectl() {
    let (world, tcp) = (world(0).await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let (url, heard) = (format!("http://{}", tcp.local_addr().unwrap()), Arc::<Mutex<Vec<http::HeaderMap>>>::default());
    let seen = heard.clone();
    let answer = async move |headers: http::HeaderMap| {
        seen.lock().unwrap().push(headers);
        http::StatusCode::FORBIDDEN
    };
    tokio::spawn(axum::serve(tcp, axum::Router::new().fallback(answer)).into_future());
    let assert_heard = |token: Option<&str>| {
        let requests = std::mem::take(&mut *heard.lock().unwrap());
        assert!(!requests.is_empty());
        for headers in requests {
            assert_eq!(headers.get("authorization").map(|value| value.to_str().unwrap()), token);
            assert_eq!(headers["impersonate-user"], "viewer");
        }
    };
    let with_token = json!({"token": "s3cret", "as": "viewer"});
    // If it ran, it would fail before any request.
    let exec =
        json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "/bin/false", "interactiveMode": "Never"});
    for server in ["http://cluster.invalid", url.as_str()] {
        for user in [&with_token, &json!({"exec": exec, "as": "viewer"})] {
            let kubeconfig = write(&world, &json!({"server": server, "proxy-url": url}), user);
            let mut kubectl = world.plane().kubectl_command();
            kubectl.env("KUBECONFIG", &kubeconfig).args(["get", "--raw=/api"]);
            tokio::task::spawn_blocking(move || output_of(&mut kubectl)).await.unwrap().unwrap_err();
            assert_heard(None);
            status(&kubeconfig, &[]).await;
            assert_heard(None);
        }
    }
    status(&write(&world, &json!({"server": "http://cluster.invalid"}), &with_token), &[("HTTP_PROXY", &url)]).await;
    assert_heard(None);
    status(&write(&world, &json!({"server": url}), &with_token), &[]).await;
    assert_heard(Some("Bearer s3cret"));
}

#[tokio::test]
async fn a_server_that_another_authority_signed_is_refused() {
    let (world, cluster, user) = admin().await;
    let other = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap().cert.pem();
    let wrong = json!({"server": cluster["server"], "certificate-authority-data": BASE64_STANDARD.encode(other)});
    for cluster in [wrong, merged(cluster, json!({"tls-server-name": "other.example"}))] {
        assert_says(&status(&write(&world, &cluster, &user), &[]).await.stderr, &["invalid peer certificate"]);
    }
}

#[tokio::test]
async fn a_plugin_runs_once_and_again_when_its_token_expires_or_is_refused() {
    let (world, cluster, admin) = admin().await;
    let good = json!({"token": admin["token"], "expirationTimestamp": "2999-01-01T00:00:00Z"});
    let expired = json!({"token": "old", "expirationTimestamp": "2020-01-01T00:00:00Z"});
    for statuses in [vec![admin.clone()], vec![good.clone()], vec![expired, good.clone()]] {
        let (user, runs) = plugin(&world, &statuses);
        assert_works(&write(&world, &cluster, &user), &[]).await;
        assert_eq!(runs(), statuses.len());
    }
    let (user, runs) = plugin(&world, &[json!({"token": "revoked"}), good]);
    let operator = world.spawn_operator("bundle", &write(&world, &cluster, &user), &[]);
    operator.process.logged("leading").await;
    assert_eq!(runs(), 2);
}

#[tokio::test]
async fn a_plugin_that_fails_is_named_and_its_output_is_not_quoted() {
    let (world, cluster, _) = admin().await;
    for (exec, says) in [
        (json!({"command": world.folder().join("absent"), "installHint": "Install it so."}), "Install it so."),
        (json!({"command": "/bin/sh", "args": ["-c", "echo s3cret; exit 3"]}), "/bin/sh failed (exit status: 3)"),
        (json!({"command": "/bin/sh", "args": ["-c", "echo s3cret"]}), "printed no ExecCredential"),
    ] {
        let ran = status(&write(&world, &cluster, &json!({"exec": exec})), &[]).await;
        assert!(ran.code == 2 && ran.stderr.contains(says) && !ran.stderr.contains("s3cret"), "{ran:?}");
    }
}

#[tokio::test]
async fn an_expired_oidc_token_is_refreshed_once_and_stored() {
    let (world, cluster, admin) = admin().await;
    let (tcp, folder) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), world.folder().join("issuer"));
    fs::create_dir(&folder).unwrap();
    let issuer = format!("https://{}", tcp.local_addr().unwrap());
    let grants = Arc::<Mutex<Vec<String>>>::default();
    let metadata = json!({"token_endpoint": format!("{issuer}/token")}).to_string();
    let (seen, tokens) = (grants.clone(), json!({"id_token": admin["token"], "refresh_token": "second"}).to_string());
    let answer = async move |uri: http::Uri, form: String| match uri.path() {
        "/.well-known/openid-configuration" => (http::StatusCode::OK, metadata),
        // A public client has no secret, and names itself in the form.
        "/token" if form.contains("client_id=cli") => {
            seen.lock().unwrap().push(form);
            (http::StatusCode::OK, tokens)
        }
        _ => (http::StatusCode::UNAUTHORIZED, String::new()),
    };
    tokio::spawn(axum::serve(TlsListener::new(tcp, &folder, &[]), axum::Router::new().fallback(answer)).into_future());

    let config = json!({
        "idp-issuer-url": issuer, "idp-certificate-authority": folder.join("ca.crt"), "client-id": "cli",
        "id-token": format!("e30.{}.x", BASE64_URL_SAFE_NO_PAD.encode(r#"{"exp":1}"#)), "refresh-token": "first",
    });
    let kubeconfig = write(&world, &cluster, &json!({"auth-provider": {"name": "oidc", "config": config}}));
    assert_works(&kubeconfig, &[]).await;
    assert_works(&kubeconfig, &[]).await;
    assert_eq!(*grants.lock().unwrap(), ["grant_type=refresh_token&refresh_token=first&client_id=cli"]);
    assert_eq!(user_of(&kubeconfig)["auth-provider"]["config"]["refresh-token"], "second");
}

/// Lets in whoever shows this certificate. rustls cannot check the signature of a v1 one.
#[derive(Debug)]
struct Only(Vec<u8>);

type Signed = Result<HandshakeSignatureValid, Error>;

impl ClientCertVerifier for Only {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        own: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        (**own == *self.0).then(ClientCertVerified::assertion).ok_or(Error::NoCertificatesPresented)
    }

    fn verify_tls12_signature(&self, _: &[u8], _: &CertificateDer, _: &DigitallySignedStruct) -> Signed {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(&self, _: &[u8], _: &CertificateDer, _: &DigitallySignedStruct) -> Signed {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ECDSA_NISTP256_SHA256, SignatureScheme::ECDSA_NISTP384_SHA384]
    }
}

#[tokio::test]
async fn a_version_1_client_certificate_is_presented_from_the_kubeconfig_or_a_plugin() {
    let world = world(0).await;
    let [server, client] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap());
    let mut old = client.cert.der().to_vec();
    let version = old.windows(5).position(|bytes| bytes == [0xa0, 3, 2, 1, 2]).unwrap() + 4;
    old[version] = 0;
    let pem = format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", BASE64_STANDARD.encode(&old));

    let front = Proxy::start(&world, &world.plane().kubeconfig()).await;
    let upstream = text(&cluster_of(&front.kubeconfig)["server"]).replace("http://", "");
    #[expect(deprecated, reason = "rustls deprecates every way to choose ring, which kube uses too")]
    let tls = rustls::ServerConfig::builder().with_client_cert_verifier(Arc::new(Only(old)));
    let key = PrivateKeyDer::Pkcs8(server.signing_key.serialize_der().into());
    let tls =
        tokio_rustls::TlsAcceptor::from(Arc::new(tls.with_single_cert(vec![server.cert.der().clone()], key).unwrap()));
    let tcp = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let cluster = json!({
        "server": format!("https://{}", tcp.local_addr().unwrap()),
        "certificate-authority-data": BASE64_STANDARD.encode(server.cert.pem()),
    });
    tokio::spawn(async move {
        while let Ok((near, _)) = tcp.accept().await {
            let (near, far) = (tls.accept(near), TcpStream::connect(upstream.clone()));
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near.await?, &mut far.await?).await });
        }
    });

    // `openssl ecparam -genkey` writes the curve before the key.
    let curve = "-----BEGIN EC PARAMETERS-----\nBggqhkjOPQMBBw==\n-----END EC PARAMETERS-----\n";
    let key = format!("{curve}{}", client.signing_key.serialize_pem());
    let inline = json!({"client-certificate-data": BASE64_STANDARD.encode(&pem), "client-key-data": BASE64_STANDARD.encode(&key)});
    let expired = json!({
        "clientCertificateData": server.cert.pem(), "clientKeyData": server.signing_key.serialize_pem(),
        "expirationTimestamp": "2020-01-01T00:00:00Z",
    });
    let (renewed, runs) = plugin(&world, &[expired, json!({"clientCertificateData": pem, "clientKeyData": key})]);
    for user in [inline, renewed] {
        assert_works(&write(&world, &cluster, &user), &[]).await;
    }
    assert_eq!(runs(), 2);
    assert_ne!(status(&write(&world, &cluster, &json!({})), &[]).await.code, 0);
}
