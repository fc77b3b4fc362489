//! A real Alertmanager on loopback.

use std::process::Command;

use serde_json::{Value, json};

use crate::{
    World,
    api::items,
    process::{Process, free_port},
    wait::until,
    world::http_get,
};

pub struct Alertmanager {
    pub url: String,
    port: u16,
    pub process: Process,
}

impl Alertmanager {
    /// It panics unless the program is on the `PATH`, so a test that calls this is `#[ignore]`d.
    pub async fn start(world: &World) -> Self {
        let config = json!({"route": {"receiver": "nobody"}, "receivers": [{"name": "nobody"}]});
        std::fs::write(world.folder().join("alertmanager.yml"), config.to_string()).unwrap();
        let is_installed = |name: &&str| Command::new(name).arg("--version").output().is_ok();
        // The second is Debian's name for it.
        let program = ["alertmanager", "prometheus-alertmanager"].into_iter().find(is_installed);
        let (port, mut command) = (free_port(), Command::new(program.expect("Alertmanager on the PATH")));
        command.current_dir(world.folder()).args([
            "--config.file=alertmanager.yml",
            "--storage.path=silences",
            "--cluster.listen-address=",
            &format!("--web.listen-address=127.0.0.1:{port}"),
        ]);
        let process = world.environment.processes.spawn("alertmanager", &mut command).unwrap();
        until("Alertmanager", async || http_get(port, "/-/ready").is_some_and(|(code, _)| code == 200)).await;
        Self { url: format!("http://127.0.0.1:{port}"), port, process }
    }

    /// Waits until the states of all its silences, sorted, are these. Returns the silences.
    pub async fn has(&self, states: &[&str]) -> Vec<Value> {
        until(&format!("silences that are {states:?}"), async || {
            let all: Value = serde_json::from_str(&http_get(self.port, "/api/v2/silences")?.1).ok()?;
            let mut found = Vec::from_iter(items(&all).iter().filter_map(|it| it["status"]["state"].as_str()));
            found.sort();
            (found == states).then(|| items(&all).to_vec())
        })
        .await
    }
}
