//! Tests of the pure tuner. They are one binary, to link only once.

mod choosing;
mod files;
mod guarding;
mod protocols;
mod releases;
