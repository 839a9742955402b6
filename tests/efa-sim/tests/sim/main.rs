//! Drives a rig through a real libfabric: the simulator, or under `scripts/on-device` the real efa
//! provider over the emulated device. So the simulator's rules are checked against that provider.

mod child;
mod fabric;
mod library;
mod scenario;

mod discovery;
mod failures;
mod gpu;
mod hosts;
mod injection;
mod limits;
mod posting;
mod process;
mod rings;
mod scrambling;
mod software;
