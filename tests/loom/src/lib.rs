//! Compiles the plugin's own source files with loom's atomics, and runs models of their users.
//!
//! Each such file takes its atomics from `super::atomic`, and uses nothing else of its crate.

#![cfg(test)]

use loom::sync::atomic;

#[path = "../../../plugin/gpu/src/mover/tickets.rs"]
mod tickets;
#[path = "../../../plugin/runtime/src/rails/wake.rs"]
mod wake;

mod mover;
mod rail_thread;
