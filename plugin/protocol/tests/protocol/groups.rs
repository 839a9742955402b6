//! GIN groups against a plain model: when a signal shows, all that its sender put before is there.

use std::collections::VecDeque;
use std::time::Duration;

use proptest::prelude::*;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use weft_protocol::group::*;
use weft_protocol::wire::group::{Action, Header, Item};
use weft_protocol::wire::{Link, Seq};
use weft_protocol::{Buffer, Event, Failure, Handle, Nic, NicError};
use zerocopy::IntoBytes;

use crate::network::{CONNECT_TIMEOUT, Shape, World, introduction};

enum Job {
    Copy { from: u64, to: u64, len: u32 },
    Add { address: u64, value: u64 },
}

/// A GPU that does its work late. It shares its rank's memory with the network.
struct Gpu {
    world: World,
    node: usize,
    staging: u64,
    jobs: VecDeque<Job>,
    submitted: u64,
}

fn at(address: u64, len: u32) -> Buffer {
    Buffer { region: (address >> 32) as u32, address, len, on_host: true }
}

impl Gpu {
    fn submit(&mut self, job: Job) -> u64 {
        self.jobs.push_back(job);
        self.submitted += 1;
        self.submitted
    }

    fn work(&mut self) {
        match self.jobs.pop_front() {
            Some(Job::Copy { from, to, len }) => {
                self.world.write(self.node, at(to, len), &self.world.read(self.node, at(from, len)))
            }
            Some(Job::Add { address, value }) => self.add_on_host(address, value),
            None => {}
        }
    }

    fn word(&self, address: u64) -> u64 {
        u64::from_le_bytes(self.world.read(self.node, at(address, 8)).try_into().unwrap())
    }
}

impl Memory for Gpu {
    fn download(&mut self, from: u64, block: u16, len: u32) -> u64 {
        self.submit(Job::Copy { from, to: self.block(block), len })
    }

    fn block(&self, block: u16) -> u64 {
        self.staging + u64::from(block) * BLOCK_BYTES as u64
    }

    fn upload(&mut self, bytes: &[u8], slot: usize, to: u64) -> u64 {
        let (from, len) = (self.block(BLOCKS) + slot as u64 * 8192, bytes.len() as u32);
        self.world.write(self.node, at(from, len), bytes);
        self.submit(Job::Copy { from, to, len })
    }

    fn add_on_gpu(&mut self, address: u64, value: u64) -> u64 {
        self.submit(Job::Add { address, value })
    }

    fn add_on_host(&mut self, address: u64, value: u64) {
        self.world.write(
            self.node,
            at(address, 8),
            &self.word(address).wrapping_add(value).to_le_bytes(),
        );
    }

    fn completed(&mut self) -> Result<u64, NicError> {
        Ok(self.submitted - self.jobs.len() as u64)
    }
}

struct Team {
    world: World,
    ranks: Vec<(Group, Gpu)>,
    handles: Vec<Handle>,
    rng: SmallRng,
}

impl Team {
    fn start(seed: u64, mischief: f64, shapes: &[Shape], direct: bool) -> Self {
        let mut world = World::new(seed, mischief, shapes);
        let mut handle = |rank| {
            let (us, secret) =
                (introduction(rank, &shapes[rank]), world.nodes[rank].nic.random() as u32);
            Handle {
                fabric: 7,
                endpoint: us.endpoint,
                listener: Link::new(0, secret),
                address: us.control,
            }
        };
        let handles: Vec<_> = (0..shapes.len()).map(&mut handle).collect();
        let mut rank = |node: usize| {
            let (introduction, max_landings) =
                (introduction(node, &shapes[node]), shapes[node].max_landings);
            let config = Config {
                introduction,
                fabric: 7,
                direct,
                flushes: true,
                connects: false,
                min_stripe_bytes: 128,
                max_landings,
                connect_timeout: CONNECT_TIMEOUT,
                peer_timeout: CONNECT_TIMEOUT,
            };
            let slots = if shapes.len() <= 4 {
                4 * 128 * 8192 + usize::from(BLOCKS) * BLOCK_BYTES
            } else {
                0
            };
            let staging = world.register(node, vec![0; slots], true).address;
            let gpu =
                Gpu { world: world.view(), node, staging, jobs: VecDeque::new(), submitted: 0 };
            (Group::new(config, &handles, node, world.now).unwrap(), gpu)
        };
        let ranks = (0..shapes.len()).map(&mut rank).collect();
        Self { world, ranks, handles, rng: SmallRng::seed_from_u64(seed) }
    }

    fn join(seed: u64, mischief: f64, shapes: &[Shape], direct: bool) -> Self {
        let mut team = Self::start(seed, mischief, shapes, direct);
        team.until(|team| team.ranks.iter().all(|(group, _)| !group.is_gathering().unwrap()));
        team
    }

    fn step(&mut self) {
        let rank = self.rng.random_range(0..self.ranks.len());
        (0..3).for_each(|_| self.world.wires.borrow_mut().step());
        let ((group, gpu), now) = (&mut self.ranks[rank], self.world.now);
        (0..self.rng.random_range(0..3)).for_each(|_| gpu.work());
        if !self.world.host(rank, |host| host.dead) {
            group.tick(&mut self.world.nodes[rank].nic, gpu, now);
        }
    }

    fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let finished = (0..1_000_000).any(|_| {
            self.step();
            done(self)
        });
        assert!(finished, "it hangs");
    }

    /// A window, and each rank's part of it.
    fn window(
        &mut self,
        mut contents: impl FnMut(&mut SmallRng) -> (Vec<u8>, bool),
    ) -> (u32, Vec<Buffer>) {
        let (mut number, mut parts) = (0, Vec::new());
        for rank in 0..self.ranks.len() {
            let (bytes, on_host) = contents(&mut self.rng);
            let part @ Buffer { region, address, len, .. } =
                self.world.register(rank, bytes, on_host);
            let own = Extent { region, address, len: len.into(), on_host };
            number = self.ranks[rank].0.add_window(&self.world.nodes[rank].nic, Some(own)).unwrap();
            parts.push(part);
            self.step();
        }
        self.until(|team| team.ranks.iter().all(|(group, _)| !group.is_gathering().unwrap()));
        (number, parts)
    }
}

fn shapes(ranks: std::ops::RangeInclusive<usize>) -> impl Strategy<Value = Vec<Shape>> {
    let pick = prop::sample::select::<usize>;
    let shape = (1..=4usize, pick(vec![1, 3, 64]), pick(vec![16, 128, usize::MAX]));
    prop::collection::vec(
        shape.prop_map(|(rails, queue_depth, max_landings)| Shape {
            rails,
            queue_depth,
            max_landings,
            ..Shape::default()
        }),
        ranks,
    )
}

#[test]
fn a_report_names_the_rank_that_does_not_answer() {
    use weft_protocol::report::Awaited;

    let mut team = Team::join(1, 0.0, &[Shape::default(), Shape::default()], true);
    let (window, _) = team.window(|_| (vec![0; 1000], true));
    team.world.host(1, |host| host.paused = true);
    let (group, place) = (&mut team.ranks[0].0, Place { window, offset: 0 });
    group.get(1, place, place, 700).unwrap();
    group.add_window(&team.world.nodes[0].nic, None).unwrap();
    let report = group.report(team.world.now + Duration::from_secs(3));
    let stalls: Vec<_> =
        report.stalls.iter().map(|it| (report.peers[it.peer].rank, it.awaits, it.bytes)).collect();
    assert_eq!(stalls, [(Some(1), Awaited::Data, 700), (Some(1), Awaited::Window, 0)]);
}

const SOURCE_BYTES: usize = 300_000;
const TARGET_BYTES: usize = 1_500_000;

/// Bytes that must be in `rank`'s target window once `sender`'s word there reaches `signal`.
struct Promise {
    rank: usize,
    sender: usize,
    signal: u64,
    offset: u64,
    bytes: Vec<u8>,
}

proptest! {
    #![proptest_config(crate::seeded(60))]

    #[test]
    fn a_signal_shows_after_all_before_it(seed: u64, shapes in shapes(1..=4), direct: bool, mischief in prop::sample::select(vec![0.0, 0.2])) {
        let (mut team, n) = (Team::join(seed, mischief, &shapes, direct), shapes.len());
        let pattern: Vec<u8> = (0..SOURCE_BYTES + 8).map(|i| (i % 251) as u8 + 1).collect();
        let mut shift = 0..;
        let (source, _) = team.window(|rng| (pattern[shift.next().unwrap()..][..SOURCE_BYTES].to_vec(), rng.random()));
        let (target, targets) = team.window(|rng| (vec![0; TARGET_BYTES], rng.random()));
        let (signals, words) = team.window(|rng| (vec![0; 8 * n], rng.random()));


        let (mut filled, mut sums) = (vec![0; n], vec![vec![0; n]; n]);
        let (mut promises, mut requests) = (Vec::new(), Vec::new());
        let mut operations = team.rng.random_range(1..400);
        team.until(|team| {
            let rng = &mut team.rng;
            for _ in 0..operations.min(rng.random_range(0..4)) {
                operations -= 1;
                let (us, them, get) = (rng.random_range(0..n), rng.random_range(0..n), rng.random_bool(0.2));
                let (giver, taker) = if get { (them, us) } else { (us, them) };
                let largest = if rng.random_bool(0.02) { SOURCE_BYTES } else { [0, 100, 9000][rng.random_range(0..3)] };
                let len = rng.random_range(0..=largest).min(TARGET_BYTES - filled[taker]);
                let (start, offset) = (rng.random_range(0..=SOURCE_BYTES - len), filled[taker] as u64);
                let (from, to) = (Place { window: source, offset: start as u64 }, Place { window: target, offset });
                let mut promise = Promise { rank: taker, sender: giver, signal: sums[us][them] + 1, offset, bytes: pattern[giver + start..][..len].to_vec() };
                filled[taker] += len;
                if get {
                    promise.signal = 0;
                    requests.push((us, team.ranks[us].0.get(them, from, to, len as u64).unwrap(), Some(promise)));
                    continue;
                }
                let signal = rng.random_bool(0.5).then(|| Signal { at: Place { window: signals, offset: 8 * us as u64 }, value: rng.random_range(1..5) });
                sums[us][them] += signal.map_or(0, |signal| signal.value);
                requests.push((us, team.ranks[us].0.put(them, from, to, len as u64, signal).unwrap(), None));
                promises.push(promise);
            }
            let seen = |team: &Team, rank: usize, sender: usize| team.ranks[rank].1.word(words[rank].address + 8 * sender as u64);
            let keep = |team: &Team, Promise { rank, offset, bytes, .. }: &Promise| {
                assert!(team.world.read(*rank, at(targets[*rank].address + offset, bytes.len() as u32)) == *bytes, "it showed before its data");
            };
            requests.retain(|(rank, request, promise)| {
                let done = team.ranks[*rank].0.test(*request).unwrap();
                promise.iter().filter(|_| done).for_each(|promise| keep(team, promise));
                !done
            });
            let shown: Vec<Vec<_>> = (0..n).map(|sender| (0..n).map(|rank| seen(team, rank, sender)).collect()).collect();
            promises.retain(|promise| {
                let due = shown[promise.sender][promise.rank] >= promise.signal;
                due.then(|| keep(team, promise)).is_none()
            });
            operations == 0 && requests.is_empty() && shown == sums
        });

        team.ranks.iter_mut().for_each(|(group, _)| group.leave());
        team.until(|team| team.ranks.iter().all(|(group, _)| group.is_drained()));
        for (group, _) in &team.ranks {
            prop_assert_eq!(group.check(), Ok(()));
            prop_assert!(!group.is_using(source) && (mischief > 0.0 || group.dropped() == 0));
        }
    }

    #[test]
    fn a_dead_rank_ends_a_registration_on_all_others(seed: u64, shapes in shapes(2..=4), dead: prop::sample::Index) {
        let (mut team, dead) = (Team::join(seed, 0.0, &shapes, false), dead.index(shapes.len()));
        team.world.host(dead, |host| host.dead = true);
        let living: Vec<_> = (0..shapes.len()).filter(|&rank| rank != dead).collect();
        for &rank in &living {
            team.ranks[rank].0.add_window(&team.world.nodes[rank].nic, None).unwrap();
        }
        let start = team.world.now;
        team.until(|team| {
            team.world.now += Duration::from_millis(1);
            living.iter().all(|&rank| team.ranks[rank].0.is_gathering().is_err())
        });
        prop_assert!(team.world.now - start < Duration::from_secs(4));
    }
}

#[test]
fn ranks_meet_in_logarithmically_many_packets() {
    for ranks in [1usize, 2, 3, 5, 8, 33, 100] {
        let team = Team::join(1, 0.0, &vec![Shape::default(); ranks], false);
        // A round takes a packet for each 8 KiB, and a rank that waits sends a probe.
        let most = ranks.next_power_of_two().ilog2() as usize + 1;
        assert!(
            (0..ranks).all(|rank| team.world.host(rank, |host| host.packets_sent) <= most),
            "{ranks} ranks"
        );
    }
}

/// A NIC has few address handles, and most ranks of a large group never talk.
#[test]
fn a_staged_group_makes_routes_only_to_the_ranks_that_it_talks_to() {
    let team = Team::join(1, 0.0, &vec![Shape { fails_over: true, ..Shape::default() }; 64], false);
    let routes = team.world.host(0, |host| host.routes.len());
    // The all-gather has six rounds, with two partners in each, on two rails.
    assert!(routes <= 6 * 2 * 2, "{routes} routes");
}

#[test]
fn a_rank_that_is_an_hour_late_is_waited_for_and_one_that_cannot_register_spoils_only_that_window()
{
    let mut team = Team::join(1, 0.0, &[Shape::default(), Shape::default()], false);
    let own = Extent { region: 0, address: 0, len: 0, on_host: true };
    team.ranks[0].0.add_window(&team.world.nodes[0].nic, Some(own)).unwrap();
    for _ in 0..3600 {
        team.world.now += Duration::from_secs(1);
        team.step();
    }
    assert_eq!(team.ranks[0].0.is_gathering(), Ok(true));
    team.ranks[1].0.add_window(&team.world.nodes[1].nic, None).unwrap();
    team.until(|team| team.ranks.iter().all(|(group, _)| !group.is_gathering().unwrap()));
    assert!(
        matches!(team.ranks[0].0.window_outcome(), Err(Failure::Rank { rank: 1, cause, .. }) if *cause == Failure::NoWindow)
    );
    team.window(|_| (vec![0; 8], true));
    assert_eq!(team.ranks[0].0.window_outcome(), Ok(()));
}

#[test]
fn where_the_gpu_needs_a_flush_a_signal_waits_for_one() {
    let shape = Shape { rails: 4, ..Shape::default() };
    let mut team = Team::join(1, 0.0, &[shape.clone(), shape], true);
    let (window, parts) = team.window(|_| (vec![0; 4096], false));
    let (data, word) = (Place { window, offset: 8 }, Place { window, offset: 0 });
    team.ranks[0].0.put(1, data, data, 4000, Some(Signal { at: word, value: 1 })).unwrap();
    team.until(|team| team.ranks[1].1.submitted == 1);
    assert_eq!(team.world.host(1, |host| host.regions[parts[1].region as usize].unflushed), 0);
}

#[test]
fn an_offset_outside_a_window_from_a_peer_is_an_error_and_writes_nothing() {
    for offset in [57, 64, u64::MAX - 3] {
        for kind in 0..3 {
            let mut team = Team::join(1, 0.0, &[Shape::default(), Shape::default()], false);
            let (window, parts) = team.window(|_| (vec![0; 64], true));
            let (seq, place): (Seq, _) =
                (team.handles[0].listener.first_seq(), Place { window, offset });
            let item = match kind {
                0 => Item::Put { seq, to: place, action: Action::None, bytes: &[1; 8] },
                1 => Item::Act { seq, action: Action::Signal { at: place, value: 1 } },
                _ => Item::Act {
                    seq,
                    action: Action::Get {
                        request: 0,
                        from: place,
                        to: Place { window, offset: 0 },
                        len: 8,
                    },
                },
            };
            let header = Header {
                endpoint: team.handles[1].endpoint.into(),
                from: 0.into(),
                ack: 0.into(),
                flags: 0,
            };
            let mut packet = header.as_bytes().to_vec();
            item.encode(&mut packet);
            team.world.wires.borrow_mut().inject(1, Event::Packet(packet.into()));
            team.until(|team| team.ranks.iter().all(|(group, _)| group.check().is_err()));
            let failure = team.ranks[1].0.check().unwrap_err();
            assert!(
                matches!(&failure, Failure::Rank { rank: 0, cause, .. } if matches!(**cause, Failure::OutsideWindow { .. })),
                "{failure}"
            );
            assert!((0..2).all(|rank| team.world.read(rank, parts[rank]) == [0; 64]));
        }
    }
}
