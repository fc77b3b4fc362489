//! HTTP and TLS for servers other than the API server, and for the webhooks that Keelson serves.

pub mod ca;
pub mod client;
pub mod server;
pub mod trust;
