//! How NCCL finds its variables and its plugins: from the environment, from its configuration
//! files, and by the library names that it derives from them. Nothing here loads a library.

mod conf;
pub mod nccl;
pub mod search;

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub use weft_settings::NET_NAME;
use weft_settings::{NET_ALIASES, PUBLISHED_MARKER, listed_in};

pub use weft_tuner::{MAX_NAME_BYTES, Release};

pub use self::conf::Flaw;
pub use self::search::LIBRARY_PATH;

pub const NET: &str = "NCCL_NET";
pub const NET_PLUGIN: &str = "NCCL_NET_PLUGIN";
pub const REF_COUNT: &str = "NCCL_NET_PLUGIN_REF_COUNT";
/// The library in which NCCL looks for GIN before it looks in the net plugin's.
pub const DEFAULT_GIN: &str = "libnccl-gin.so";

/// The variables that make NCCL take its tuner, GIN or RMA from a library of their own.
const COMPANIONS: [&str; 3] = ["NCCL_TUNER_PLUGIN", "NCCL_GIN_PLUGIN", "NCCL_RMA_PLUGIN"];
const CONF_FILE: &str = "NCCL_CONF_FILE";
const SYSTEM_CONF: &str = "/etc/nccl.conf";
const USER_CONF: &str = ".nccl.conf";

/// Whether the plugin answers to this value of `NCCL_NET`.
pub fn names_weft(net: &OsStr) -> bool {
    NET_ALIASES.iter().chain([&NET_NAME]).any(|name| net.eq_ignore_ascii_case(name))
}

/// The variables of a process once NCCL has started in it.
#[derive(Clone, Default)]
pub struct Environment {
    variables: BTreeMap<OsString, Variable>,
    /// The files that were read, in order.
    pub files: Vec<PathBuf>,
    /// The lines of those files that do not do what they seem to.
    pub flaws: Vec<Flaw>,
}

#[derive(Clone)]
struct Variable {
    value: OsString,
    /// The file and line that set it, unless it was inherited.
    place: Option<String>,
}

impl Environment {
    /// This process's variables, and then those that `release` would take from its files.
    pub fn read(release: Release) -> Self {
        let mut environment = Self::default();
        for (name, value) in std::env::vars_os() {
            environment.variables.entry(name).or_insert(Variable { value, place: None });
        }
        let named = environment.filled(CONF_FILE).filter(|_| release.reads_conf_file_variable());
        match named.map(PathBuf::from) {
            Some(file) => environment.add_file(&file, true, release),
            None => {
                let home = match release.reads_home_variable() {
                    true => environment.get("HOME").map(PathBuf::from),
                    false => account_home(),
                };
                if let Some(home) = home {
                    environment.add_file(
                        &Path::new("/").join(home).join(USER_CONF),
                        false,
                        release,
                    );
                }
            }
        }
        environment.add_file(Path::new(SYSTEM_CONF), false, release);
        environment
    }

    /// Gives the user's `.nccl.conf` that releases before 2.30 would read, if it exists and has not
    /// been read.
    pub fn file_of_older_releases(&self) -> Option<PathBuf> {
        let file = account_home().filter(|_| self.filled(CONF_FILE).is_none())?.join(USER_CONF);
        let was_read = self.files.iter().any(|read| crate::locate::is_same_file(read, &file));
        (file.is_file() && !was_read).then_some(file)
    }

    /// Adds what a file sets. The first value of a name stands.
    pub fn add_file(&mut self, file: &Path, must_exist: bool, release: Release) {
        let (lines, flaws) = conf::read(file, must_exist, release);
        self.flaws.extend(flaws);
        self.files.extend(lines.is_some().then(|| file.to_owned()));
        for conf::Line { name, value, place } in lines.unwrap_or_default() {
            self.variables.entry(name).or_insert(Variable { value, place: Some(place) });
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.variables.remove(OsStr::new(name));
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.variables.get(OsStr::new(name)).map(|variable| &*variable.value)
    }

    /// The value of a variable, unless it is empty.
    pub fn filled(&self, name: &str) -> Option<&OsStr> {
        self.get(name).filter(|value| !value.is_empty())
    }

    /// Which of the variables for a tuner, GIN or RMA library the user or NCCL's files have set.
    pub fn companions(&self) -> impl Iterator<Item = &'static str> {
        COMPANIONS.into_iter().filter(|name| self.users(name).is_some())
    }

    /// The value that the user has given a variable. An empty value, or a default that Weft has
    /// published, does not count.
    pub fn users(&self, name: &str) -> Option<String> {
        let value = self.filled(name).filter(|_| !self.published().contains_key(name));
        value.map(|value| value.to_string_lossy().into_owned())
    }

    /// The defaults that Weft has published in a parent process, and that nobody has changed since.
    pub fn published(&self) -> BTreeMap<&str, &str> {
        let marker = self.get(PUBLISHED_MARKER).and_then(OsStr::to_str).unwrap_or_default();
        listed_in(marker)
            .filter(|&(name, ours)| self.get(name).is_some_and(|now| now == ours))
            .collect()
    }

    /// `NAME=value` for a message, with the file that set it.
    pub fn describe(&self, name: &str) -> String {
        let Some(Variable { value, place }) = self.variables.get(OsStr::new(name)) else {
            return format!("{name} is not set");
        };
        let is_plain = |byte: &u8| byte.is_ascii_graphic() && !b"\"'".contains(byte);
        let value = match !value.is_empty() && value.as_bytes().iter().all(is_plain) {
            true => value.to_string_lossy().into_owned(),
            false => format!("{value:?}"),
        };
        format!("{name}={value}{}", place.as_ref().map_or(String::new(), |at| format!(" in {at}")))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.variables.iter().map(|(name, variable)| (&**name, &*variable.value))
    }

    /// The variables that NCCL would add to a process from its files.
    pub fn set_by_files(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.iter().filter(|(name, _)| self.variables[*name].place.is_some())
    }

    /// Weft's settings, as the plugin would read them.
    pub fn settings(&self) -> weft_settings::Reading {
        weft_settings::Settings::read(self.iter().map(|(name, value)| (name.into(), value.into())))
    }
}

/// The home folder in the password database.
fn account_home() -> Option<PathBuf> {
    // SAFETY: the commands that call this have one thread, so the entry and its strings stay until they are copied.
    unsafe {
        let entry = libc::getpwuid(libc::getuid()).as_ref().filter(|it| !it.pw_dir.is_null())?;
        Some(OsStr::from_bytes(CStr::from_ptr(entry.pw_dir).to_bytes()).into())
    }
}
