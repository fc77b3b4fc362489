//! A private D-Bus for one machine, with stand-ins for logind, systemd and update_engine on it.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    process::Command,
    sync::{Arc, Mutex},
};

use crate::{World, machine::Machine, process::Process, wait::until};

const SYSTEMD_PATH: &str = "/org/freedesktop/systemd1";
const ENGINE_PATH: &str = "/com/coreos/update1";

type Status = (i64, f64, String, String, i64);

#[derive(Default)]
struct Locks {
    refusal: Option<String>,
    /// Who holds each shutdown inhibitor, and its mode.
    inhibitors: Vec<(String, String)>,
    /// Taken by the next call of Reboot, which is then refused as systemd 257 refuses it.
    racing: Option<String>,
    cannot_reboot: bool,
}

/// As before systemd 257, a call of Reboot passes the inhibitors that are held.
struct Logind {
    machine: Arc<Machine>,
    locks: Arc<Mutex<Locks>>,
}

#[zbus::interface(name = "org.freedesktop.login1.Manager")]
impl Logind {
    fn reboot(&self, interactive: bool) -> zbus::fdo::Result<()> {
        let mut locks = self.locks.lock().unwrap();
        if let Some(who) = locks.racing.take() {
            locks.inhibitors.push((who, "block".into()));
            return Err(zbus::fdo::Error::AccessDenied("Access denied due to active block inhibitor".into()));
        }
        if let Some(refusal) = locks.refusal.clone().or(interactive.then(|| "nobody is there to ask".into())) {
            return Err(zbus::fdo::Error::AccessDenied(refusal));
        }
        self.machine.take_order();
        Ok(())
    }

    fn can_reboot(&self) -> &str {
        if self.locks.lock().unwrap().cannot_reboot { "no" } else { "yes" }
    }

    fn list_inhibitors(&self) -> Vec<(String, String, String, String, u32, u32)> {
        let entry =
            |(who, mode): &(String, String)| ("shutdown".into(), who.clone(), "busy".into(), mode.clone(), 0, 42);
        self.locks.lock().unwrap().inhibitors.iter().map(entry).collect()
    }
}

/// As on RHEL 8: it needs an absolute path, and SELinux keeps descriptors from it. Commands run in `folder`.
struct Systemd {
    folder: PathBuf,
}

type Properties = Vec<(String, zbus::OwnedVariant)>;

#[zbus::interface(name = "org.freedesktop.systemd1.Manager")]
impl Systemd {
    async fn start_transient_unit(
        &self,
        name: String,
        _mode: String,
        properties: Properties,
        _auxiliary: Vec<(String, Properties)>,
        #[zbus(object_server)] server: &zbus::ObjectServer,
    ) -> zbus::fdo::Result<()> {
        let mut properties = BTreeMap::from_iter(properties);
        if properties.contains_key("StandardErrorFileDescriptor") {
            return Err(zbus::fdo::Error::AccessDenied("SELinux denies the descriptor".into()));
        }
        let starts = Vec::<(String, Vec<String>, bool)>::try_from(properties.remove("ExecStart").unwrap()).unwrap();
        let (program, words, _) = &starts[0];
        if !program.starts_with('/') {
            return Err(zbus::fdo::Error::InvalidArgs(format!("Path {program} is not absolute.")));
        }
        let mut command = tokio::process::Command::new(program);
        command.args(words[1..].iter().map(|word| word.replace("$$", "$"))).current_dir(&self.folder);
        let status = command.output().await.map_or(203, |output| output.status.code().unwrap());
        server.at(format!("{SYSTEMD_PATH}/unit/{}", name.replace('.', "_2e")), Unit { status }).await?;
        Ok(())
    }
}

struct Unit {
    status: i32,
}

#[zbus::interface(name = "org.freedesktop.systemd1.Service")]
impl Unit {
    #[zbus(property)]
    fn exec_main_code(&self) -> i32 {
        1
    }

    #[zbus(property)]
    fn exec_main_status(&self) -> i32 {
        self.status
    }
}

/// A reboot ends the staged update, as it does on a real host.
struct UpdateEngine {
    machine: Arc<Machine>,
    staged: Arc<Mutex<Option<(String, usize)>>>,
}

#[zbus::interface(name = "com.coreos.update1.Manager")]
impl UpdateEngine {
    fn get_status(&self) -> (i64, f64, String, String, i64) {
        status(
            self.staged
                .lock()
                .unwrap()
                .clone()
                .filter(|(_, orders)| *orders == self.machine.orders())
                .map(|(version, _)| version),
        )
    }
}

fn status(staged: Option<String>) -> Status {
    match staged {
        Some(version) => (0, 0.0, "UPDATE_STATUS_UPDATED_NEED_REBOOT".into(), version, 1),
        None => (0, 0.0, "UPDATE_STATUS_IDLE".into(), "0.0.0".into(), 0),
    }
}

pub struct Bus {
    connection: zbus::Connection,
    machine: Arc<Machine>,
    locks: Arc<Mutex<Locks>>,
    staged: Arc<Mutex<Option<(String, usize)>>>,
    _daemon: Process,
}

impl Bus {
    pub async fn start(world: &World, machine: &Arc<Machine>) -> Self {
        let (address, config) = (machine.bus_address(), world.folder().join(format!("{}-bus.conf", machine.name)));
        let policy = r#"<policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>"#;
        std::fs::write(
            &config,
            format!("<busconfig><listen>{address}</listen><auth>EXTERNAL</auth>{policy}</busconfig>"),
        )
        .unwrap();
        let mut command = Command::new("dbus-daemon");
        command.args(["--nofork", "--nosyslog", "--config-file"]).arg(config);
        let daemon = world
            .environment
            .processes
            .spawn("dbus", &mut command)
            .expect("dbus-daemon; install your system's dbus package");

        let (locks, staged) = (Arc::default(), Arc::default());
        let connection = until("the private bus", async || {
            zbus::connection::Builder::address(address.as_str())
                .name("org.freedesktop.login1")
                .name("com.coreos.update1")
                .serve_at("/org/freedesktop/login1", Logind { machine: machine.clone(), locks: Arc::clone(&locks) })
                .name("org.freedesktop.systemd1")
                .serve_at(SYSTEMD_PATH, Systemd { folder: machine.sentinel().with_file_name("") })
                .serve_at(ENGINE_PATH, UpdateEngine { machine: machine.clone(), staged: Arc::clone(&staged) })
                .build()
                .await
                .ok()
        })
        .await;
        Self { connection, machine: machine.clone(), locks, staged, _daemon: daemon }
    }

    pub fn refuse_reboots(&self, refusal: Option<&str>) {
        self.locks.lock().unwrap().refusal = refusal.map(Into::into);
    }

    /// Replaces the shutdown inhibitors. Each is a holder and a mode.
    pub fn inhibit(&self, inhibitors: &[(&str, &str)]) {
        self.locks.lock().unwrap().inhibitors =
            inhibitors.iter().map(|(who, mode)| (who.to_string(), mode.to_string())).collect();
    }

    pub fn inhibit_at_next_reboot(&self, who: &str) {
        self.locks.lock().unwrap().racing = Some(who.into());
    }

    pub fn set_can_reboot(&self, can_reboot: bool) {
        self.locks.lock().unwrap().cannot_reboot = !can_reboot;
    }

    pub async fn stage_update(&self, version: &str) {
        *self.staged.lock().unwrap() = Some((version.into(), self.machine.orders()));
        let status = status(Some(version.into()));
        self.connection
            .emit_signal(None::<&str>, ENGINE_PATH, "com.coreos.update1.Manager", "StatusUpdate", &status)
            .await
            .unwrap();
    }
}
