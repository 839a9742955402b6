//! A report as people read it: tables, or a plot.

use std::fmt;

use super::{Figures, Kind, Metric, Report, Row};
use crate::bench::plot::{Bar, Group, Panel, Plot};
use crate::bench::statistics::Ratio;
use crate::bench::table::{Table, number};

impl Kind {
    fn title(&self) -> &'static str {
        match self.measure {
            Metric::Latency => "One-way latency",
            Metric::Ahead => "One-way latency, with receives posted ahead",
            Metric::Stream => "Streaming",
            Metric::Rate => "Message rate",
            Metric::Peers => "Many peers to one",
            Metric::Idle => "Latency beside idle connections",
            Metric::StartTime => "Time to the first message",
            Metric::StartMemory => "Resident memory by then",
            Metric::SetupTime => "Connection set-up",
            Metric::SetupMemory => "Resident memory",
        }
    }

    /// What tells this row from the others under the same title.
    fn label(&self) -> String {
        let count = self.connections;
        match self.measure {
            Metric::Latency | Metric::Ahead | Metric::Stream | Metric::Rate => self.size(),
            Metric::Peers => format!("{count} × {}", self.size()),
            Metric::Idle => format!("{count} idle"),
            Metric::StartTime | Metric::StartMemory => "start".into(),
            Metric::SetupTime | Metric::SetupMemory => format!("{count} pairs"),
        }
    }

    /// The unit to show, and how many µs or KiB it has.
    fn unit(&self) -> (&'static str, f64) {
        match self.measure {
            Metric::Latency | Metric::Ahead | Metric::Idle => ("median µs", 1.0),
            Metric::Stream | Metric::Rate | Metric::Peers => ("µs each", 1.0),
            Metric::StartTime => ("ms", 1e3),
            Metric::StartMemory => ("MiB", 1024.0),
            Metric::SetupTime => ("µs a pair", 1.0),
            Metric::SetupMemory => ("KiB a pair", 1.0),
        }
    }

    /// The unit and the value of the figure that is shown beside the median.
    fn second(&self, figures: &Figures) -> (&'static str, Option<f64>) {
        let (median, pairs) = (figures.median, self.connections as f64);
        match self.measure {
            Metric::Latency | Metric::Ahead | Metric::Idle => ("p99 µs", figures.p99),
            Metric::Rate => ("million/s", Some(1.0 / median)),
            Metric::Stream | Metric::Peers => {
                ("GB/s", self.bytes.map(|size| size.0 as f64 / median / 1e3))
            }
            Metric::SetupTime => ("ms in all", Some(median * pairs / 1e3)),
            Metric::SetupMemory => ("MiB in all", Some(median * pairs / 1024.0)),
            Metric::StartTime | Metric::StartMemory => ("", None),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.title(), self.label())
    }
}

impl Report {
    pub fn plot(&self) -> Plot {
        let panels = self.sections().map(|rows| {
            let (unit, scale) = rows[0].kind.unit();
            let bar = |(series, it): (usize, &Figures)| Bar {
                series,
                value: it.median / scale,
                spread: [it.p25 / scale, it.p75 / scale],
            };
            let groups = rows.iter().map(|row| Group {
                label: row.kind.label(),
                bars: row.figures.iter().enumerate().map(bar).collect(),
            });
            Panel { title: format!("{}, {unit}", rows[0].kind.title()), groups: groups.collect() }
        });
        let key = "Shorter is better. A line spans the middle half of the rounds.";
        Plot {
            title: "weft bench".into(),
            notes: self.rig().into_iter().chain([key.into()]).collect(),
            series: self.contestants.iter().map(|it| it.name.clone()).collect(),
            panels: panels.collect(),
        }
    }

    fn sections(&self) -> impl Iterator<Item = &[Row]> {
        self.results.chunk_by(|a, b| a.kind.measure == b.kind.measure)
    }

    fn rig(&self) -> Vec<String> {
        let place = if self.hosts == 1 { "two processes on this host" } else { "two hosts" };
        let buffers = self.buffers;
        let simulated = self.simulator.iter().map(|profile| {
            let rig = crate::bench::simulator::rig();
            format!("On {rig}, as {profile}: these figures say nothing about EFA hardware.")
        });
        let first =
            format!("Through table v{}, with {buffers} buffers, between {place}.", self.table);
        [first].into_iter().chain(simulated).collect()
    }

    fn table(&self, rows: &[Row]) -> Table {
        let kind = rows[0].kind;
        let ((unit, scale), (second, _)) = (kind.unit(), kind.second(&rows[0].figures[0]));
        let ratio = format!("{}/this", self.contestants[0].name);
        let heading = ["", "", unit, second, "NIC ops", &ratio, "spread", "growth", "spread"];
        let mut table = Table::new(2, heading);
        let cells = |ratio: Option<Ratio>| ratio.as_ref().map(Ratio::cells).unwrap_or_default();
        for row in rows {
            let mut label = Some(row.kind.label());
            for it in &row.figures {
                let names = [label.take().unwrap_or_default(), it.name.clone()];
                let values = [Some(it.median / scale), row.kind.second(it).1, it.nic_operations];
                let values = values.map(|value| value.map(number).unwrap_or_default());
                table.row([&names[..], &values, &cells(it.ratio), &cells(it.growth)].concat());
            }
        }
        table
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n", self.rig().join("\n"))?;
        for it in &self.contestants {
            let mut lines = vec![match (&it.path, &it.identity.device) {
                (Some(path), Some(device)) => format!("{}, device {device}", path.display()),
                (Some(path), None) => path.display().to_string(),
                (None, _) => "one bare socket, busy-polled".into(),
            }];
            lines.extend(it.identity.init_log.iter().find(|l| l.contains("provider ")).cloned());
            lines.extend(it.env.iter().map(|(name, value)| format!("{name}={value}")));
            let width = self.contestants.iter().map(|it| it.name.len()).max().unwrap_or(0);
            writeln!(f, "{:width$}  {}", it.name, lines.join(&format!("\n{:width$}  ", "")))?;
        }
        for rows in self.sections() {
            let Row { kind, rounds, .. } = rows[0];
            let window = kind.window.filter(|&window| window > 1).map(|n| format!("window {n}, "));
            let (title, window) = (kind.title(), window.unwrap_or_default());
            let noun = if rounds == 1 { "round" } else { "rounds" };
            write!(f, "\n{title} ({window}{rounds} {noun})\n{}", self.table(rows))?;
        }
        writeln!(
            f,
            "\nEvery byte arrived intact. Ratios are of times or of memory, so below 1 is in {}'s \
             favour.\nEach is the median of the interleaved rounds, with their middle half as the spread.",
            self.contestants[0].name
        )?;
        if self.results.iter().flat_map(|row| &row.figures).any(|it| it.growth.is_some()) {
            writeln!(
                f,
                "Growth is a contestant's figure over its own with the fewest connections."
            )?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "{note}"))
    }
}
