//! The times and their ratios, as a table, JSON or a plot.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::contestant::Contestant;
use super::job::Burst;
use crate::bench::plot::{Bar, Group, Panel, Plot};
use crate::bench::statistics::{Ratio, medians, percentile};
use crate::bench::table::{Table, number};
use crate::cuda;

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub nccl_version: String,
    /// Whether the CUDA driver was the stand-in of Weft's tests.
    pub stand_in: bool,
    pub rounds: u16,
    /// The plugin under test comes first. One that was dropped has no results.
    pub contestants: Vec<Contestant>,
    pub sizes: Vec<Row>,
    pub geometric_means: Vec<Mean>,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    #[serde(flatten)]
    pub burst: Burst,
    pub fastest_socket: Option<String>,
    pub results: Vec<Figure>,
}

/// The median of the rounds' medians, and their quartiles.
#[derive(Serialize, Deserialize)]
pub struct Figure {
    pub name: String,
    pub median_us: f64,
    pub p25_us: f64,
    pub p75_us: f64,
    /// The time of the plugin under test over this one's.
    pub ratio: Option<Ratio>,
    /// For a plugin: its time over that of the fastest socket at this size.
    pub over_socket: Option<Ratio>,
}

/// One contestant's geometric mean over all sizes.
#[derive(Serialize, Deserialize)]
pub struct Mean {
    pub name: String,
    pub us: f64,
    /// The mean of the plugin under test over this one's.
    pub ratio: Option<f64>,
}

impl Report {
    pub fn new(
        nccl_version: String,
        rounds: u16,
        bursts: &[Burst],
        contestants: Vec<Contestant>,
    ) -> Self {
        let finishers: Vec<_> = contestants.iter().filter(|it| it.failure.is_none()).collect();
        let has_tested = contestants[0].failure.is_none();
        let row = |(index, &burst)| Row::new(burst, index, &finishers, has_tested);
        let sizes: Vec<_> = bursts.iter().enumerate().map(row).collect();
        let mean_us = |column: usize| {
            let logarithms = sizes.iter().map(|row| row.results[column].median_us.ln());
            (logarithms.sum::<f64>() / sizes.len() as f64).exp()
        };
        let means = finishers.iter().enumerate().map(|(column, contestant)| Mean {
            name: contestant.name.clone(),
            us: mean_us(column),
            ratio: (has_tested && column > 0).then(|| mean_us(0) / mean_us(column)),
        });
        let (geometric_means, stand_in) = (means.collect(), cuda::is_stand_in());
        Self { nccl_version, stand_in, rounds, contestants, sizes, geometric_means }
    }

    pub fn dropped(&self) -> impl Iterator<Item = &Contestant> {
        self.contestants.iter().filter(|contestant| contestant.failure.is_some())
    }

    fn title(&self) -> String {
        let place = if self.stand_in { "a stand-in for a GPU" } else { "one GPU" };
        format!("All-reduce with NCCL {}, two ranks as threads on {place}", self.nccl_version)
    }

    pub fn plot(&self) -> Plot {
        let group = |row: &Row| Group {
            label: row.burst.size.to_string(),
            bars: (row.results.iter().enumerate())
                .map(|(series, it)| Bar {
                    series,
                    value: it.median_us,
                    spread: [it.p25_us, it.p75_us],
                })
                .collect(),
        };
        let halves = self.sizes.chunks(self.sizes.len().div_ceil(2));
        let panel = |rows: &[Row]| Panel {
            title: "µs per all-reduce".into(),
            groups: rows.iter().map(group).collect(),
        };
        Plot {
            title: self.title(),
            notes: vec![format!(
                "The median of {} rounds, with their middle half. Shorter is better, and each size \
                 has its own scale.",
                self.rounds
            )],
            series: self.geometric_means.iter().map(|mean| mean.name.clone()).collect(),
            panels: halves.map(panel).collect(),
        }
    }

    fn times(&self) -> Table {
        let means = &self.geometric_means;
        let mut table = Table::new(1, ["µs"].into_iter().chain(means.iter().map(|it| &*it.name)));
        for Row { burst, results, .. } in &self.sizes {
            table.row(labelled(burst.size, results.iter().map(|it| number(it.median_us))));
        }
        table.row(labelled("geometric mean", means.iter().map(|it| number(it.us))));
        let ratios = means.iter().map(|it| it.ratio.map_or(String::new(), |r| format!("{r:.2}x")));
        table.row(labelled(format!("{} over it", self.contestants[0].name), ratios));
        table
    }

    fn over_sockets(&self) -> Table {
        let plugins = self.sizes[0].results.iter().filter(|it| it.over_socket.is_some());
        let names = plugins.flat_map(|it| [&*it.name, "spread"]);
        let mut table = Table::new(2, ["Over the fastest socket", ""].into_iter().chain(names));
        for Row { burst, fastest_socket, results } in &self.sizes {
            let ratios = results.iter().filter_map(|it| it.over_socket).flat_map(|r| r.cells());
            table.row(labelled(
                burst.size,
                labelled(fastest_socket.as_deref().unwrap_or("none"), ratios),
            ));
        }
        table
    }
}

impl Row {
    fn new(burst: Burst, index: usize, finishers: &[&Contestant], has_tested: bool) -> Self {
        let time = |it: &Contestant, percent| percentile(&mut medians(&it.times[index]), percent);
        let ratio = |a: &Contestant, b: &Contestant| Ratio::new(&a.times[index], &b.times[index]);
        let sockets = finishers.iter().filter(|it| it.is_socket);
        let socket = sockets.min_by(|a, b| time(a, 50).total_cmp(&time(b, 50)));
        let results = finishers.iter().enumerate().map(|(column, it)| Figure {
            name: it.name.clone(),
            median_us: time(it, 50),
            p25_us: time(it, 25),
            p75_us: time(it, 75),
            ratio: (has_tested && column > 0).then(|| ratio(finishers[0], it)),
            over_socket: socket.filter(|_| !it.is_socket).map(|socket| ratio(it, socket)),
        });
        Self { burst, fastest_socket: socket.map(|it| it.name.clone()), results: results.collect() }
    }
}

fn labelled(
    label: impl ToString,
    cells: impl Iterator<Item = String>,
) -> impl Iterator<Item = String> {
    [label.to_string()].into_iter().chain(cells)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.title())?;
        for Contestant { name, network, provider, failure, .. } in &self.contestants {
            match (failure, network) {
                (None, Some(network)) => writeln!(f, "{name}: every channel via NET/{network}")?,
                _ => writeln!(f, "{name}: dropped")?,
            }
            provider.iter().try_for_each(|provider| writeln!(f, "  {provider}"))?;
        }
        if self.geometric_means.is_empty() {
            return Ok(());
        }
        writeln!(f, "\n{}\n{}", self.times(), self.over_sockets())?;
        writeln!(
            f,
            "Every sum was right. Each figure is the median of {} interleaved",
            self.rounds
        )?;
        writeln!(f, "rounds, with their middle half as the spread. Lower is better.")
    }
}
