//! Rails that are slow or down, on the simulator.

use serde_json::json;
use weft_host::{MemoryKind, log};
use weft_profiles::Profile;
use weft_tests::{Message, receive_all, send_all};

use super::*;
use crate::assert_contains;

/// Its first device has the NICs 0 to 3.
const PROFILE: &str = "p5";
const BAD_RAIL: usize = 2;

/// Rank 0 sends under `faults` until it has logged `warning`. Then `check` gets its port. Every
/// format must blame the bad rail alone, for being `state`.
fn impair(faults: &str, warning: &str, state: &str, check: impl Fn(&Value) + Sync) {
    look_for_promtool();
    let messages = Message::series([MIB; 2]);
    let test = prepare(Test::pair()).on(PROFILE, MemoryKind::Host).env_of(1, "EFA_SIM_HOST", "1");
    test.env("EFA_SIM_TIMEOUT_MS", if state == "down" { "50" } else { "5000" }).connected(
        |rank, comm| {
            rank.network().inject(faults).unwrap();
            let mut bytes = 0;
            until(|| {
                rank.tell(b"more");
                send_all(&comm, &messages);
                bytes += 2 * MIB as u64;
                log::take_warnings().into_iter().find(|line| line.contains(warning))
            });
            let (port, pid) =
                (own_port(|port| port["traffic"]["sent_bytes"] == bytes), process::id());
            assert_eq!(total(&port["rails"], "sent_bytes"), bytes);
            check(&port);

            let (findings, table) = (json(pid)["findings"].take(), show(pid, &[]));
            let nic = port["rails"][BAD_RAIL]["nic"].as_str().unwrap();
            let ibdev = Profile::named(PROFILE).unwrap().nics()[BAD_RAIL].ibdev.clone();
            assert_contains(nic, &ibdev);
            let found: Vec<_> =
                items(&findings).iter().map(|it| [&it["kind"], &it["nic"]]).collect();
            assert_eq!(found, [[&json!(format!("rail_{state}")), &json!(nic)]]);
            assert_contains(&table, &format!("rail {BAD_RAIL} ({ibdev}) is {state} to "));
            let peers = values(&metrics(pid), &format!("weft_rail_{state}_peers"), "");
            assert_eq!(peers, [0.0, 0.0, 1.0, 0.0]);
            eprintln!("{table}");
            rank.tell(&[]);
            log::take();
        },
        |rank, comm| {
            while !rank.hear().is_empty() {
                receive_all(&comm, &messages);
            }
            log::take();
        },
    );
}

#[test]
fn a_rail_that_is_ten_times_slower_is_singled_out() {
    let faults = "nic 0 slow 30; nic 1 slow 30; nic 2 slow 3; nic 3 slow 30";
    impair(faults, "is slow", "slow", |port| {
        let lanes = items(&port["peers"][0]["lanes"]).iter();
        let mut speeds: Vec<_> = lanes.map(|it| it["bytes_per_second"].as_u64().unwrap()).collect();
        let slow = speeds.remove(BAD_RAIL);
        assert!(speeds.iter().all(|&speed| speed > slow), "{slow} against {speeds:?}");
    });
}

#[test]
fn a_rail_that_is_down_has_the_errors_and_the_retries() {
    impair("nic 2 down", "has failed", "down", |port| {
        for count in ["errors", "retries"] {
            assert_ne!(port["rails"][BAD_RAIL]["traffic"][count], 0, "{port:#}");
            assert_eq!(port["rails"][BAD_RAIL]["traffic"][count], total(&port["rails"], count));
        }
    });
}
