//! Finds the control plane's binaries: in `KEELSON_TEST_ASSETS`, in the cache, from conda-forge, or from the
//! projects' own releases.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};

use crate::process::output_of;

const NEWEST: &str = "1.34.3";
const ETCD: &str = "3.6.5";
const KUBERNETES_BINARIES: [&str; 4] = ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl"];

/// `KEELSON_TEST_KUBERNETES` picks another, such as 1.32.3.
fn kubernetes_version() -> String {
    env::var("KEELSON_TEST_KUBERNETES").unwrap_or_else(|_| NEWEST.into())
}

fn is_complete(folder: &Path) -> bool {
    KUBERNETES_BINARIES.iter().chain(&["etcd"]).all(|binary| folder.join(binary).is_file())
}

/// The folder that holds them all.
pub fn locate() -> Result<PathBuf> {
    if let Some(folder) = env::var_os("KEELSON_TEST_ASSETS").map(PathBuf::from) {
        ensure!(is_complete(&folder), "KEELSON_TEST_ASSETS must name a folder with etcd and {KUBERNETES_BINARIES:?}");
        return Ok(folder.canonicalize()?);
    }
    let (cache, _lock) = locked_cache()?;
    let prefix = cache.join(format!("kubernetes-{}", kubernetes_version()));
    let (binaries, finished) = (prefix.join("bin"), prefix.join("complete"));
    if !finished.exists() || !is_complete(&binaries) {
        eprintln!("Installing Kubernetes and etcd into {} (once)", prefix.display());
        let from_releases = |conda: anyhow::Error| {
            let _ = fs::remove_dir_all(&prefix);
            download(&binaries, "https://dl.k8s.io/release", "https://github.com/etcd-io/etcd/releases/download")
                .with_context(|| {
                    format!("{conda:#}; and no download worked. Install micromamba, or set KEELSON_TEST_ASSETS")
                })
        };
        from_conda_forge(&prefix).or_else(from_releases)?;
        fs::write(finished, "")?;
    }
    Ok(binaries)
}

/// The kubelet of the minor version before that of [`locate`], from conda-forge.
pub fn previous_kubelet() -> Result<PathBuf> {
    let minor: u32 = kubernetes_version().split('.').nth(1).context("a minor version")?.parse()?;
    let ((cache, _lock), version) = (locked_cache()?, format!("1.{}", minor - 1));
    let prefix = cache.join(format!("kubelet-{version}"));
    if !prefix.join("bin/kubelet").is_file() {
        conda_create(&prefix, &[format!("kubernetes-node={version}")])?;
    }
    Ok(prefix.join("bin/kubelet"))
}

fn locked_cache() -> Result<(PathBuf, fs::File)> {
    let home = || Some(Path::new(&env::var_os("HOME")?).join(".cache"));
    let cache =
        env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(home).unwrap_or_else(env::temp_dir).join("keelson");
    fs::create_dir_all(&cache)?;
    let lock = fs::File::create(cache.join("lock"))?;
    lock.lock()?;
    Ok((cache, lock))
}

/// A program on the `PATH`, or else from this package of conda-forge.
pub fn program(name: &str, package: &str) -> Result<PathBuf> {
    Ok(output_of(Command::new(crate::repository().join("packaging/tool.sh")).args([name, package]))?.trim().into())
}

/// In the root of the checkout, and with no cluster until it is given one. A test that calls this is `#[ignore]`d.
pub fn helm() -> Command {
    let mut helm = Command::new(program("helm", "kubernetes-helm").unwrap());
    helm.current_dir(crate::repository()).env("KUBECONFIG", "/dev/null");
    helm
}

fn conda_create(prefix: &Path, packages: &[String]) -> Result<()> {
    let installed = |tool: &&str| Command::new(tool).arg("--version").output().is_ok();
    let Some(tool) = ["micromamba", "mamba", "conda"].into_iter().find(installed) else {
        bail!("there is no micromamba, mamba or conda")
    };
    let _ = fs::remove_dir_all(prefix);
    let mut create = Command::new(tool);
    create.args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"]);
    output_of(create.arg(prefix).args(packages)).map(drop)
}

fn from_conda_forge(prefix: &Path) -> Result<()> {
    let minor = Vec::from_iter(kubernetes_version().split('.').take(2)).join(".");
    conda_create(prefix, &[format!("kubernetes-server={minor}"), format!("kubernetes-client={minor}"), "etcd".into()])?;
    ensure!(is_complete(&prefix.join("bin")), "conda-forge did not give every binary");
    Ok(())
}

fn download(into: &Path, kubernetes: &str, etcd: &str) -> Result<()> {
    ensure!(cfg!(target_os = "linux"), "Kubernetes releases its servers for Linux only");
    let arch = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    fs::create_dir_all(into)?;
    for binary in KUBERNETES_BINARIES {
        let url = format!("{kubernetes}/v{}/bin/linux/{arch}/{binary}", kubernetes_version());
        fetch_verified(&url, &fetch_text(&format!("{url}.sha256"))?, &into.join(binary))?;
        fs::set_permissions(into.join(binary), std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
    }
    let (release, archive) = (format!("etcd-v{ETCD}-linux-{arch}"), into.join("etcd.tar.gz"));
    let sums = fetch_text(&format!("{etcd}/v{ETCD}/SHA256SUMS"))?;
    let sum = sums
        .lines()
        .find(|line| line.ends_with(&format!("{release}.tar.gz")))
        .context("etcd's checksum is not listed")?;
    fetch_verified(&format!("{etcd}/v{ETCD}/{release}.tar.gz"), sum, &archive)?;
    output_of(Command::new("tar").current_dir(into).args([
        "--strip-components=1",
        "-xzf",
        "etcd.tar.gz",
        &format!("{release}/etcd"),
    ]))?;
    Ok(fs::remove_file(archive)?)
}

fn curl(url: &str) -> Command {
    let mut curl = Command::new("curl");
    curl.args(["--fail", "--silent", "--show-error", "--location", "--connect-timeout", "20", url]);
    curl
}

fn fetch_text(url: &str) -> Result<String> {
    output_of(&mut curl(url))
}

fn fetch_verified(url: &str, checksum_line: &str, file: &Path) -> Result<()> {
    output_of(curl(url).arg("--output").arg(file))?;
    if checksum_line.split_whitespace().next() != Some(&sha256(&fs::read(file)?)) {
        fs::remove_file(file)?;
        bail!("{url} does not match its checksum");
    }
    Ok(())
}

fn sha256(bytes: &[u8]) -> String {
    ring::digest::digest(&ring::digest::SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Serves both projects' layouts. Under `/bad` a binary differs from its checksum.
    async fn release_server(scratch: &Path) -> String {
        let mut archives = Vec::new();
        for arch in ["amd64", "arm64"] {
            let release = format!("etcd-v{ETCD}-linux-{arch}");
            fs::create_dir(scratch.join(&release)).unwrap();
            fs::write(scratch.join(&release).join("etcd"), "etcd itself").unwrap();
            let name = format!("{release}.tar.gz");
            output_of(Command::new("tar").current_dir(scratch).args(["-czf", &name, &release])).unwrap();
            archives.push((fs::read(scratch.join(&name)).unwrap(), name));
        }
        let serve = move |uri: http::Uri| async move {
            let file = uri.path().rsplit('/').next().unwrap();
            match (file.strip_suffix(".sha256"), archives.iter().find(|(_, name)| name == file)) {
                (Some(binary), _) => sha256(binary.as_bytes()).into_bytes(),
                (_, Some((bytes, _))) => bytes.clone(),
                _ if file == "SHA256SUMS" => archives
                    .iter()
                    .flat_map(|(bytes, name)| format!("{}  {name}\n", sha256(bytes)).into_bytes())
                    .collect(),
                _ if uri.path().starts_with("/bad") => b"tampered".to_vec(),
                _ => file.as_bytes().to_vec(),
            }
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(serve)).into_future());
        url
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn downloads_are_kept_only_if_they_match_their_checksums() {
        let scratch = tempfile::tempdir().unwrap();
        let url = release_server(scratch.path()).await;
        let (good, bad) = (scratch.path().join("good"), scratch.path().join("bad"));

        download(&good, &url, &url).unwrap();
        assert!(is_complete(&good));
        assert_eq!(fs::read_to_string(good.join("etcd")).unwrap(), "etcd itself");

        let error = download(&bad, &format!("{url}/bad"), &url).unwrap_err();
        assert!(error.to_string().contains("does not match its checksum"), "{error}");
        assert_eq!(fs::read_dir(bad).unwrap().count(), 0);
    }
}
