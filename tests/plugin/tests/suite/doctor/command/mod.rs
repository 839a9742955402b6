//! On a host with no EFA.

mod finding;
mod launching;
mod nccl;
mod tuning;
