//! A real control plane with simulated kubelets, for the tests, the demo and the benchmarks.
//!
//! It shares no code with the product, which it runs as processes with the service accounts of `deploy/`.
//! It talks only to loopback, and never reads the ambient kubeconfig.

mod admission_policies;
pub mod alertmanager;
pub mod api;
pub mod assets;
pub mod azure;
pub mod bmc;
pub mod bus;
mod container_logs;
pub mod control_plane;
pub mod explore;
pub mod fake_nodes;
pub mod flaky_proxy;
mod kubelet;
pub mod machine;
mod pki;
mod pool;
pub mod process;
pub mod prometheus;
pub mod proxy;
pub mod real_nodes;
pub mod receiver;
pub mod repair;
pub mod surge;
pub mod tenant;
pub mod tls;
pub mod upgrades;
pub mod wait;
pub mod webhooks;
pub mod workloads;
pub mod world;

pub use world::World;

/// Public test data, which is kept beside the checkout. A test that calls this is `#[ignore]`d, and fails without the data.
pub fn outside_data(path: &str) -> std::path::PathBuf {
    find_outside_data(path).unwrap_or_else(|| panic!("../shared/data/{path} is absent; see docs/testing.md"))
}

fn find_outside_data(path: &str) -> Option<std::path::PathBuf> {
    repository().join("../shared/data").join(path).canonicalize().ok()
}

/// The root of the checkout.
pub fn repository() -> &'static std::path::Path {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the testbed is inside the repository")
}
