//! The table by which `weft tune` steers the tuner of its own process, between collectives.
//!
//! The plugin exports it beside NCCL's tables, and NCCL never looks for it.

use std::ffi::{c_char, c_uint};

use crate::rule::Shape;

/// The name of the plugin's [`Table`].
pub const SYMBOL: &str = "ncclWeftTrialsPlugin_v1";

/// Each function returns one of NCCL's result codes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Table {
    /// Makes the rules in this text of a tuner file those of every communicator, whatever
    /// conditions it names.
    pub use_rules: unsafe extern "C" fn(text: *const c_char) -> c_uint,
    /// Tells of the last collective since `use_rules`.
    pub observe: unsafe extern "C" fn(seen: *mut Seen) -> c_uint,
    /// Writes the text of a tuner file that has the conditions of this process and no rules. It
    /// needs a communicator.
    pub describe: unsafe extern "C" fn(text: *mut c_char, capacity: usize) -> c_uint,
}

/// What the tuner saw of a collective. It is all zeros if NCCL did not ask about one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Seen {
    /// That of its communicator.
    pub shape: Shape,
    /// The pairs that were left after the vetoes, as a set of [bits](crate::Pair::bit).
    pub usable: u32,
    /// The bit of the one that NCCL would take by itself.
    pub nccls: u32,
    /// The bit of the one that a rule put in its place, or 0.
    pub chosen: u32,
    /// The chunk size that NCCL had found, or 0 if it does not ask about those.
    pub chunk: usize,
}
