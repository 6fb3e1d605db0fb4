//! What a Run may do, as plain data.

mod network;

pub use network::NetworkPolicy;
