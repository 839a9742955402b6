//! Which of the caller's variables reach the ranks.
//!
//! Each plugin is to run as it would if the other were not installed.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use weft_settings::PUBLISHED_MARKER;

use crate::locate::{SHORT_NAME, is_same_file};
use crate::selection::{Environment, LIBRARY_PATH, NET, Release};

/// The caller's variables that start with these are given to the ranks. A launcher does not carry
/// variables to other hosts unless it is told to.
const FORWARDED_PREFIXES: [&str; 4] = ["NCCL_", "FI_", "WEFT_", "OFI_NCCL_"];
/// The caller's values of these are dropped, since they would change what is being judged, or which
/// rank is which.
const DROPPED: [&str; 6] =
    [NET, "NCCL_TESTS_SPLIT", "NCCL_TESTS_SPLIT_MASK", "RANK", "WORLD_SIZE", "MASTER_ADDR"];

pub struct Inherited(Environment);

impl Inherited {
    pub fn read() -> Self {
        Self(Environment::read(Release::NEWEST))
    }

    /// The variables that no rank may inherit. They include the defaults that `weft env` has
    /// published, which Weft sets again for itself.
    pub fn dropped(&self) -> Vec<&str> {
        DROPPED
            .into_iter()
            .chain([PUBLISHED_MARKER])
            .chain(self.0.published().into_keys())
            .collect()
    }

    pub fn forwarded(&self) -> BTreeMap<String, OsString> {
        let dropped = self.dropped();
        let is_forwarded = |name: &str| {
            let is_ours = FORWARDED_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
            (is_ours || name == LIBRARY_PATH) && !dropped.contains(&name)
        };
        let named =
            std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
        named.filter(|(name, _)| is_forwarded(name)).collect()
    }

    /// See [`Environment::companions`].
    pub fn companions(&self) -> impl Iterator<Item = &'static str> {
        self.0.companions()
    }

    /// Whether the variable `name` leads to `plugin`, or to another copy of Weft.
    pub fn names_weft(&self, name: &str, plugin: &Path) -> bool {
        let value = Path::new(self.0.get(name).unwrap_or_default());
        let file = value.file_name().map(OsStr::to_string_lossy).unwrap_or_default();
        file.contains(SHORT_NAME) || is_same_file(value, plugin)
    }
}
