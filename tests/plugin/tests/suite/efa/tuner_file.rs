//! `WEFT_TUNER_FILE`, through each of the tuner's tables.

use std::fs;

use nccl_sys::*;
use tempfile::NamedTempFile;
use weft_host::MemoryKind::Host;
use weft_host::{Code, log};
use weft_tests::{KIB, MIB, Message, Test};

use super::tuner::{Answer, CHUNK, COSTS, Tuner, new_id};
use super::{Start, assert_both_refuse, assert_delivers, pair, solo};
use crate::settings::assert_stops_the_job;
use crate::{assert_contains, assert_fails};

const SETTING: &str = "WEFT_TUNER_FILE";
const RULES: &str = "weft-tuner 1
instance p5.48xlarge
provider efa
rails 4
buffsize 8MiB
allreduce 4 32 1MiB 4MiB tree simple channels=4 chunk=128KiB
";

fn file(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    file
}

fn path(file: &NamedTempFile) -> &str {
    file.path().to_str().unwrap()
}

fn on(profile: &str, file: &NamedTempFile) -> Test {
    solo(profile, Host, &[(SETTING, path(file))])
}

/// The answer for an all-reduce that is not the communicator's first.
fn second(tuner: &Tuner, bytes: usize) -> Answer {
    tuner.ask(ncclFuncAllReduce, bytes, COSTS);
    tuner.ask(ncclFuncAllReduce, bytes, COSTS)
}

#[test]
fn every_table_follows_a_rule_from_the_second_collective_on_and_only_within_it() {
    on("p5", &file(RULES)).run(|rank| {
        let (_start, untouched) = (Start::quiet(rank), Answer::untouched(COSTS));
        for version in 2..=7 {
            let tuner = Tuner::start(version, 4, 32).unwrap();
            assert_eq!(tuner.ask(ncclFuncAllReduce, MIB, COSTS), untouched, "v{version}");
            let answer = tuner.ask(ncclFuncAllReduce, MIB, COSTS);
            let chunk = if version >= 6 { 128 * KIB } else { CHUNK };
            let expected = ([NCCL_ALGO_TREE, NCCL_PROTO_SIMPLE], 4, chunk);
            assert_eq!((answer.choice(), answer.channels, answer.chunk), expected, "v{version}");
            assert_eq!(tuner.ask(ncclFuncAllReduce, 4 * MIB + 1, COSTS), untouched);
            assert_eq!(tuner.ask(ncclFuncAllGather, MIB, COSTS), untouched);
            assert_eq!(second(&Tuner::start(version, 2, 16).unwrap(), MIB), untouched);
        }
        let lines = log::take().into_iter().filter(|line| line.text.contains(SETTING));
        let lines: Vec<_> = lines.map(|line| line.text).collect();
        assert_eq!(lines.len(), 2, "{lines:?}");
        assert_contains(&lines[0], "1 of its 1 rules for 32 ranks on 4 nodes");
        assert_contains(&lines[1], "passed over for 16 ranks on 2 nodes");
    });
}

#[test]
fn an_all_gather_gets_no_channels_from_an_nccl_that_would_crash_on_them() {
    let file = file("weft-tuner 1\nallgather 4 32 1MiB 4MiB ring simple channels=32\n");
    for (code, is_kept) in [(22809, true), (22902, false)] {
        super::nccl_faults::with_nccl(on("p5", &file), code).run(|rank| {
            let (_start, tuner) = (Start::quiet(rank), Tuner::start(5, 4, 32).unwrap());
            let [_, answer] = [(); 2].map(|()| tuner.ask(ncclFuncAllGather, MIB, COSTS));
            assert_eq!(
                (answer.choice(), answer.channels == 32),
                ([NCCL_ALGO_RING, NCCL_PROTO_SIMPLE], is_kept)
            );
        });
    }
}

#[test]
fn a_host_of_an_nvlink_domain_follows_the_file_whatever_has_become_of_its_nics() {
    let file = file(&RULES.replace("instance p5.48xlarge\n", ""));
    on("p6e-gb200", &file).env("FI_PROVIDER", "tcp").run(|rank| {
        let _start = Start::warning_of(rank, &["far slower than EFA"]);
        assert_eq!(second(&Tuner::start(6, 4, 32).unwrap(), MIB).channels, 4);
    });
}

#[test]
fn a_file_from_another_instance_type_is_passed_over_with_one_line() {
    on("p5en", &file(RULES)).run(|rank| {
        let start = Start::warning_of(
            rank,
            &["is passed over", "\"p5.48xlarge\", and this job has p5en.48xlarge"],
        );
        assert_eq!(second(&Tuner::start(6, 4, 32).unwrap(), MIB), Answer::untouched(COSTS));
        start.assert_works();
    });
}

#[test]
fn a_file_that_another_tuner_displaces_draws_a_warning() {
    on("p5", &file(RULES)).env("NCCL_TUNER_PLUGIN", "none").run(|rank| {
        Start::warning_of(rank, &["is passed over", "NCCL_TUNER_PLUGIN"]);
    });
}

#[test]
fn a_file_that_is_bad_or_missing_stops_the_job_even_on_one_node() {
    let bad = file(&RULES.replace("tree", "bush"));
    for (path, cause) in [
        (path(&bad), "line 6: \"bush\" is no algorithm"),
        ("/nowhere", "No such file"),
        ("/dev/zero", "not a regular file"),
    ] {
        solo("p5", Host, &[(SETTING, path)]).run(|rank| {
            assert_stops_the_job(rank, &[SETTING, cause]);
            let _context = rank.init();
            log::take();
            // It fails at once unless NCCL would have other ranks wait for this one.
            assert_contains(&assert_fails(Code::InvalidUsage, Tuner::start(4, 1, 8)), cause);
            assert_contains(&assert_fails(Code::InvalidUsage, Tuner::start(5, 2, 2)), cause);
            let answer = Tuner::start(5, 1, 8).unwrap().try_ask(ncclFuncAllReduce, 8, COSTS);
            assert_contains(&assert_fails(Code::InvalidUsage, answer), cause);
        });
    }
}

#[test]
fn ranks_connect_only_if_their_rules_are_the_same_however_they_are_written() {
    let (ours, other) = (file(RULES), file(&RULES.replace("channels=4", "channels=2")));
    let with =
        |theirs: &str| pair("p5", Host, &[(SETTING, path(&ours))]).env_of(1, SETTING, theirs);
    for theirs in [path(&other), "none"] {
        assert_both_refuse(with(theirs), &["must agree", "WEFT_TUNER_FILE=rules with checksum"]);
    }
    let same = file(&RULES.replace("1MiB", "1048576").replace('\n', " # a note\r\n"));
    assert_delivers(with(path(&same)), &[Message::new(0, 8)]);
}

/// Such ranks make no connection at which they could compare their rules. NCCL has them wait for
/// each other after `init`, so that must succeed.
#[test]
fn all_ranks_of_a_node_get_an_error_if_their_rules_differ_even_once_the_others_have_gone() {
    let ours = file("allreduce,0,100,tree,simple,-1,-1,-1");
    let other = file("allreduce,0,200,tree,simple,-1,-1,-1");
    let (ours, other) = (path(&ours), path(&other));
    for files in [[ours; 2], ["none"; 2], [ours, other], [ours, "none"], ["none", "/nowhere"]] {
        pair("p5", Host, &[(SETTING, files[0])]).env_of(1, SETTING, files[1]).run(|rank| {
            let _context = rank.init();
            // Each process plays several ranks, which start in this order and ask in the reverse.
            for order in [[0, 1, 0, 1], [1, 0, 0, 1], [0, 0, 0, 1], [1, 1, 1, 0]] {
                let id = rank.gather(&format!("{order:?}"), &new_id().to_le_bytes());
                let id = u64::from_le_bytes(id[0][..].try_into().unwrap());
                let tuners = order.map(|owner| {
                    rank.barrier();
                    (owner == rank.index).then(|| Tuner::start_as(id, 5, 1, 4).unwrap())
                });
                for tuner in tuners.into_iter().rev() {
                    rank.barrier();
                    let Some(tuner) = tuner else { continue };
                    for _ in 0..2 {
                        log::take();
                        let answer = tuner.try_ask(ncclFuncAllReduce, 8, COSTS);
                        let cause = match files[rank.index] {
                            "/nowhere" => "No such file",
                            _ => "the same WEFT_TUNER_FILE",
                        };
                        match files[0] == files[1] {
                            true => assert!(answer.is_ok()),
                            false => {
                                assert_contains(&assert_fails(Code::InvalidUsage, answer), cause)
                            }
                        }
                    }
                }
            }
        });
    }
}
