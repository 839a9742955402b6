//! Raw libfabric declarations, and a loader that opens the library at run time.
//!
//! The types are those of libfabric 1.22. Its structs grow at the end, so a caller lets the loaded
//! library allocate them and touches no field newer than the version that it reports.

#[rustfmt::skip]
#[allow(missing_docs, non_camel_case_types, non_snake_case, non_upper_case_globals, clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;
#[allow(missing_docs, non_camel_case_types)]
pub mod gda;
mod library;

pub use bindings::*;
pub use library::Library;

/// The source of a completion whose sender is not in the address vector.
pub const FI_ADDR_NOTAVAIL: fi_addr_t = u64::MAX;
/// Any source, in a posted receive.
pub const FI_ADDR_UNSPEC: fi_addr_t = u64::MAX;

/// Packs an API version as the `FI_VERSION` macro does.
pub const fn fi_version(major: u16, minor: u16) -> u32 {
    (major as u32) << 16 | minor as u32
}
