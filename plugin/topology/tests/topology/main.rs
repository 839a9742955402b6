//! Tests of the public API, on generated sysfs trees.

mod degraded;
mod machine;
mod odd_files;
mod platforms;
mod profiles;
