//! Telling the user how the rails fare, without a line for each of a thousand peers.

use std::fmt;

use weft_protocol::{MAX_RAILS, RailChange};

/// How often each rail has failed, recovered, slowed and sped up, over all peers.
#[derive(Default)]
pub(crate) struct Health([[u64; 4]; MAX_RAILS]);

impl Health {
    /// Logs the first four changes of each kind on a rail, and then one at each power of two.
    pub(super) fn report(&mut self, rail: u8, nic: &str, host: &str, change: &RailChange) {
        let (kind, what) = match change {
            RailChange::Failed(error) => {
                (0, format!("has failed, so the others are tried ({error})"))
            }
            RailChange::Recovered => (1, "has recovered".to_owned()),
            RailChange::Slow => {
                (2, "is slow, and gets less traffic; check that NIC and its link".to_owned())
            }
            RailChange::Fast => (3, "is fast again".to_owned()),
        };
        let count = &mut self.0[usize::from(rail)][kind];
        *count += 1;
        let line = format!("rail {rail} ({nic}) to {host} {what} (time {count} for this rail)");
        match change {
            _ if *count > 4 && !count.is_power_of_two() => {}
            RailChange::Failed(_) | RailChange::Slow => log::warn!("{line}"),
            RailChange::Recovered | RailChange::Fast => log::info!("{line}"),
        }
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total = |kind: usize| self.0.iter().map(|counts| counts[kind]).sum::<u64>();
        write!(f, "{} rail failures, {} recoveries, {} slowdowns", total(0), total(1), total(2))
    }
}
