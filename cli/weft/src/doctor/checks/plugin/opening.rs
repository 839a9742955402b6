//! Opens libraries by the names that NCCL would try.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use crate::doctor::case::Case;
use crate::doctor::probe::{Library, Prober, Target};
use crate::doctor::report::{Check, Report};
use crate::locate::is_same_file;
use crate::selection::{Release, search};

/// A library that has been opened, and the name by which it was asked for.
pub struct Opened {
    pub name: OsString,
    pub path: PathBuf,
    pub library: Library,
}

pub struct Search<'a> {
    pub case: &'a Case<'a>,
    pub prober: &'a Prober<'a>,
    pub report: &'a mut Report,
    /// The plugin that came with this program.
    pub installed: Option<PathBuf>,
    /// Whether a problem already says why NCCL does not get to Weft.
    pub has_cause: bool,
}

impl Opened {
    pub fn target(&self) -> Option<Target> {
        self.library
            .net
            .as_ref()
            .map(|&(table, _)| Target { path: self.path.clone().into(), table })
    }
}

impl Search<'_> {
    pub fn entries(&self, release: Release, kind: &str) -> Vec<Vec<OsString>> {
        release.library_names(kind, self.case.environment.get(&variable(kind)))
    }

    /// Opens the first of `names` that loads. If none does, gives the loader's errors for the files
    /// that exist.
    pub fn open(&mut self, names: &[OsString]) -> Result<Opened, Vec<String>> {
        let mut errors = Vec::new();
        for name in names.iter().filter(|name| !name.is_empty()) {
            let outcome = self.prober.library(name, self.case.release.net_table());
            let (library, shown) = (outcome.found, name.display());
            if let Some(death) = outcome.death {
                let fix = "reinstall it, or take it out of NCCL's way";
                let what = format!("{shown} {death}");
                self.report.error((Check::Plugin, "plugin-crashes"), what, fix);
                self.has_cause = true;
                break;
            }
            if let Some(path) = library.path.as_ref().map(PathBuf::from) {
                return Ok(Opened { name: name.clone(), path, library });
            }
            // NCCL first tries a bare word such as `weft` as a file name, which may be this very
            // program.
            let is_word = names.len() > 1 && name == &names[0] && !name.as_bytes().contains(&b'.');
            let absent = format!("{shown}: cannot open shared object file: No such file");
            if !is_word && !library.error.starts_with(&absent) {
                errors.push(library.error);
            }
        }
        Err(errors)
    }
}

pub fn variable(kind: &str) -> String {
    format!("NCCL_{}_PLUGIN", kind.to_uppercase())
}

/// The other files that the loader knows by the name that `opened` was asked for.
pub fn later_copies(opened: &Opened) -> Vec<PathBuf> {
    let is_bare = !opened.name.as_bytes().contains(&b'/');
    let copies = if is_bare { search::copies(&opened.name) } else { Vec::new() };
    copies.into_iter().filter(|copy| !is_same_file(copy, &opened.path)).collect()
}
