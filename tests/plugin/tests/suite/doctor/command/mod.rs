//! On a host with no EFA.

mod choosing;
mod finding;
mod launching;
mod nccl;
mod tuning;
