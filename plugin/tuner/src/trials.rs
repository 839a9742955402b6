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
    /// Parses `text` as a tuner file and gives its rules to every communicator, ignoring the file's
    /// conditions.
    pub use_rules: unsafe extern "C" fn(text: *const c_char) -> c_uint,
    /// Reports what the tuner saw of the last collective since `use_rules`.
    pub observe: unsafe extern "C" fn(seen: *mut Seen) -> c_uint,
    /// Writes the text of a tuner file that has the conditions of this process and no rules. It
    /// needs a communicator.
    pub describe: unsafe extern "C" fn(text: *mut c_char, capacity: usize) -> c_uint,
}

/// What the tuner saw of a collective. It is all zeros if NCCL did not ask about one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Seen {
    /// The shape of the collective's communicator.
    pub shape: Shape,
    /// The pairs that were left after the vetoes, as a set of [bits](crate::Pair::bit).
    pub usable: u32,
    /// The bit of the pair that NCCL would take by itself.
    pub nccls: u32,
    /// The bit of the pair that a rule chose instead, or 0.
    pub chosen: u32,
    /// The chunk size that NCCL had computed, or 0 if this NCCL does not ask a tuner about chunk
    /// sizes.
    pub chunk: usize,
}
