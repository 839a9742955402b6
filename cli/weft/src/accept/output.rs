//! What a run printed: nccl-tests' rows, and the lines of NCCL's log that show what carried them.
//!
//! The logs of a large job are gigabytes, so they are read line by line, and little is kept.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result};
use regex_lite::Regex;

use super::patterns::patterns;
use super::trials::WRONG_VALUES;
use crate::status::tags::Joiner;

const MAX_LINE_BYTES: usize = 64 << 10;
/// The most sizes, networks or providers that are kept. A sweep has at most 64 sizes.
const MAX_KEPT: usize = 100;

const NUMBER: &str = r"(?:\d+(?:\.\d+)?(?:e[+-]\d+)?|-?nan|inf)";

patterns! {
    /// A row of results. It has the size, and then the time, algbw, busbw and the count of wrong
    /// values, first out of place and then in place. A label of `srun` may come before it.
    ROW = &{
        let result = format!(r" +({NUMBER}) +{NUMBER} +({NUMBER}) +({NUMBER}|N/A)");
        format!(r"(?:^|[\s:\]])(\d{{1,19}}) +\d+ +[a-z].*?{result}{result}\s*$")
    };
    VERDICT = r"Out of bounds values\s*: (\d+)";
    LOWERED = r"Reducing maxBytes to (\d+)";
    CHANNEL = r" via NET/([\w ]+)/\d";
    INIT = r"NET/Weft \S+ provider ([\w;]+),(?:.* (\d+) devices?,.* (\d+)(?:\.\d+)? Gb/s)?";
    OTHER_PROVIDER = r"(?i)Selected provider is ([\w;]+)";
}

/// The result of one size, either out of place or in place.
#[derive(Clone, Copy)]
pub struct Figure {
    pub time_us: f64,
    pub bus_gbps: f64,
}

/// The devices of one rank's host.
#[derive(Clone, Copy, Default)]
pub struct Devices {
    pub count: u32,
    pub gbps_each: u32,
}

impl Devices {
    pub fn gbps(self) -> f64 {
        f64::from(self.count) * f64::from(self.gbps_each)
    }
}

#[derive(Default)]
pub struct Output {
    /// For each size, the result out of place and the result in place.
    pub figures: BTreeMap<u64, [Figure; 2]>,
    /// Whether nccl-tests has printed its heading, and so has promised a row for each size.
    pub has_heading: bool,
    /// The largest size that nccl-tests will run, if it has found too little memory for more.
    pub lowered_max_bytes: Option<u64>,
    /// The first size that had wrong values.
    pub wrong_at: Option<u64>,
    /// Whether a row was not checked, or has a figure that is no number.
    pub has_gaps: bool,
    /// Whether the last line of nccl-tests reports wrong values, or `None` if that line never came.
    pub has_wrong_values: Option<bool>,
    /// The networks that NCCL's channels went through.
    pub networks: BTreeSet<String>,
    /// Whether Weft has logged its start. It may go by another plugin's name in `networks`.
    pub has_weft: bool,
    /// The libfabric providers that the plugin says it uses.
    pub providers: BTreeSet<String>,
    /// The devices of the host with the most bandwidth. Hosts with less are held to that too.
    pub devices: Option<Devices>,
    pub first_warning: Option<String>,
    /// The error that a rank of `weft accept` itself has printed.
    pub error: Option<String>,
    pub failed_rail: Option<String>,
}

impl Output {
    pub fn read(paths: [&Path; 2]) -> Result<Self> {
        let mut output = Self::default();
        for path in paths {
            let file =
                File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
            let (mut reader, mut line) = (BufReader::new(file), Vec::new());
            let mut joiner = Joiner::new(MAX_LINE_BYTES);
            let mut add = |_tag: &str, line: &str| output.add(line.trim_end());
            while reader.by_ref().take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut line)? > 0 {
                joiner.add(&String::from_utf8_lossy(&line), &mut add);
                line.clear();
            }
            joiner.finish(add);
        }
        Ok(output)
    }

    fn add(&mut self, line: &str) {
        self.add_log(line);
        if line.contains("NCCL INFO") || line.contains("NCCL WARN") {
            return;
        }
        if let Some((_, error)) = line.split_once("weft: ") {
            // The other ranks may report the loss of a rank before that rank reports its wrong
            // values.
            if self.error.is_none() || error.ends_with(WRONG_VALUES) {
                self.error = Some(error.into());
            }
        } else if line.contains(" minBytes ") {
            self.has_heading = true;
        } else if let Some(lowered) = LOWERED.captures(line) {
            self.lowered_max_bytes = lowered[1].parse().ok();
        } else if let Some(verdict) = VERDICT.captures(line) {
            *self.has_wrong_values.get_or_insert(false) |= verdict[1].bytes().any(|it| it != b'0');
        } else if let Some(row) = ROW.captures(line) {
            let number = |group: usize| row[group].parse::<f64>().ok();
            self.add_row(row[1].parse().unwrap_or(u64::MAX), [2, 3, 4, 5, 6, 7].map(number));
        }
    }

    fn add_row(&mut self, size: u64, columns: [Option<f64>; 6]) {
        let [time, bus, check, time_in_place, bus_in_place, check_in_place] = columns;
        // In old releases of nccl-tests this column is the largest rounding error, and the last
        // line says whether that is too large.
        if [check, check_in_place].into_iter().flatten().any(|it| it >= 1.0 || it.is_nan()) {
            self.wrong_at.get_or_insert(size);
        }
        let figure = |time: Option<f64>, bus: Option<f64>| {
            let [time_us, bus] = [time, bus].map(|it| it.filter(|it| it.is_finite()));
            Some(Figure { time_us: time_us?, bus_gbps: 8.0 * bus? })
        };
        // All-to-all checks nothing in place. A size too small to share among the ranks becomes 0.
        match (check, figure(time, bus), figure(time_in_place, bus_in_place)) {
            (Some(_), ..) if size == 0 => {}
            (Some(_), Some(apart), Some(in_place)) if self.figures.len() < MAX_KEPT => {
                self.keep_best(size, [apart, in_place]);
            }
            _ => self.has_gaps = true,
        }
    }

    /// Keeps each of `figures` if it is faster than the one that is known for that size.
    pub fn keep_best(&mut self, size: u64, figures: [Figure; 2]) {
        for (best, new) in self.figures.entry(size).or_insert(figures).iter_mut().zip(figures) {
            if new.time_us < best.time_us {
                *best = new;
            }
        }
    }

    fn add_log(&mut self, line: &str) {
        let keep = |names: &mut BTreeSet<String>, name: &str| {
            if names.len() < MAX_KEPT {
                names.insert(name.into());
            }
        };
        // A search for a word is far cheaper than a match.
        let find = |word, pattern: &Regex| line.contains(word).then(|| pattern.captures(line))?;
        if let Some((_, warning)) = line.split_once("NCCL WARN ") {
            self.first_warning.get_or_insert_with(|| warning.into());
            if warning.contains("rail ") && warning.contains(" has failed") {
                self.failed_rail.get_or_insert_with(|| warning.into());
            }
        } else if let Some(channel) = find(" via NET/", &CHANNEL) {
            keep(&mut self.networks, &channel[1]);
        } else if let Some(init) = find(": provider ", &INIT) {
            self.has_weft = true;
            keep(&mut self.providers, &init[1]);
            let number = |group| init.get(group)?.as_str().parse().ok();
            if let (Some(count), Some(gbps_each)) = (number(2), number(3)) {
                let all = self.devices.into_iter().chain([Devices { count, gbps_each }]);
                self.devices = all.max_by(|one, other| one.gbps().total_cmp(&other.gbps()));
            }
        } else if let Some(other) = find("rovider is ", &OTHER_PROVIDER) {
            keep(&mut self.providers, &other[1]);
        }
    }
}
