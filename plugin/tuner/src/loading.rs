//! What differs between releases of NCCL in how they find a plugin.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use crate::release::Release;

/// The longest name or path of a plugin that NCCL takes.
pub const MAX_NAME_BYTES: usize = 254;
/// The most entries of a list of plugins that NCCL tries.
const MAX_ENTRIES: usize = 14;

impl Release {
    /// The newest release whose rules for finding a plugin are known to differ from earlier ones.
    pub const NEWEST: Self = Self::series(30);

    /// Whether `NCCL_CONF_FILE` takes the place of `~/.nccl.conf`.
    pub fn reads_conf_file_variable(self) -> bool {
        self.minor >= 23
    }

    /// Whether `HOME` gives the home folder. Earlier releases take it from the password database.
    pub fn reads_home_variable(self) -> bool {
        self.minor >= 30
    }

    /// Whether this release accepts Windows line ends in its configuration files.
    pub fn drops_carriage_returns(self) -> bool {
        self.minor >= 30
    }

    /// Whether this release has GPU-initiated networking.
    pub fn has_gin(self) -> bool {
        self >= Self::new(28, 7)
    }

    /// Whether this release has the device code of EFA-GDA.
    pub fn has_gda(self) -> bool {
        self.minor >= 31
    }

    /// The newest version of the net table that this release knows.
    pub fn net_table(self) -> u8 {
        match self.minor {
            ..=18 => 6,
            19 => 7,
            20..=23 => 8,
            24 | 25 => 9,
            26 | 27 => 10,
            28 | 29 => 11,
            _ => 12,
        }
    }

    /// The names that this release passes to `dlopen` for a plugin of this `kind` (`net`, `tuner`,
    /// `gin` or `rma`), given the `value` of that kind's variable. NCCL tries each entry in turn,
    /// and takes from each entry the first name that opens. An empty name stands for the main
    /// program.
    pub fn library_names(self, kind: &str, value: Option<&OsStr>) -> Vec<Vec<OsString>> {
        let (since, takes_lists) = match kind {
            "net" => (Self::OLDEST.minor, self.minor >= 27),
            // Releases before 2.21 never use Weft's tuner, so another tuner cannot displace it
            // there.
            "tuner" => (21, false),
            "gin" => (29, true),
            _ => (30, true),
        };
        let value = value.map(OsStr::as_bytes).filter(|value| takes_lists || !value.is_empty());
        match value {
            _ if self.minor < since => Vec::new(),
            None => vec![vec![format!("libnccl-{kind}.so").into()]],
            Some(value) if self.minor >= 28 && value.eq_ignore_ascii_case(b"none") => Vec::new(),
            Some(value) if takes_lists => value
                .split(|&byte| byte == b',')
                .filter(|entry| (1..=MAX_NAME_BYTES).contains(&entry.len()))
                .take(MAX_ENTRIES)
                .map(|entry| self.spellings(kind, entry))
                .collect(),
            Some(value) => vec![self.spellings(kind, value)],
        }
    }

    fn spellings(self, kind: &str, entry: &[u8]) -> Vec<OsString> {
        let given = OsStr::from_bytes(entry).to_owned();
        let mut suffixed = OsString::from(format!("libnccl-{kind}-"));
        suffixed.extend([&*given, ".so".as_ref()]);
        let is_file = entry.contains(&b'/') || entry.starts_with(b"lib") && entry.ends_with(b".so");
        let is_static = b"STATIC_PLUGIN".starts_with(&entry.to_ascii_uppercase());
        match self.minor {
            ..=20 => vec![suffixed],
            22.. if is_static => vec![OsString::new()],
            27.. if is_file => vec![given],
            _ => vec![given, suffixed],
        }
    }
}
