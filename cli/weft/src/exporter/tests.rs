//! Counts that must neither fall nor be taken twice, as processes come and go.

use weft_status::{Rail, Snapshot, Traffic};

use super::totals::Totals;
use crate::status::metrics::Metrics;

const START: u64 = 100;

fn process(started_unix_us: u64, nic: &str, sent_bytes: u64) -> Snapshot {
    let nics =
        vec![Rail { nic: nic.into(), traffic: Traffic { sent_bytes, ..Traffic::default() } }];
    Snapshot { started_unix_us, nics, ..Snapshot::default() }
}

/// The labels and the value of each series of sent bytes.
fn sent(totals: &Totals) -> Vec<String> {
    let mut metrics = Metrics::default();
    totals.export(&mut metrics);
    let text = metrics.encode().unwrap();
    let series = text.lines().filter_map(|line| line.strip_prefix("weft_nic_sent_bytes_total"));
    series.map(str::to_owned).collect()
}

#[test]
fn each_byte_since_the_start_counts_once() {
    let mut totals = Totals::since(START);
    for (pid, started, sent_bytes, total) in [
        (1, START - 1, 5000, 0),
        (1, START - 1, 5010, 10),
        (2, START + 1, 100, 110),
        // The last snapshot of a board that it has closed is read after the first of its next.
        (2, START + 1, 90, 110),
        (2, START + 1, 101, 111),
        // Another process has been given that id.
        (2, START + 2, 7, 118),
    ] {
        totals.add(pid, &process(started, "efa0-rdm", sent_bytes));
        assert_eq!(sent(&totals), [format!(r#"{{nic="efa0"}} {total}"#)]);
    }
    totals.forget(|_| true);
    assert_eq!(sent(&totals), [r#"{nic="efa0"} 118"#]);
}

#[test]
fn no_job_can_add_series_without_bound() {
    let mut totals = Totals::since(START);
    (0..1000).for_each(|pid| totals.add(pid, &process(START, &format!("n\"\n{pid}"), 1)));
    let sent = sent(&totals);
    assert_eq!(
        (sent.len(), &*sent[0], &*sent[64]),
        (65, r#"{nic="n\"\\n0"} 1"#, r#"{nic="other"} 936"#)
    );
}
