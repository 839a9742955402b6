//! From times to figures, as a table or as JSON.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use weft_host::gin::Version;

use super::job::{Job, UNBATCHED, WORDS};
use super::rank::Outcome;
use crate::bench::plan::{Measure, Test};
use crate::bench::statistics::{Ratio, Rounds, percentile};
use crate::bench::table::{Table, number};
use crate::size::Size;

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub plugin: PathBuf,
    pub table: String,
    pub device: String,
    pub log: Vec<String>,
    pub rounds: u16,
    pub contexts: u8,
    pub round_trips: Vec<Comparison>,
    pub streams: Vec<Comparison>,
    pub host_signals: Vec<Rate>,
    pub gpu_signals: GpuSignals,
}

/// The median time of a round trip, or of one message of a stream.
#[derive(Serialize, Deserialize)]
pub struct Comparison {
    pub bytes: Size,
    pub gin_us: f64,
    pub net_us: f64,
    /// GIN's time over the net table's.
    pub ratio: Ratio,
}

#[derive(Serialize, Deserialize)]
pub struct Rate {
    pub words: usize,
    pub per_s: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Batching {
    pub words: usize,
    pub per_s: f64,
    pub unbatched_per_s: f64,
    /// The default's rate over the rate without batching.
    pub ratio: Ratio,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GpuSignals {
    /// Why the GPU window was skipped.
    Skipped(String),
    Measured {
        is_stand_in: bool,
        log: Vec<String>,
        rates: Vec<Batching>,
    },
}

impl GpuSignals {
    pub fn new(batched: Outcome, unbatched: &Outcome, is_stand_in: bool) -> Self {
        let rows = WORDS.into_iter().zip(batched.signals.iter().zip(&unbatched.signals));
        let rates = rows.map(|(words, (batched, unbatched))| Batching {
            words,
            per_s: per_second(batched),
            unbatched_per_s: per_second(unbatched),
            ratio: Ratio::new(unbatched, batched),
        });
        Self::Measured { is_stand_in, rates: rates.collect(), log: batched.log }
    }
}

impl Report {
    pub fn new(table: Version, job: Job, host: Outcome, gpu_signals: GpuSignals) -> Self {
        let compare = |measure| {
            let rows =
                job.tests.iter().zip(&host.times).filter(|(test, _)| test.measure == measure);
            rows.map(|(test, [gin, net])| Comparison::new(test, gin, net)).collect()
        };
        let rates = WORDS.into_iter().zip(&host.signals);
        Self {
            round_trips: compare(Measure::Latency),
            streams: compare(Measure::Stream),
            host_signals: rates
                .map(|(words, times)| Rate { words, per_s: per_second(times) })
                .collect(),
            gpu_signals,
            plugin: job.plugin,
            table: table.to_string(),
            device: host.device_name,
            log: host.log,
            rounds: job.rounds,
            contexts: job.contexts,
        }
    }
}

impl Comparison {
    fn new(test: &Test, gin: &Rounds, net: &Rounds) -> Self {
        // A latency is timed as half of a round trip.
        let legs = if test.measure == Measure::Latency { 2.0 } else { 1.0 };
        let (gin_us, net_us) = (legs * median(gin), legs * median(net));
        Self { bytes: test.size, gin_us, net_us, ratio: Ratio::new(gin, net) }
    }
}

fn median(times: &Rounds) -> f64 {
    percentile(&mut times.concat(), 50)
}

fn per_second(times: &Rounds) -> f64 {
    1e6 / median(times)
}

fn words(count: usize) -> String {
    format!("{count} word{}", if count == 1 { "" } else { "s" })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (path, table, device) = (self.plugin.display(), &self.table, &self.device);
        writeln!(f, "{path}: table {table}, device {device}, two processes on this host")?;
        if let Some(line) = self.log.iter().find(|line| line.contains("provider ")) {
            writeln!(f, "{line}")?;
        }
        for (title, rows) in
            [("Round trip, µs", &self.round_trips), ("Streaming, µs each", &self.streams)]
        {
            let heading = [title, "put with signal", "send and receive", "ratio", "spread"];
            let mut table = Table::new(1, heading);
            for Comparison { bytes, gin_us, net_us, ratio } in rows {
                let times = [bytes.to_string(), number(*gin_us), number(*net_us)];
                table.row(times.into_iter().chain(ratio.cells()));
            }
            write!(f, "\n{table}")?;
        }
        let mut table = Table::new(1, ["Into a host window", "signals a second"]);
        for rate in &self.host_signals {
            table.row([words(rate.words), number(rate.per_s)]);
        }
        write!(f, "\n{table}")?;
        writeln!(
            f,
            "\n{}\nEvery byte and every signal arrived. Figures are the median of {} rounds, with \
             their middle half\nas the spread. Signals are posted on {} contexts, one each in a turn.",
            self.gpu_signals, self.rounds, self.contexts
        )
    }
}

impl fmt::Display for GpuSignals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (is_stand_in, log, rates) = match self {
            Self::Skipped(reason) => return writeln!(f, "Skipped the GPU window: {reason}"),
            Self::Measured { is_stand_in, log, rates } => (*is_stand_in, log, rates),
        };
        let (setting, value) = UNBATCHED;
        writeln!(f, "Signals a second, into a GPU window, by default and with {setting}={value}")?;
        let mut table = Table::new(1, ["", "batched", "one by one", "ratio", "spread"]);
        for Batching { words: count, per_s, unbatched_per_s, ratio } in rates {
            let rates = [words(*count), number(*per_s), number(*unbatched_per_s)];
            table.row(rates.into_iter().chain(ratio.cells()));
        }
        write!(f, "{table}")?;
        if let Some(line) = log.iter().find(|line| line.contains("signals go through")) {
            writeln!(f, "{line}")?;
        }
        if is_stand_in {
            writeln!(f, "The CUDA driver is a stand-in, so these rates say nothing about a GPU.")?;
        }
        Ok(())
    }
}
