//! What the doctor found, as text and as JSON.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use anstyle::{AnsiColor, Style};
use serde::Serialize;

use super::case::{Case, Feature};
use super::tree::{self, Device, Gpu};
use crate::severity::Severity;
use crate::text::printable;

/// What a line of the report is about, in the order of the lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Check {
    Plugin,
    Nccl,
    Variables,
    Libfabric,
    Efa,
    Gpu,
    Memlock,
    Network,
    Gin,
    Loopback,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Skipped,
    Warning,
    Error,
}

#[derive(Serialize)]
struct Line {
    status: Status,
    summary: String,
}

#[derive(Serialize)]
struct Problem {
    /// The kind of problem, for programs. `docs/reference/commands.md` lists them.
    id: &'static str,
    check: Check,
    severity: Severity,
    message: String,
    fix: String,
}

#[derive(Default, Serialize)]
pub struct Report {
    /// Whether there is no error.
    pub ok: bool,
    /// Whether NCCL would load Weft, and get a working network from it.
    pub uses_weft: bool,
    version: &'static str,
    host: String,
    instance_type: Option<String>,
    required: Vec<Feature>,
    /// The library that was examined.
    pub plugin: Option<String>,
    /// The NCCL that a job would load.
    pub nccl: Option<String>,
    pub nccl_version: Option<String>,
    pub libfabric_version: Option<String>,
    pub provider: Option<String>,
    pub fabric: Option<String>,
    pub gpudirect: bool,
    /// The sum of the devices' speeds, if they are EFA devices.
    line_rate_mbps: Option<u64>,
    pub gpus: Vec<Gpu>,
    pub devices: Vec<Device>,
    checks: BTreeMap<Check, Line>,
    problems: Vec<Problem>,
    /// Phrases that identify those of the plugin's warnings that a problem in this report already
    /// explains.
    #[serde(skip)]
    explained: Vec<String>,
}

impl Report {
    pub(super) fn new(case: &Case<'_>) -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION"),
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            instance_type: case.host.instance_type().map(Into::into),
            required: case.options.require.clone(),
            ..Self::default()
        }
    }

    /// Says what `check` found. Its status follows from its problems.
    pub fn sum_up(&mut self, check: Check, summary: impl Display) {
        self.checks.insert(check, Line { status: Status::Ok, summary: printable(summary) });
    }

    pub fn skip(&mut self, check: Check, why: impl Display) {
        self.checks.insert(check, Line { status: Status::Skipped, summary: printable(why) });
    }

    pub fn add(
        &mut self,
        severity: Severity,
        (check, id): (Check, &'static str),
        message: impl Display,
        fix: impl Display,
    ) {
        let (message, fix) = (printable(message), printable(fix));
        if self.problems.iter().all(|known| known.message != message) {
            self.problems.push(Problem { id, check, severity, message, fix });
        }
    }

    pub fn error(&mut self, kind: (Check, &'static str), message: impl Display, fix: impl Display) {
        self.add(Severity::Error, kind, message, fix);
    }

    pub fn warn(&mut self, kind: (Check, &'static str), message: impl Display, fix: impl Display) {
        self.add(Severity::Warning, kind, message, fix);
    }

    pub fn has_error(&self, check: Check) -> bool {
        self.problems.iter().any(|it| it.check == check && it.severity == Severity::Error)
    }

    pub fn has_problem(&self, id: &str) -> bool {
        self.problems.iter().any(|problem| problem.id == id)
    }

    /// Hides the plugin's warnings that contain `part`, since they would only repeat a problem.
    pub fn explain(&mut self, part: impl Display) {
        self.explained.push(part.to_string());
    }

    pub fn is_explained(&self, warning: &str) -> bool {
        // NCCL's logger cuts a long line short.
        self.explained.iter().any(|part| warning.contains(part) || part.starts_with(warning))
    }

    pub fn set_tree(&mut self, devices: Vec<Device>) {
        let is_efa = self.provider.as_deref().is_none_or(|provider| provider == "efa");
        let speeds = devices.iter().map(|device| u64::from(device.speed_mbps));
        self.line_rate_mbps = speeds.reduce(u64::saturating_add).filter(|_| is_efa);
        self.devices = devices;
    }

    pub fn conclude(&mut self, network_works: bool) {
        self.problems.sort_by_key(|problem| (problem.severity, problem.check));
        for problem in self.problems.iter().rev() {
            if let Some(line) = self.checks.get_mut(&problem.check) {
                line.status = problem.severity.into();
            }
        }
        // The probes ran without the fatal variables, but a job would have them.
        self.uses_weft &= network_works && !self.has_error(Check::Variables);
        self.ok = self.uses_weft && self.problems.iter().all(|it| it.severity != Severity::Error);
    }

    fn verdict(&self) -> String {
        let over = match self.provider.as_deref() {
            Some("efa") => "EFA",
            Some("net") => "tcp, through libfabric's net provider",
            provider => provider.unwrap_or("an unknown provider"),
        };
        match (self.uses_weft, self.ok) {
            (true, true) => format!("NCCL would use Weft, over {over}."),
            (true, false) => format!("NCCL would use Weft, over {over}, but not as it should."),
            (false, _) => "NCCL would not run on Weft.".to_owned(),
        }
    }
}

impl From<Severity> for Status {
    fn from(severity: Severity) -> Self {
        match severity {
            Severity::Error => Self::Error,
            Severity::Warning => Self::Warning,
        }
    }
}

impl Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (word, style) = match self {
            Self::Ok => ("ok", AnsiColor::Green.on_default()),
            Self::Skipped => ("skipped", Style::new().dimmed()),
            Self::Warning => return Severity::Warning.fmt(f),
            Self::Error => return Severity::Error.fmt(f),
        };
        write!(f, "{style}{word:<7}{style:#}")
    }
}

impl Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self {
            Self::Libfabric => "libfabric".to_owned(),
            Self::Nccl | Self::Efa | Self::Gpu | Self::Gin => format!("{self:?}").to_uppercase(),
            _ => format!("{self:?}"),
        })
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = |f: &mut fmt::Formatter<'_>, (check, line): (&Check, &Line)| {
            writeln!(f, "{}  {check:<9}  {}", line.status, line.summary)
        };
        self.checks.range(..Check::Loopback).try_for_each(|check| line(f, check))?;
        if !self.devices.is_empty() {
            let name = printable(self.instance_type.as_deref().unwrap_or("This host"));
            let rate = self.line_rate_mbps.map(|mbps| format!(": expect {}", tree::rate(mbps)));
            writeln!(f, "\n{name}{}", rate.unwrap_or_default())?;
            writeln!(f, "{}", tree::draw(&self.gpus, &self.devices))?;
        }
        self.checks.range(Check::Loopback..).try_for_each(|check| line(f, check))?;
        for Problem { id, severity, message, fix, .. } in &self.problems {
            writeln!(f, "\n{severity}  {message} [{id}]\n    fix  {fix}")?;
        }
        let bold = Style::new().bold();
        writeln!(f, "\n{bold}{}{bold:#}", self.verdict())
    }
}
