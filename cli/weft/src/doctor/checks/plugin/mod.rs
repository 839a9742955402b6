//! Which library NCCL would take as its network, and as its tuner and for GIN.

mod missing;
mod opening;
mod risks;

use std::path::PathBuf;

use self::opening::{Opened, Search, later_copies};
use crate::doctor::case::Case;
use crate::doctor::probe::{Prober, Target};
use crate::doctor::report::{Check, Report};
use crate::locate;
use crate::selection::{LIBRARY_PATH, NET, NET_PLUGIN};

const REPAIR: &str = "install what it needs, or a build for this system; `ldd` shows more";

/// Gives the copy of Weft to examine: the one that NCCL would load, or else the one that came with
/// this program.
pub fn plugin(case: &Case<'_>, prober: &Prober<'_>, report: &mut Report) -> Option<Target> {
    let installed = locate::plugin(None).ok();
    let mut search = Search { case, prober, report, installed, has_cause: false };
    let chosen = search.choose();
    search.report.uses_weft = chosen.is_some() && !search.report.has_error(Check::Plugin);
    let weft = match chosen {
        Some(weft) => {
            search.check_choice(&weft);
            Some(weft)
        }
        None => search.fall_back(),
    };
    let target = weft.as_ref().and_then(Opened::target);
    search.check_net_name();
    search.check_companions();
    search.report.plugin = weft.map(|weft| weft.path.display().to_string());
    target
}

impl Search<'_> {
    /// Tries the entries of `NCCL_NET_PLUGIN` as NCCL does, until it comes to Weft or to another
    /// plugin that NCCL would take.
    fn choose(&mut self) -> Option<Opened> {
        let entries = self.entries(self.case.release, "net");
        let mut obstacles = Vec::new();
        for (index, names) in entries.iter().enumerate() {
            let opened = match self.open(names) {
                Ok(opened) if opened.library.is_weft && opened.library.net.is_some() => {
                    return Some(opened);
                }
                Ok(opened) => opened,
                Err(errors) => {
                    obstacles.extend(
                        errors.iter().map(|it| ("plugin-broken", cannot_load(it), REPAIR.into())),
                    );
                    continue;
                }
            };
            let path = opened.path.display();
            let (Some((_, name)), Some(target)) = (&opened.library.net, opened.target()) else {
                let what = format!("{path} has no net table that NCCL {} knows", self.case.release);
                obstacles.push(("plugin-broken", what, self.how_to_select()));
                continue;
            };
            let setting = self.case.environment.describe(NET_PLUGIN);
            let what = format!("NCCL loads {path}, which is {name} and not Weft ({setting})");
            obstacles.push(match self.hidden_weft(&opened) {
                Some(weft) => {
                    let weft = weft.display();
                    let fix = format!("remove it, or put {weft}'s folder first in {LIBRARY_PATH}");
                    ("plugin-shadowed", what, fix)
                }
                None => ("plugin-other", what, self.how_to_select()),
            });
            let is_wanted =
                self.case.environment.get(NET).is_none_or(|it| it.eq_ignore_ascii_case(name));
            if is_wanted && index + 1 < entries.len() && self.prober.network(&target).found.works()
            {
                break;
            }
        }
        for (id, message, fix) in obstacles {
            self.report.error((Check::Plugin, id), message, fix);
            self.has_cause = true;
        }
        if !self.has_cause {
            self.report_missing(&entries);
        }
        None
    }

    /// Finds a copy of Weft that has the same file name as `opened`, and comes later on the
    /// loader's path.
    fn hidden_weft(&self, opened: &Opened) -> Option<PathBuf> {
        let is_weft = |path: &PathBuf| self.prober.library(path.as_ref(), 0).found.is_weft;
        later_copies(opened).into_iter().find(is_weft)
    }

    fn fall_back(&mut self) -> Option<Opened> {
        let opened = self.installed.clone().map(|path| self.open(&[path.into()]));
        for error in opened.iter().filter_map(|opened| opened.as_ref().err()).flatten() {
            self.report.error((Check::Plugin, "plugin-broken"), cannot_load(error), REPAIR);
        }
        let weft = opened.and_then(Result::ok).filter(|weft| weft.library.is_weft);
        let instead = weft.as_ref().map(|weft| format!("; examining {}", weft.path.display()));
        let summary = format!("NCCL would not load Weft{}", instead.unwrap_or_default());
        self.report.sum_up(Check::Plugin, summary);
        weft
    }
}

fn cannot_load(error: &str) -> String {
    format!("NCCL cannot load the plugin: {error}")
}
