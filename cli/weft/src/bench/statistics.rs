//! From samples to medians, and to ratios with their spread.

use serde::{Deserialize, Serialize};

/// The samples of one test and contestant, by round. A round of latency has one sample for each
/// message, and any other round has just one.
pub type Rounds = Vec<Vec<f64>>;

/// One contestant's figure over another's, taken in each round: the median and the quartiles.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ratio {
    pub median: f64,
    pub p25: f64,
    pub p75: f64,
}

impl Ratio {
    pub fn new(over: &Rounds, under: &Rounds) -> Self {
        let rounds = medians(over).into_iter().zip(medians(under));
        let mut ratios: Vec<_> = rounds.map(|(a, b)| a / b).collect();
        let [p25, median, p75] = [25, 50, 75].map(|percent| percentile(&mut ratios, percent));
        Self { median, p25, p75 }
    }

    /// The median and the spread, for a table.
    pub fn cells(&self) -> [String; 2] {
        [format!("{:.2}x", self.median), format!("{:.2} to {:.2}", self.p25, self.p75)]
    }
}

/// The median of each round.
pub fn medians(rounds: &Rounds) -> Vec<f64> {
    rounds.iter().map(|samples| percentile(&mut samples.clone(), 50)).collect()
}

/// The percentile by nearest rank: the least of `values` that `percent` of them do not exceed.
pub fn percentile(values: &mut [f64], percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() * percent).div_ceil(100) - 1]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_go_by_nearest_rank() {
        let mut values: Vec<_> = (1..=200).rev().map(f64::from).collect();
        assert_eq!(percentile(&mut values, 50), 100.0);
        assert_eq!(percentile(&mut values, 99), 198.0);
        assert_eq!(percentile(&mut [7.0], 25), 7.0);
    }

    #[test]
    fn a_round_that_is_slow_for_both_does_not_move_the_ratio() {
        let plugin = vec![vec![3.0, 3.0, 99.0], vec![300.0], vec![4.0]];
        let socket = vec![vec![2.0, 2.0, 2.0], vec![200.0], vec![2.0]];
        let (median, p25, p75) = (1.5, 1.5, 2.0);
        assert_eq!(Ratio::new(&plugin, &socket), Ratio { median, p25, p75 });
    }
}
