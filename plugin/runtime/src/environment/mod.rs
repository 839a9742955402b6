//! The environment, as Weft reads it and adds to it for NCCL and libfabric.

pub(crate) mod defaults;
pub(crate) mod variables;
