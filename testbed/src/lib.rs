//! A real control plane with simulated kubelets, for the tests, the demo and the benchmarks.
//!
//! It shares no code with the product, which it runs as processes with the service accounts of `deploy/`.
//! It talks only to loopback, and never reads the ambient kubeconfig.

pub mod api;
pub mod assets;
pub mod azure;
pub mod bus;
pub mod control_plane;
pub mod crowd;
pub mod explore;
mod kubelet;
pub mod machine;
mod pki;
mod pool;
pub mod process;
pub mod prometheus;
pub mod proxy;
pub mod real;
pub mod receiver;
pub mod steps;
pub mod tenant;
pub mod tls;
pub mod wait;
pub mod weather;
pub mod workloads;
pub mod world;

pub use world::World;

/// Public test data, which is kept beside the checkout. Without it, this says that the caller is skipped.
pub fn outside_data(path: &str) -> Option<std::path::PathBuf> {
    let found = find_outside_data(path);
    if found.is_none() {
        say_skipped(&format!("the outside data {path} is absent"));
    }
    found
}

fn find_outside_data(path: &str) -> Option<std::path::PathBuf> {
    repository().join("../shared/data").join(path).canonicalize().ok()
}

/// Past the test harness, which would swallow `eprintln!`.
pub fn say_skipped(why: &str) {
    let _ = std::io::Write::write_all(&mut std::io::stderr(), format!("skipped: {why}\n").as_bytes());
}

/// The root of the checkout.
pub fn repository() -> &'static std::path::Path {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the testbed is inside the repository")
}
