//! HTTP and TLS for servers other than the API server, and for the webhooks that Keelson serves. Proxies, for all.

pub mod ca;
pub mod client;
pub mod connector;
pub mod pinned;
pub mod proxy;
pub mod retry_after;
pub mod server;
pub mod trust;
