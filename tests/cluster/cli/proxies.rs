//! The API server and other servers, behind a proxy.

use std::{
    io,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, Mutex},
};

use keelson_testbed::{
    process::{ProcessGroup, free_port},
    receiver::Receiver,
    tls::TlsListener,
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use super::kubeconfig::{assert_works, cluster_of, status, user_of, write};
use crate::support::*;

/// The proxy variables never apply to `127.0.0.1`. This spelling counts as a name, and resolves to it without DNS.
const NAME: &str = "127.1";

/// What clients have said to a proxy before it connected them.
type Heard = Arc<Mutex<Vec<String>>>;

fn take(heard: &Heard) -> String {
    std::mem::take(&mut *heard.lock().unwrap()).concat()
}

/// A proxy for HTTP and SOCKS5, which connects to loopback whatever the host.
fn serve(mut listener: impl axum::serve::Listener) -> Heard {
    let heard = Heard::default();
    let log = heard.clone();
    tokio::spawn(async move {
        loop {
            let (near, _) = listener.accept().await;
            tokio::spawn(relay(near, log.clone()));
        }
    });
    heard
}

async fn counted_bytes(near: &mut (impl AsyncRead + Unpin)) -> io::Result<String> {
    let mut bytes = vec![0; near.read_u8().await?.into()];
    near.read_exact(&mut bytes).await?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

async fn relay(mut near: impl AsyncRead + AsyncWrite + Unpin, heard: Heard) -> io::Result<()> {
    let mut head = String::from(char::from(near.read_u8().await?));
    let (port, answer): (u16, &[u8]) = if head == "\u{5}" {
        counted_bytes(&mut near).await?;
        near.write_all(&[5, 2]).await?;
        near.read_u8().await?;
        let (user, password) = (counted_bytes(&mut near).await?, counted_bytes(&mut near).await?);
        near.write_all(&[1, 0]).await?;
        near.read_u32().await?;
        head = format!("SOCKS {user}:{password} {}", counted_bytes(&mut near).await?);
        (near.read_u16().await?, &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])
    } else {
        while !head.ends_with("\r\n\r\n") {
            head.push(near.read_u8().await?.into());
        }
        let url: http::Uri = head.split(' ').nth(1).unwrap().parse().unwrap();
        (url.port_u16().unwrap(), if head.starts_with("CONNECT") { b"HTTP/1.1 200 OK\r\n\r\n" } else { b"" })
    };
    heard.lock().unwrap().push(head.clone());
    let mut far = TcpStream::connect(("127.0.0.1", port)).await?;
    if answer.is_empty() {
        far.write_all(head.as_bytes()).await?
    } else {
        near.write_all(answer).await?
    }
    tokio::io::copy_bidirectional(&mut near, &mut far).await.map(drop)
}

async fn listen() -> (TcpListener, String) {
    let tcp = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = tcp.local_addr().unwrap().to_string();
    (tcp, address)
}

/// The admin's kubeconfig, with the server under its name.
fn by_name(world: &World, settings: Value) -> PathBuf {
    let (cluster, user) = (cluster_of(&world.plane().kubeconfig()), user_of(&world.plane().kubeconfig()));
    let named = json!({"server": text(&cluster["server"]).replace("127.0.0.1", NAME), "tls-server-name": "localhost"});
    write(world, &merged(merged(cluster, named), settings), &user)
}

#[tokio::test]
async fn the_variables_and_proxy_url_choose_as_they_do_for_kubectl() {
    let (world, (tcp, address)) = (world(0).await, listen().await);
    let (heard, proxy) = (serve(tcp), format!("http://me:p%40ss@{address}"));
    let (named, fixed) = (by_name(&world, json!({})), by_name(&world, json!({"proxy-url": proxy})));
    for (kubeconfig, variables, is_proxied) in [
        (&named, vec![("HTTPS_PROXY", &*proxy)], true),
        (&named, vec![("https_proxy", &*proxy), ("NO_PROXY", "other.example")], true),
        (&named, vec![("HTTPS_PROXY", &*proxy), ("NO_PROXY", NAME)], false),
        (&named, vec![("HTTP_PROXY", &*proxy)], false),
        (&world.plane().kubeconfig(), vec![("HTTPS_PROXY", &*proxy)], false),
        (&fixed, vec![("NO_PROXY", "*")], true),
    ] {
        assert_works(kubeconfig, &variables).await;
        let heard = take(&heard);
        assert_eq!(!heard.is_empty(), is_proxied, "{variables:?}");
        assert!(!is_proxied || heard.starts_with("CONNECT 127.1:") && heard.contains("Basic bWU6cEBzcw=="), "{heard}");
    }
}

#[tokio::test]
async fn a_proxy_can_speak_socks5_or_tls() {
    let (world, (tcp, address)) = (world(0).await, listen().await);
    let heard = serve(tcp);
    assert_works(&by_name(&world, json!({"proxy-url": format!("socks5://me:pass@{address}")})), &[]).await;
    assert_says(&take(&heard), &["SOCKS me:pass 127.1"]);

    let ((tcp, address), folder) = (listen().await, world.folder().join("proxy"));
    std::fs::create_dir(&folder).unwrap();
    let heard = serve(TlsListener::new(tcp, &folder, &[]));
    let kubeconfig = by_name(&world, json!({"proxy-url": format!("https://me:s3cret@{address}")}));
    let untrusted = status(&kubeconfig, &[]).await.stderr;
    assert!(
        untrusted.contains(&format!("through the proxy {address}")) && !untrusted.contains("s3cret"),
        "{untrusted}"
    );
    assert_works(&kubeconfig, &[("SSL_CERT_FILE", folder.join("ca.crt").to_str().unwrap())]).await;
    assert_says(&take(&heard), &["CONNECT 127.1:"]);
}

#[tokio::test]
async fn a_notification_goes_through_the_proxy_and_waits_out_a_rate_limit() {
    let (world, (tcp, proxy), (slack, address)) = (world(2).await, listen().await, listen().await);
    let (heard, posts) = (serve(tcp), Heard::default());
    let log = posts.clone();
    // More refusals than a receiver that fails gets attempts.
    let answer = async move |body: String| {
        log.lock().unwrap().push(body);
        let code = if log.lock().unwrap().len() <= 4 { 429 } else { 200 };
        (http::StatusCode::from_u16(code).unwrap(), [("retry-after", "0")])
    };
    tokio::spawn(axum::serve(slack, axum::Router::new().fallback(answer)).into_future());
    let (direct, url) = (Receiver::start().await, format!("http://{}/slack", address.replace("127.0.0.1", NAME)));
    let metadata = json!({"name": "keelson-notify", "namespace": "keelson-system"});
    let urls = json!({"url": url, "direct": format!("{}/direct", direct.url)});
    world.api.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": urls})).await;
    world.policy("all", json!({"notifications": [{"events": ["Started"]}, {"secretKey": "direct"}]})).await;
    let (account, proxy) = (world.account("reboot").await, format!("http://me:pass@{proxy}"));
    let listen = format!("--listen=127.0.0.1:{}", free_port());
    let _operator = world.spawn_with(&account, &["operator", "reboot", &listen], &[("HTTP_PROXY", Path::new(&proxy))]);

    keelson(&world, &["reboot", "node-1"]).await;
    until("the fifth attempt", async || posts.lock().unwrap().len() == 5 && !direct.bodies("/direct").is_empty()).await;
    let heard = take(&heard);
    assert!(heard.starts_with(&format!("POST {url} ")) && !heard.contains("/direct"), "{heard}");
    assert_says(&heard, &["Basic bWU6cGFzcw=="]);
}

#[tokio::test]
#[ignore = "needs tinyproxy on the PATH"]
async fn a_set_is_applied_through_tinyproxy() {
    let (world, processes, port) = (world(0).await, ProcessGroup::new().unwrap(), free_port());
    let settings = processes.folder().join("tinyproxy.conf");
    std::fs::write(&settings, format!("Listen 127.0.0.1\nPort {port}\nTimeout 60\nBasicAuth me pass\n")).unwrap();
    let proxy = processes.spawn("tinyproxy", Command::new("tinyproxy").arg("-d").arg("-c").arg(&settings)).unwrap();
    until("tinyproxy to listen", async || TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;

    let (kubeconfig, url) = (by_name(&world, json!({})), format!("http://me:pass@127.0.0.1:{port}"));
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "settings"}});
    let arguments = ["apply", "app", "--wait", "-n", &world.namespace, "-f", &world.file(std::slice::from_ref(&map))];
    let apply = world.spawn_with(&kubeconfig, &arguments, &[("HTTPS_PROXY", Path::new(&url))]);
    assert!(apply.exited().await.success(), "{}", apply.log());
    assert!(live(&world, &map).await.is_object());
    proxy.logged("CONNECT 127.1:").await;

    let ran = status(&kubeconfig, &[("HTTPS_PROXY", &format!("127.0.0.1:{port}"))]).await;
    assert_says(&ran.stderr, &["through the proxy 127.0.0.1:", "proxy authorization required"]);
}
