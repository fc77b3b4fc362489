//! A real control plane with simulated kubelets, for the tests, the demo and the benchmarks.
//!
//! It shares no code with the product, which it runs as processes with the service accounts of `deploy/`.
//! It talks only to loopback, and never reads the ambient kubeconfig.

pub mod api;
pub mod assets;
pub mod bus;
pub mod control_plane;
mod kubelet;
pub mod machine;
mod pki;
mod pool;
pub mod process;
pub mod proxy;
pub mod wait;
pub mod workloads;
pub mod world;

pub use world::World;

/// The root of the checkout.
pub fn repository() -> &'static std::path::Path {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the testbed is inside the repository")
}
