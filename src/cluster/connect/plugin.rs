//! Runs a kubeconfig's `exec` credential plugin.

use std::{io::IsTerminal, process::Stdio, time::Duration};

use jiff::Timestamp;
use kube::config::{ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::json;

use super::{
    error::SignInError,
    identity::{self, Identity},
    kubeconfig::given,
};

/// Every call waits for the plugin. Even with no terminal, it may be waiting for a person at a browser.
const UNATTENDED_WITHIN: Duration = Duration::from_secs(180);

#[derive(Deserialize)]
struct ExecCredential {
    status: Issued,
}

/// It has no `Debug`, since it holds a credential.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Issued {
    pub token: Option<String>,
    pub expiration_timestamp: Option<Timestamp>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
}

impl Issued {
    pub fn identity(&self) -> Result<Option<Identity>, SignInError> {
        let key = given(&self.client_key_data).unwrap_or_default();
        given(&self.client_certificate_data)
            .map(|chain| identity::from_pem(chain.as_bytes(), key.as_bytes()))
            .transpose()
    }
}

pub async fn run(plugin: &ExecConfig) -> Result<Issued, SignInError> {
    let name = plugin.command.clone().unwrap_or_default();
    // A pipe holds the manifests of `-f -`, which a plugin must not consume.
    let is_interactive = plugin.interactive_mode != Some(ExecInteractiveMode::Never) && std::io::stdin().is_terminal();
    if plugin.interactive_mode == Some(ExecInteractiveMode::Always) && !is_interactive {
        return Err(SignInError::PluginNeedsTerminal(name));
    }
    let mut request =
        json!({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": {"interactive": is_interactive}});
    if let Some(cluster) = &plugin.cluster {
        request["spec"]["cluster"] = json!(cluster);
    }
    let mut command = tokio::process::Command::new(&name);
    command.args(plugin.args.iter().flatten());
    command.envs(plugin.env.iter().flatten().filter_map(|variable| variable.get("name").zip(variable.get("value"))));
    command.env("KUBERNETES_EXEC_INFO", request.to_string());
    // Standard error is where a plugin asks its user to sign in.
    command.stdin(if is_interactive { Stdio::inherit() } else { Stdio::null() }).stdout(Stdio::piped());
    let running = async { command.kill_on_drop(true).spawn()?.wait_with_output().await };
    let ended = match is_interactive {
        true => running.await,
        false => tokio::time::timeout(UNATTENDED_WITHIN, running)
            .await
            .map_err(|_| SignInError::PluginTimedOut(name.clone(), UNATTENDED_WITHIN))?,
    };
    let output = ended.map_err(|why| {
        let hint = given(&plugin.install_hint).map(|hint| format!("\n{}", hint.trim())).unwrap_or_default();
        SignInError::PluginNotRun { command: name.clone(), why, hint }
    })?;
    if !output.status.success() {
        return Err(SignInError::PluginFailed(name, output.status));
    }
    // client-go takes YAML too.
    let printed: Option<ExecCredential> =
        serde_json::from_slice(&output.stdout).ok().or_else(|| serde_saphyr::from_slice(&output.stdout).ok());
    let has_credential = |issued: &Issued| given(&issued.token).or(given(&issued.client_certificate_data)).is_some();
    printed.map(|printed| printed.status).filter(has_credential).ok_or(SignInError::PluginOutput(name))
}

#[tokio::test(start_paused = true)]
async fn a_plugin_that_hangs_with_no_terminal_is_stopped() {
    let plugin = json!({"command": "sleep", "args": ["20"], "interactiveMode": "Never"});
    let error = run(&serde_json::from_value(plugin).unwrap()).await.err().unwrap();
    assert!(error.to_string().contains("sleep was stopped after 3m"), "{error}");
}
