//! A private D-Bus for one machine, with stand-ins for logind and update_engine on it.

use std::{
    process::Command,
    sync::{Arc, Mutex},
};

use crate::{World, machine::Machine, process::Process, wait::until};

const ENGINE_PATH: &str = "/com/coreos/update1";

type Status = (i64, f64, String, String, i64);

struct Logind {
    machine: Arc<Machine>,
    refusal: Arc<Mutex<Option<String>>>,
}

#[zbus::interface(name = "org.freedesktop.login1.Manager")]
impl Logind {
    fn reboot(&self, interactive: bool) -> zbus::fdo::Result<()> {
        if let Some(refusal) =
            self.refusal.lock().unwrap().clone().or(interactive.then(|| "nobody is there to ask".into()))
        {
            return Err(zbus::fdo::Error::AccessDenied(refusal));
        }
        self.machine.take_order();
        Ok(())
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
    refusal: Arc<Mutex<Option<String>>>,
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
        let daemon =
            world.site.yard.spawn("dbus", &mut command).expect("dbus-daemon; install your system's dbus package");

        let (refusal, staged) = (Arc::default(), Arc::default());
        let connection = until("the private bus", async || {
            zbus::connection::Builder::address(address.as_str())
                .name("org.freedesktop.login1")
                .name("com.coreos.update1")
                .serve_at("/org/freedesktop/login1", Logind { machine: machine.clone(), refusal: Arc::clone(&refusal) })
                .serve_at(ENGINE_PATH, UpdateEngine { machine: machine.clone(), staged: Arc::clone(&staged) })
                .build()
                .await
                .ok()
        })
        .await;
        Self { connection, machine: machine.clone(), refusal, staged, _daemon: daemon }
    }

    pub fn refuse_reboots(&self, refusal: Option<&str>) {
        *self.refusal.lock().unwrap() = refusal.map(Into::into);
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
