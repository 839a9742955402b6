//! What may go wrong although NCCL finds Weft's library.

use std::fs;

use weft_tuner::protocols::integer;

use super::opening::{Opened, Search, later_copies, variable};
use crate::doctor::case::Feature;
use crate::doctor::report::Check;
use crate::locate::is_same_file;
use crate::selection::{NET, NET_NAME, NET_PLUGIN, REF_COUNT, Release, names_weft, search};

const TUNER: &str = "Weft's tuner, which follows WEFT_TUNER_FILE and strikes what is unsafe here";

impl Search<'_> {
    pub(super) fn check_choice(&mut self, weft: &Opened) {
        let (environment, path) = (&self.case.environment, weft.path.display());
        let known = self.case.nccl.release();
        let finds = |&release: &Release| self.entries(release, "net").concat().contains(&weft.name);
        let oldest =
            (Release::OLDEST.minor..=Release::NEWEST.minor).map(Release::series).find(finds);
        let nccl = match (known, oldest) {
            (Some(release), _) => format!("NCCL {release}"),
            (None, Some(oldest)) if oldest.minor > Release::OLDEST.minor => {
                format!("NCCL {oldest} or later")
            }
            (None, _) => "NCCL".to_owned(),
        };
        let setting = environment.describe(NET_PLUGIN);
        self.report.sum_up(Check::Plugin, format!("{nccl} loads {path} ({setting})"));

        let others = later_copies(weft).into_iter().chain(self.installed.clone());
        let mut others = others.filter(|other| !is_same_file(other, &weft.path));
        if let Some(other) = others.find(|it| fs::read(it).ok() != fs::read(&weft.path).ok()) {
            self.report.warn(
                (Check::Plugin, "plugin-shadowed"),
                format!("NCCL loads {path}, and not {}, which differs from it", other.display()),
                format!("remove the one that you do not want, or name the other in {NET_PLUGIN}"),
            );
        }

        let is_kept = environment.users(REF_COUNT).is_some_and(|count| integer(&count) > 0);
        let default = search::copies("libnccl-net.so".as_ref()).into_iter().next();
        let is_default = default.is_some_and(|default| is_same_file(&default, &weft.path));
        if known.is_none() && !is_kept && !is_default {
            self.report.warn(
                (Check::Plugin, "plugin-forgotten"),
                "NCCL 2.28 and 2.29 forget the plugin when their last communicator goes, and Weft \
                 makes up for that only under one that does not hide its version",
                format!("set {REF_COUNT}=1, as `weft run` does"),
            );
        }
    }

    pub(super) fn check_net_name(&mut self) {
        let (environment, fix) = (&self.case.environment, format!("set {NET}={NET_NAME}"));
        match environment.get(NET) {
            Some(wanted) if !names_weft(wanted) => {
                let what = format!("{} makes NCCL pass over Weft", environment.describe(NET));
                self.report.error((Check::Plugin, "net-name"), what, fix);
                self.report.uses_weft = false;
            }
            None if self.report.uses_weft => self.report.warn(
                (Check::Plugin, "silent-fallback"),
                "NCCL_NET is not set, so where Weft does not load, NCCL uses sockets in silence",
                format!("{fix}, as `weft run` does"),
            ),
            _ => {}
        }
    }

    /// Reports a tuner or a GIN plugin that displaces Weft's. NCCL looks for those in the net
    /// plugin's library only after it has looked elsewhere.
    pub(super) fn check_companions(&mut self) {
        let case = self.case;
        for kind in ["tuner", "gin", "rma"] {
            let (variable, entries) = (variable(kind), self.entries(case.release, kind));
            let serves = |opened: &Opened| kind == "tuner" || opened.library.has_gin;
            let tried = Vec::from_iter(entries.iter().map(|names| self.open(names)));
            let setting = case.environment.describe(&variable);
            // An empty name stands for the job's main program, which the doctor cannot examine.
            let names_files =
                !entries.is_empty() && entries.iter().flatten().all(|it| !it.is_empty());
            if case.environment.users(&variable).is_some()
                && names_files
                && tried.iter().all(Result::is_err)
            {
                let error = tried.iter().filter_map(|it| it.as_ref().err()?.first()).next();
                let why = error.map_or("names no file that NCCL would find".to_owned(), |it| {
                    format!("does not load ({it})")
                });
                let what = format!("{setting} {why}, so NCCL goes on without it");
                self.report.warn(
                    (Check::Plugin, "companion-missing"),
                    what,
                    format!("correct {variable}, or unset it"),
                );
            }
            let found = tried.into_iter().flatten().find(serves);
            let cause = match found.filter(|opened| !opened.library.is_weft) {
                Some(other) => {
                    format!("NCCL loads {} ({setting}) in place of", other.path.display())
                }
                None if kind == "tuner" && entries.is_empty() && case.release.minor >= 28 => {
                    format!("{setting} turns off")
                }
                None => continue,
            };
            let fix = match case.environment.filled(&variable) {
                Some(_) => format!("unset {variable}, unless that is meant"),
                None => "take that file off the loader's path, unless that is meant".to_owned(),
            };
            if kind == "tuner" {
                self.report.warn((Check::Plugin, "tuner-other"), format!("{cause} {TUNER}"), fix);
            } else {
                let (severity, what) = (case.lacking(Feature::Gin), format!("{cause} Weft's GIN"));
                self.report.add(severity, (Check::Gin, "gin-other"), what, fix);
            }
        }
    }
}
