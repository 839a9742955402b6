//! Drives the tables of GPU-initiated networking: Gin v11 to v13, and Rma v14 and v15.
//!
//! [`Plugin::init`] gives a [`Context`], whose [`Listener`] joins the other ranks' in a
//! [`CollComm`]. That registers [`Window`]s, and a [`Proxy`] posts and polls operations on them as
//! NCCL's proxy thread does.
//!
//! Each table is driven with the quirks of a release that uses it:
//!
//! | Table | NCCL | Quirks |
//! |---|---|---|
//! | Gin v11 | 2.28 | `listen` and `connect` get the `ctx` of different `init`s. Only the first communicator has one for `connect`; the others pass NULL, and finalize it. The collComm is the only context. |
//! | Gin v12 | 2.29.7 | Only the first communicator has a `ctx`. The collComm is the only context, and has streams. |
//! | Gin v13 | 2.30.4 | `createContext` gets a NULL `dev`, and `queryLastError` a pointer that is not the plugin's. |
//! | Rma v14 | 2.30.7 | `init` and `finalize` run twice. `connect` may get the net table's `ctx`. |
//! | Rma v15 | 2.32 | |

mod comm;
mod connect;
mod operation;
mod plugin;
mod proxy;
pub mod raw;

pub use comm::{CollComm, Window};
pub use connect::Listener;
pub use operation::{Place, Signal, Transfer};
pub use plugin::{Context, Plugin};
pub use proxy::Proxy;
pub use raw::Version;
