//! What a seed makes of the machines and the network, and the faults that it has in store.

use std::sync::LazyLock;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

/// Virtual time.
pub type Micros = u64;
pub const MILLISECOND: Micros = 1000;
pub const SECOND: Micros = 1_000_000;
pub const PEER_TIMEOUT: Micros = 15 * SECOND;
/// Longer than all the stops of a seed.
pub const CONNECT_TIMEOUT: Micros = 100 * SECOND;
/// Communicator 0 is never evicted, since it has the bounce buffers.
pub const COMMUNICATORS: std::ops::Range<u64> = 1..6;

pub fn pick<T: Copy>(rng: &mut SmallRng, choices: &[T]) -> T {
    choices[rng.random_range(0..choices.len())]
}

/// Up to `most`, with each order of magnitude as likely as another.
pub fn up_to(rng: &mut SmallRng, most: u64) -> u64 {
    let bound = (most >> rng.random_range(0..=most.ilog2())).max(1);
    rng.random_range(bound / 2 + 1..=bound)
}

/// Bytes for a message, none of which is blank or scribbled.
pub fn payload(rng: &mut SmallRng, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut rng = SmallRng::seed_from_u64(0);
        (0..1 << 19).map(|_| rng.random_range(1..255)).collect()
    });
    &NOISE[rng.random_range(0..NOISE.len() - len)..][..len]
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Style {
    /// A few ranks and a little traffic.
    #[default]
    Plain,
    /// Many ranks.
    Wide,
    /// Enough traffic between two ranks for the numbers in cookies to come round again.
    Long,
    /// Writes large enough for a rail to be judged slow.
    Heavy,
    /// Rank 0 sends to all others, and rank 1 is stopped for long.
    Fan,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    RailDown {
        rail: usize,
        lasts: Micros,
    },
    /// Each of its rails in turn is down, and between two outages all are up for a `gap`.
    RailsInTurn {
        lasts: Micros,
        gap: Micros,
    },
    RailSlow {
        rail: usize,
        lasts: Micros,
    },
    /// Some of what it sends or is sent vanishes and completes, as when a TCP connection breaks.
    Break {
        lasts: Micros,
    },
    /// Its provider drops some writes and uploads on their way into memory, as the `efa` fabric can.
    /// Such a write completes at its writer, and such an upload never ends.
    Drop {
        lasts: Micros,
    },
    /// All its rails go down for good.
    Cut,
    Stop {
        lasts: Micros,
    },
    Kill,
    /// It is killed, and a new process takes its address.
    Restart,
    /// It takes packets, but no connection for writes can be made to it.
    Firewall,
    Abort,
    /// It aborts one of its communicators.
    Evict(u64),
    /// It closes its GIN group in good order, while others stay.
    Leave,
}

/// A fault that strikes `rank` some time `after` this `share` of the operations have started.
/// A share of [`ALL_DONE`] waits until they have ended too.
#[derive(Clone, Copy, Debug)]
pub struct Strike {
    pub share: f64,
    pub after: Micros,
    pub rank: usize,
    pub fault: Fault,
}

pub const ALL_DONE: f64 = 2.0;

#[derive(Debug, Default)]
pub struct Scenario {
    pub gin: bool,
    pub style: Style,
    /// By rank.
    pub rails: Vec<usize>,
    /// How many packets, and how many other operations, a rail can have in flight.
    pub capacity: usize,
    /// Whether each sender finishes one connection before it touches the next.
    pub is_serial: bool,
    /// Whether a write to a stopped rank waits for it, as on tcp and the `efa` fabric.
    pub writes_need_target: bool,
    /// Whether a write that is refused is handed back later, as by a rail's thread.
    pub returns: bool,
    /// The most buffers in a receive.
    pub widest: usize,
    pub max_landings: usize,
    /// Whether the GPU sees a write only after a flush.
    pub flushes: bool,
    pub fails_over: bool,
    /// Whether a rank's kernel answers for it, as on tcp.
    pub keepalive: bool,
    pub checksums: bool,
    /// The longest ordinary delay. Within it, everything is reordered.
    pub jitter: Micros,
    /// The longest that a busy rank takes to look again.
    pub reaction: Micros,
    /// The longest that work on a failed rail takes to time out.
    pub timeout: Micros,
    /// The chances that a post is refused, an arrival is reported twice, and a report is very late.
    pub refusals: f64,
    pub repeats: f64,
    pub lateness: f64,
    /// How late that can be.
    pub latest: Micros,
    /// How many packets a rank holds. Others wait for it to look, with no error.
    pub receives: usize,
    pub strikes: Vec<Strike>,
}

impl Scenario {
    pub fn new(rng: &mut SmallRng) -> Self {
        let (style, ranks) = match rng.random_range(0..100) {
            0..4 => (Style::Wide, rng.random_range(7..=24)),
            4..9 => (Style::Long, 2),
            9..11 => (Style::Heavy, 2),
            11..15 => (Style::Fan, rng.random_range(3..=4)),
            _ => (Style::Plain, rng.random_range(2..=6)),
        };
        let usual = if style == Style::Heavy { 2 } else { pick(rng, &[1, 2, 2, 3, 4, 4, 4, 8]) };
        let mixed = rng.random_bool(0.2);
        let rails: Vec<usize> =
            (0..ranks).map(|_| if mixed { rng.random_range(1..=5) } else { usual }).collect();
        let mut strikes = strikes(rng, &rails, style);
        let (gin, widest) = (style != Style::Fan && rng.random_bool(0.4), pick(rng, &[1, 1, 3, 8]));
        let most_rails = *rails.iter().max().unwrap();
        let lanes_per_rail = most_rails.div_ceil(*rails.iter().min().unwrap());
        if gin && rng.random_bool(if style == Style::Wide { 0.5 } else { 0.1 }) {
            strikes = epilogue(rng, ranks);
        }
        // Room for one receive, or for one put from each rank.
        let room = most_rails * if gin { ranks } else { widest };
        let mut scenario = Self {
            gin,
            style,
            rails,
            capacity: pick(rng, &[1, 2, 5, 16, 64, 64]),
            is_serial: !gin && rng.random_bool(0.2),
            writes_need_target: rng.random(),
            returns: rng.random(),
            widest,
            max_landings: pick(rng, &[0, 1, room, 2 * room, 4 * room, 1000 * room, 1000 * room]),
            flushes: rng.random_bool(0.5),
            fails_over: rng.random(),
            keepalive: rng.random(),
            checksums: rng.random_bool(0.2),
            jitter: pick(rng, &[3, 30, 300]),
            reaction: pick(rng, &[3, 30, 30, 300, 300, 3000, 100 * MILLISECOND]),
            timeout: pick(rng, &[200, 5 * MILLISECOND, 500 * MILLISECOND]),
            refusals: pick(rng, &[0.0, 0.0, 0.2]),
            repeats: pick(rng, &[0.0, 0.0, 0.2]),
            lateness: pick(rng, &[0.0, 0.02, 0.2]),
            latest: pick(rng, &[400, 20 * MILLISECOND, SECOND]),
            receives: pick(rng, &[3, usize::MAX]),
            strikes,
        };
        // A flush through a dead rail is not survived, by design.
        scenario.flushes &= !scenario.fails_rails();
        scenario.fails_over |= scenario.fails_rails() || style == Style::Heavy;
        // With a rail down, a stopped rank that takes no more packets passes for a dead one.
        if scenario.fails_rails() {
            scenario.receives = usize::MAX;
        }
        scenario.keepalive &= !scenario.fails_over;
        // Probes show that all rails are down at once only if they can be posted at once.
        if scenario.count(|it| matches!(it, Fault::RailsInTurn { .. })) > 0 {
            (scenario.capacity, scenario.refusals) = (64 * lanes_per_rail, 0.0);
        }
        let lasts = up_to(rng, 4 * SECOND);
        let fault = pick(
            rng,
            &[Fault::Break { lasts }, Fault::Break { lasts }, Fault::Restart, Fault::Firewall],
        );
        while scenario.keepalive && !scenario.has_epilogue() && rng.random_bool(0.6) {
            let (share, rank) = (rng.random_range(-0.1..1.1), rng.random_range(0..ranks));
            scenario.strikes.push(Strike { share: f64::min(share, 1.0), after: 0, rank, fault });
        }
        // The NIC has room for the first operation and the probe on each lane to each stuck rank.
        let stuck = scenario.count(|it| matches!(it, Fault::Stop { .. } | Fault::Firewall));
        scenario.capacity += 2 * lanes_per_rail * stuck;
        // On tcp, closing a region does not stop a write that is under way.
        while !scenario.keepalive && !gin && rng.random_bool(0.25) {
            let (share, rank) = (rng.random_range(-0.1..1.0), rng.random_range(0..ranks));
            let fault = Fault::Evict(rng.random_range(COMMUNICATORS));
            scenario.strikes.push(Strike { share, after: 0, rank, fault });
        }
        if !(scenario.keepalive || scenario.fails_over || gin) && rng.random_bool(0.3) {
            let (share, rank) = (rng.random_range(0.0..1.0), rng.random_range(0..ranks));
            scenario.strikes.retain(|strike| !matches!(strike.fault, Fault::Evict(_)));
            scenario.strikes.push(Strike { share, after: 0, rank, fault: Fault::Drop { lasts } });
        }
        scenario
    }

    /// Whether a rank can close while a peer has yet to see something that it needs.
    pub fn delays_last_words(&self) -> bool {
        let holds_sums = self.checksums && self.receives < usize::MAX;
        self.lateness > 0.0 || self.reaction > 300 || self.fails_rails() || holds_sums
    }

    /// On tcp and on the `efa` fabric, only closing the rails frees memory that is in use.
    pub fn can_evict(&self) -> bool {
        !self.keepalive && self.count(|it| matches!(it, Fault::Drop { .. })) == 0
    }

    pub fn fails_rails(&self) -> bool {
        self.count(|it| matches!(it, Fault::RailDown { .. } | Fault::RailsInTurn { .. })) > 0
    }

    pub fn has_epilogue(&self) -> bool {
        self.strikes.iter().any(|strike| strike.share == ALL_DONE)
    }

    /// Whether nothing fails, is refused, comes twice or is late.
    pub fn is_calm(&self) -> bool {
        self.strikes.is_empty()
            && self.refusals + self.repeats + self.lateness == 0.0
            && self.reaction <= 3000
    }

    pub fn count(&self, is_counted: impl Fn(Fault) -> bool) -> usize {
        self.strikes.iter().filter(|strike| is_counted(strike.fault)).count()
    }
}

/// Once a GIN group is idle, some of its ranks leave or one is stopped, and then another is killed.
fn epilogue(rng: &mut SmallRng, ranks: usize) -> Vec<Strike> {
    let (victim, leavers) = (rng.random_range(0..ranks), pick(rng, &[0.0, 0.1, 0.8]));
    // Where few leave, all neighbours of the victim are among them.
    let strike = |after, rank, fault| Strike { share: ALL_DONE, after, rank, fault };
    // By then, each rank has been hailed by the one that now watches it.
    let mut strikes = vec![strike(15 * SECOND, victim, Fault::Kill)];
    for rank in (1..ranks).map(|step| (victim + step) % ranks) {
        let distances = [(rank + ranks - victim) % ranks, (victim + ranks - rank) % ranks];
        let is_neighbour = distances.into_iter().any(usize::is_power_of_two);
        if rng.random_bool(leavers) || (is_neighbour && leavers == 0.1) {
            strikes.push(strike(up_to(rng, 2 * SECOND), rank, Fault::Leave));
        } else if leavers == 0.0 && (rank + 1) % ranks == victim {
            strikes.push(strike(14 * SECOND, rank, Fault::Stop { lasts: 2 * PEER_TIMEOUT }));
        }
    }
    strikes
}

/// Unless rails fail in turn, one that is the same on all ranks fails only in a [`Fault::Cut`].
fn strikes(rng: &mut SmallRng, rails: &[usize], style: Style) -> Vec<Strike> {
    let fewest = *rails.iter().min().unwrap();
    let spared = rng.random_range(0..fewest);
    if style == Style::Fan {
        let (share, fault) = (rng.random_range(0.0..0.5), Fault::Stop { lasts: 2 * PEER_TIMEOUT });
        return vec![Strike { share, after: 0, rank: 1, fault }];
    }
    if fewest > 1 && rng.random_bool(0.08) {
        let fault = Fault::RailsInTurn { lasts: up_to(rng, SECOND), gap: up_to(rng, SECOND) + 300 };
        let (share, rank) = (rng.random_range(-0.1..0.8), rng.random_range(0..rails.len()));
        return vec![Strike { share, after: 0, rank, fault }];
    }
    // In a storm many rails fail, so that one stripe may need many attempts.
    let storm = fewest > 1 && rng.random_bool(if style == Style::Long { 0.7 } else { 0.15 });
    let count = if storm { rng.random_range(4..30) } else { pick(rng, &[0, 1, 1, 2, 2, 3, 3]) };
    let strike = |_| {
        let rank = rng.random_range(0..rails.len());
        let rail = (spared + rng.random_range(1..rails[rank].max(2))) % rails[rank];
        let lasts = if rng.random_bool(0.3) { 1000 * SECOND } else { up_to(rng, 3 * SECOND) };
        let fault = match rng.random_range(0..20) {
            _ if storm => Fault::RailDown { rail, lasts },
            0..12 if style == Style::Heavy => Fault::RailSlow { rail, lasts },
            0..12 if fewest > 1 => Fault::RailDown { rail, lasts },
            0..13 => Fault::RailSlow { rail, lasts },
            13 => Fault::Stop { lasts: 2 * PEER_TIMEOUT },
            14..16 => Fault::Stop { lasts: up_to(rng, 2 * PEER_TIMEOUT) },
            16 => Fault::Cut,
            17 => Fault::Kill,
            _ => pick(rng, &[Fault::Kill, Fault::Abort, Fault::Abort]),
        };
        // A handle names two rails, so if both may fail, they wait until the ranks have met.
        let earliest =
            if spared > 1 && matches!(fault, Fault::RailDown { .. }) { 0.0 } else { -0.2 };
        Strike { share: rng.random_range(earliest..1.0), after: 0, rank, fault }
    };
    (0..count).map(strike).collect()
}
