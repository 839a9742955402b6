//! Raw declarations of NCCL's plugin tables: net v6 to v12, tuner v2 to v7, Gin v11 to v15, and
//! Rma v14 and v15; and of the events that a net plugin gives a profiler.
//!
//! They are generated from `nccl-headers/`, where the comments are. C enums are plain integers,
//! since NCCL may pass a value that is newer than these declarations.

#![no_std]

#[rustfmt::skip]
#[allow(missing_docs, non_camel_case_types, non_snake_case, non_upper_case_globals, clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;
mod layout;

pub use bindings::*;
