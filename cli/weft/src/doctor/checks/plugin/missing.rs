//! Why NCCL opens no library, and how to lead it to Weft.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use weft_topology::list;

use super::opening::Search;
use crate::doctor::report::Check;
use crate::locate::{CARGO_NAME, INSTALLED_NAME, SHORT_NAME};
use crate::selection::{MAX_NAME_BYTES, NET_PLUGIN, search};

const LAUNCH: &str = "start the job with `weft run --`, or after `eval \"$(weft env)\"`";

impl Search<'_> {
    pub(super) fn how_to_select(&self) -> String {
        let value = self.case.environment.filled(NET_PLUGIN).filter(|&value| value != SHORT_NAME);
        let step = match value {
            _ if self.installed.is_none() => "install Weft's lib folder beside this program's bin",
            _ if self.case.release.minor <= 20 => {
                "set NCCL_NET_PLUGIN=weft, since before 2.21 only a suffix works"
            }
            Some(_) => "unset NCCL_NET_PLUGIN",
            None => return LAUNCH.to_owned(),
        };
        format!("{step}, and {LAUNCH}")
    }

    pub(super) fn report_missing(&mut self, entries: &[Vec<OsString>]) {
        let environment = &self.case.environment;
        let (setting, value) = (environment.describe(NET_PLUGIN), environment.get(NET_PLUGIN));
        let names = || entries.iter().flatten();
        if let Some(file) = misnamed().filter(|_| names().any(|name| name == INSTALLED_NAME)) {
            let what = format!("NCCL finds no {INSTALLED_NAME}, but there is {}", file.display());
            let fix = format!("rename that file to {INSTALLED_NAME}, or {LAUNCH}");
            return self.report.error((Check::Plugin, "plugin-misnamed"), what, fix);
        }
        let tried = list(names().map(|name| name.display()).collect::<Vec<_>>().iter());
        let (id, what) = match value {
            None => ("plugin-not-selected", format!("{setting}, and there is no {tried}")),
            Some(value) if entries.is_empty() && value.len() > MAX_NAME_BYTES => {
                ("plugin-missing", format!("{setting} is over NCCL's {MAX_NAME_BYTES} bytes"))
            }
            Some(_) if names().all(|name| name.is_empty()) => {
                ("plugin-not-selected", format!("{setting} tells NCCL to load no library"))
            }
            Some(_) => ("plugin-missing", format!("with {setting}, NCCL finds none of {tried}")),
        };
        self.report.error((Check::Plugin, id), what, self.how_to_select());
    }
}

/// A library on the loader's path that seems to be Weft under a name that NCCL does not try.
fn misnamed() -> Option<PathBuf> {
    let files = search::library_path().into_iter().filter_map(|folder| folder.read_dir().ok());
    let seems_ours = |name: &OsStr| {
        let name = name.to_string_lossy().to_lowercase();
        ["nccl", SHORT_NAME, ".so"].iter().all(|part| name.contains(part))
    };
    let mut listed = files.flatten().flatten().map(|entry| entry.path());
    let found = listed.find(|path| path.is_file() && path.file_name().is_some_and(seems_ours));
    found.or_else(|| search::copies(CARGO_NAME.as_ref()).pop())
}
