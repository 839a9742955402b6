//! Jobs that hang or fail, and the answer that each must get.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::status::survey::{Idle, Unread, party};

const A: Option<CommunicatorId> = Some(CommunicatorId(0xa));
const B: Option<CommunicatorId> = Some(CommunicatorId(0xb));
const NOW_MS: u64 = 1_000_000;

/// Each host has two ranks, whose process ids are 100 more. All have the communicators A and B.
pub(super) struct Job(pub Vec<Snapshot>);

impl Job {
    pub fn of(ranks: u32) -> Self {
        let open =
            |id| Communicator { id, last_opened_ms: Some(60_000), ..Communicator::default() };
        let rank = |rank| Snapshot {
            host: format!("h{}", rank / 2),
            rank: Some(rank),
            ranks: Some(ranks),
            taken_unix_us: 1000 * NOW_MS,
            communicators: vec![open(A), open(B)],
            ..process(100 + rank, [])
        };
        Self((0..ranks).map(rank).collect())
    }

    /// Each pair is a rank and the rank that it waits for.
    pub fn waits(mut self, id: Option<CommunicatorId>, pairs: &[(usize, usize)]) -> Self {
        for &(waiter, awaited) in pairs {
            let Party { host, pid, rank } = party(&self.0[awaited]);
            let port = &mut self.0[waiter].ports[0];
            port.stalls.push(stall(port.peers.len(), id));
            port.peers.push(Peer {
                host,
                pid,
                rank,
                lanes: vec![Lane::default()],
                ..Peer::default()
            });
        }
        self
    }

    fn with(mut self, ranks: &[usize], change: impl Fn(&mut Snapshot)) -> Self {
        ranks.iter().for_each(|&rank| change(&mut self.0[rank]));
        self
    }

    /// Each pair is a rank and the rank to which its connection in A has failed.
    fn fails(mut self, pairs: &[(usize, usize)]) -> Self {
        for &(rank, peer) in pairs {
            let peer = party(&self.0[peer]);
            let it = &mut self.0[rank].communicators[0];
            (it.error, it.error_peer) = (Some("lost".into()), Some(peer));
        }
        self
    }

    fn without(mut self, rank: usize) -> Self {
        self.0.remove(rank);
        self
    }

    fn texts(&self) -> Vec<String> {
        texts(&self.0)
    }
}

fn listen(communicator: usize) -> impl Fn(&mut Snapshot) {
    move |process| {
        let it = &mut process.communicators[communicator];
        (it.listening_ms, it.last_opened_ms) = (Some(9000), Some(9000));
    }
}

fn create(id: u64) -> impl Fn(&mut Snapshot) {
    let (id, creating_ms) = (Some(CommunicatorId(id)), Some(9000));
    move |it| it.communicators.push(Communicator { id, creating_ms, ..Communicator::default() })
}

#[test]
fn only_the_end_of_a_chain_of_waits_is_named() {
    assert_eq!(
        Job::of(4).waits(A, &[(0, 3), (1, 0), (2, 1), (2, 3)]).texts(),
        ["rank 3 (h1 process 103) has kept 2 requests of 2 processes waiting for up to 1.5 s in \
          communicator 0xa, and 1 more is held up behind them; it waits for nothing on the network, \
          so look at its stack"]
    );
}

#[test]
fn a_chain_is_followed_into_another_communicator_and_past_a_ring() {
    let texts = Job::of(6).waits(A, &[(0, 1), (1, 2), (2, 0), (2, 3)]).waits(B, &[(3, 5)]).texts();
    assert_eq!(texts.len(), 1, "{texts:#?}");
    assert!(texts[0].starts_with("rank 5 (h2 process 105) has kept 1 request"), "{texts:#?}");
    assert!(texts[0].contains("in communicator 0xb, and 3 more are held up"), "{texts:#?}");
}

#[test]
fn a_rank_in_the_wrong_group_is_a_cycle_that_names_both_communicators() {
    let job = Job::of(4).waits(A, &[(0, 3), (1, 0), (2, 1), (2, 3)]).waits(B, &[(3, 2), (3, 0)]);
    let findings = findings::of(&Survey::of(job.0), Scope::Job);
    assert_eq!((findings.len(), findings[0].rank, findings[0].communicator), (1, Some(3), A));
    assert_eq!(
        findings[0].text,
        "a cycle of waits has lasted 1.5 s: ranks 0-2 wait in communicator 0xa for rank 3 (h1 \
         process 103), which waits in communicator 0xb; rank 3 waits in communicator 0xb for ranks \
         0, 2 (on h0, h1), which wait in communicator 0xa. The ranks have called different groups, \
         or the same groups in different orders"
    );
}

#[test]
fn a_cycle_in_one_communicator_names_its_ranks_and_those_that_stand_by() {
    assert_eq!(
        Job::of(2).waits(A, &[(0, 1), (1, 0)]).texts(),
        [
            "a cycle of waits has lasted 1.5 s: ranks 0-1 (on h0) wait for each other in communicator \
          0xa. Their calls probably differ in kind, size or order"
        ]
    );
    let texts = Job::of(3).waits(A, &[(0, 2), (2, 0)]).texts();
    assert!(texts[0].contains("held up within a host by rank 1 (h0 process 101)"), "{texts:#?}");
}

#[test]
fn a_rank_that_has_not_come_to_create_a_communicator_is_named_by_all_that_is_known_of_it() {
    let wait = "ranks 0-1 have waited 9.0 s to create communicator 0xc";
    let job = || Job::of(3).with(&[0, 1], create(0xc));
    let named = format!("rank 2 (h1 process 102) never came: {wait}; it waits for nothing");
    assert!(job().texts()[0].starts_with(&named), "{:#?}", job().texts());

    let unseen = job().without(2).texts();
    assert_eq!(
        unseen,
        [&format!("{wait}; rank 2 gave no status"), "rank 2 of a job of 3 gave no status"]
    );

    let mut survey = Survey::of(job().without(2).0);
    let launch = Launch { job: None, rank: Some(2), ranks: Some(3) };
    survey.idle.push(Idle { host: "h1".into(), pid: 7, launch });
    assert_eq!(
        findings::of(&survey, Scope::Job)[0].text,
        format!(
            "rank 2 (h1 process 7) never came: {wait}; it runs, and has no communicator on Weft"
        )
    );
}

#[test]
fn a_rank_that_has_not_come_to_connect_is_told_from_one_that_has_finished() {
    let finished = |it: &mut Snapshot| it.communicators[0].last_opened_ms = Some(9500);
    let texts = Job::of(4).with(&[0, 1], listen(0)).with(&[2], finished).texts();
    let start = "rank 3 (h1 process 103) never came: ranks 0-1 have waited 9.0 s for connections in \
                 communicator 0xa; it waits for nothing";
    assert!(texts.len() == 1 && texts[0].starts_with(start), "{texts:#?}");
}

#[test]
fn a_rank_in_the_wrong_group_is_a_cycle_before_any_connection_too() {
    for job in [
        Job::of(4).with(&[0, 1, 2], listen(0)).with(&[3], listen(1)),
        Job::of(4).with(&[0, 1, 2], create(0xc)).with(&[3], create(0xd)),
    ] {
        let first = findings::of(&Survey::of(job.0), Scope::Job).remove(0);
        assert!(first.text.starts_with("a cycle") && first.ranks == [3], "{first:#?}");
    }
}

#[test]
fn a_chain_of_failures_leads_to_the_rank_that_died() {
    let texts = Job::of(4).fails(&[(0, 3), (1, 0), (2, 1)]).without(3).texts();
    assert_eq!(
        texts[0],
        "rank 3 (h1 process 103) was lost to rank 0 in communicator 0xa, and 2 more are held up \
         behind them; it gave no status"
    );
    assert_eq!(
        texts[1],
        "rank 0 (h0 process 100): NCCL was given an error in communicator 0xa: lost"
    );
}

#[test]
fn two_ends_that_fail_are_no_cycle_and_a_latecomer_is_still_the_cause() {
    let texts = Job::of(2).fails(&[(0, 1), (1, 0)]).texts();
    assert!(texts.len() == 2 && texts.iter().all(|it| it.ends_with(": lost")), "{texts:#?}");
    let texts = Job::of(2).waits(A, &[(0, 1)]).fails(&[(1, 0)]).texts();
    assert!(texts[0].starts_with("rank 1 (h0 process 101) has kept"), "{texts:#?}");
}

#[test]
fn containers_with_one_name_and_one_process_id_are_told_apart_by_rank() {
    let alike = |it: &mut Snapshot| (it.host, it.own_pid) = ("pod".into(), 1);
    let job = Job::of(3).with(&[0, 1, 2], alike).waits(A, &[(0, 2), (2, 1)]);
    let findings = findings::of(&Survey::merge([Survey::of(job.0)]), Scope::Job);
    assert_eq!(Vec::from_iter(findings.iter().map(|it| it.rank)), [Some(1)]);
}

#[test]
fn nothing_that_has_failed_or_was_not_seen_gets_the_all_clear() {
    const ALL_CLEAR: &str = "Found no slow or failed rail, and no stalled request.";
    let is_clear =
        |survey: &Survey, scope| tables(survey, scope, &History::default()).contains(ALL_CLEAR);
    let healthy =
        || Survey::of(Job::of(2).waits(A, &[(0, 1)]).with(&[0], |it| it.ports[0].stalls.clear()).0);
    let troubles: [fn(&mut Survey); 16] = [
        |it| it.processes.clear(),
        |it| _ = it.processes.pop(),
        |it| it.unread.push(Unread { host: None, pid: None, text: "a file".into() }),
        |it| it.processes[0].stopped = true,
        |it| it.processes[0].silent = true,
        |it| it.processes[0].errors = 1,
        |it| it.processes[0].saved_on = Some(Occasion::Exit),
        |it| it.processes[0].saved_on = Some(Occasion::Abort),
        |it| it.processes[0].signal_wait_ms = Some(1000),
        |it| it.processes[0].ports[0].state = PortState::Busy,
        |it| it.processes[0].ports[0].error = Some("broken".into()),
        |it| {
            it.processes[0].ports[0].failures.push(Failure {
                peer: 0,
                communicator: A,
                error: "reset".into(),
            })
        },
        |it| it.processes[0].ports[0].stalls.push(Stall { awaits: Awaited::Flush, ..stall(0, A) }),
        |it| it.processes[0].communicators[0].error = Some("regMr".into()),
        |it| it.processes.iter_mut().for_each(create(0xc)),
        |it| it.processes.iter_mut().for_each(listen(0)),
    ];
    for scope in [Scope::Host, Scope::Job] {
        assert!(is_clear(&healthy(), scope));
        for (number, trouble) in troubles.iter().enumerate() {
            let mut survey = healthy();
            trouble(&mut survey);
            assert!(!is_clear(&survey, scope), "trouble {number}");
        }
    }
}

#[test]
fn a_peer_with_no_snapshot_is_unseen_though_no_launcher_gave_it_a_rank() {
    let job = |change: fn(&mut Snapshot)| {
        let job = Job::of(3).with(&[0, 1, 2], change).waits(A, &[(0, 1), (0, 2), (1, 2)]);
        job.with(&[0, 1], |it| it.ports[0].stalls.clear())
    };
    let unranked = || job(|it| (it.rank, it.ranks) = (None, None));
    assert_eq!(unranked().texts(), [""; 0]);
    assert_eq!(
        unranked().without(2).texts(),
        ["h1 process 102 is connected to the job, and gave no status"]
    );
    let here = tables(&Survey::of(unranked().without(2).0), Scope::Host, &History::default());
    assert!(here.contains("nothing wrong here, but did not see at least 1 rank"), "{here}");

    assert_eq!(job(|_| ()).without(2).texts(), ["rank 2 of a job of 3 gave no status"]);
    let launched_alone = job(|it| (it.rank, it.ranks) = (Some(0), Some(1)));
    assert_eq!(
        launched_alone.without(2).texts(),
        ["rank 0 (h1 process 102) is connected to the job, and gave no status"]
    );
}

#[test]
fn any_waits_at_all_give_a_finding() {
    for seed in 0..2000 {
        let mut random = SmallRng::seed_from_u64(seed);
        let mut job = Job::of(5);
        for turn in 0..random.random_range(1..12) {
            let pair = (random.random_range(0..5), random.random_range(0..5));
            job = match random.random_range(0..if turn == 0 { 3 } else { 6 }) {
                kind @ 0..3 => job.waits([A, B, None][kind], &[pair]),
                3 => job.fails(&[pair]),
                4 => job.with(&[pair.0], listen(pair.1 % 2)),
                _ => job.with(&[pair.0], create(0xc + pair.1 as u64 % 2)),
            };
        }
        let findings = findings::of(&Survey::of(job.0), Scope::Job);
        let explains = |text: &str| {
            ["has kept", "was lost", "a cycle", "waited 9.0 s"].iter().any(|it| text.contains(it))
        };
        assert!(findings.iter().any(|it| explains(&it.text)), "seed {seed}: {findings:#?}");
    }
}

#[test]
fn a_ring_of_16384_ranks_gets_a_short_answer() {
    let ring = Vec::from_iter((0..16_384).map(|rank| ((rank + 1) % 16_384, rank)));
    let whole = Survey::of(Job::of(16_384).waits(A, &ring).0);
    let text = tables(&whole, Scope::Job, &History::default());
    assert!(
        text.contains("ranks 0-16383 (on h0, h1, h10 and 8189 more) wait for each other"),
        "{text}"
    );

    let cut =
        Survey::of(Job::of(16_384).waits(A, &ring).with(&[777], |it| it.ports[0].stalls.clear()).0);
    let text = tables(&cut, Scope::Job, &History::default());
    assert!(
        text.contains("! rank 777 (h388 process 877) has kept") && text.contains("16382 more are"),
        "{text}"
    );
    assert!(text.lines().count() < 12, "{text}");
}
