//! Child processes that do risky work, and the watching of them.
//!
//! A command never loads a plugin into its own process. So whether a library fails, crashes or
//! blocks for ever, the command is left to say so and to end the child.
//!
//! A child's stdout is a socket, which carries the parent's requests one way and the child's
//! reports the other, each as one line of JSON. Whatever else the child prints is kept as its log.

mod log;
mod parent;
mod process;
mod report;
mod watch;

pub use parent::{Parent, serve};
pub use process::{Child, command, wait_for};
pub use watch::{Alarm, Fault, watch};

/// The variables that keep libfabric's socket providers, and NCCL itself, on loopback.
pub const LOOPBACK: [(&str, &str); 5] = [
    ("FI_TCP_IFACE", "lo"),
    ("FI_NET_IFACE", "lo"),
    ("FI_UDP_IFACE", "lo"),
    ("FI_SOCKETS_IFACE", "lo"),
    ("NCCL_SOCKET_IFNAME", "lo"),
];
