//! The real [`Bench`]: NCCL's communicators, on this rank's GPU.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use weft_tuner::{Pair, Rule, Shape, TunerFile};

use super::data::{Buffers, Call, Extent, Members};
use super::start::Start;
use super::timing::{Bench, Point, Survey};
use crate::cuda::DeviceArray;
use crate::nccl_check::nccl::Communicator;

/// The room for the values on which the ranks agree, which is more than any one agreement needs.
const AGREED_VALUES: usize = 64;

struct Group<'a> {
    communicator: Communicator<'a>,
    members: Members,
}

pub struct Job<'a> {
    start: &'a Start,
    /// The first group has all ranks. The second, if it differs, has one rank of each host. All
    /// such groups run at once, as they would in a job.
    groups: Vec<Group<'a>>,
    shapes: Vec<Shape>,
    buffers: Buffers<'a>,
    agreed: DeviceArray,
    began: Instant,
    elapsed: f64,
    watchdog: Sender<()>,
}

impl<'a> Job<'a> {
    pub fn join(
        start: &'a Start,
        max_bytes: usize,
        began: Instant,
        patience: Duration,
    ) -> Result<Self> {
        let Start { rank, ref local_ranks, ref gpu, .. } = *start;
        let (watchdog, size) = (watch(rank, patience), local_ranks.len());
        let buffers =
            Buffers::new(gpu, rank, Point::round_up(max_bytes, size) + Point::round_up(1, size))?;
        let agreed = gpu.allocate(AGREED_VALUES)?;
        let communicator = start.nccl.join(gpu, start.id, rank, size as i32)?;
        let mut groups = vec![Group {
            communicator,
            members: Members { ranks: (0..size).collect(), own: rank },
        }];

        let with_place =
            |place| (0..size).filter(|&it| local_ranks[it] == place).collect::<Vec<_>>();
        let (hosts, most) =
            (with_place(0).len(), local_ranks.iter().max().map_or(1, |last| last + 1));
        if hosts > 1 && most > 1 && hosts * most == size {
            let ranks = with_place(local_ranks[rank]);
            let communicator = groups[0].communicator.split(local_ranks[rank], rank)?;
            let own = ranks.partition_point(|&other| other < rank);
            groups.push(Group { communicator, members: Members { ranks, own } });
        } else if hosts * most != size && rank == 0 {
            eprintln!(
                "weft: the hosts have different numbers of ranks, so only the whole job's shape is tuned"
            );
        }

        let mut job = Self {
            start,
            groups,
            shapes: Vec::new(),
            buffers,
            agreed,
            began,
            elapsed: 0.0,
            watchdog,
        };
        for group in 0..job.groups.len() {
            // A communicator's first collective follows no rule, and shows how NCCL counts its nodes.
            start.trials.use_rules(&[])?;
            job.groups[group].communicator.all_reduce(&job.agreed, 1)?;
            job.shapes.push(start.trials.observe()?.shape);
        }
        job.agree([])?;
        Ok(job)
    }

    /// A file that has this job's conditions, and no rules.
    pub fn describe(&self) -> Result<TunerFile> {
        self.start.trials.describe()
    }

    /// Whether `fact` is true on any rank. It waits for all of them.
    pub fn holds_anywhere(&mut self, fact: bool) -> Result<bool> {
        Ok(self.agree([f32::from(fact)])?[0] > 0.0)
    }

    /// Leaves the job, which all ranks must do together.
    pub fn leave(self) -> Result<()> {
        self.groups.into_iter().rev().try_for_each(|group| group.communicator.destroy())
    }

    /// The greatest of each value over all ranks. It is a barrier too, and sets the common clock.
    fn agree(&mut self, values: impl IntoIterator<Item = f32>) -> Result<Vec<f32>> {
        let values = values.into_iter().chain([self.began.elapsed().as_secs_f32()]);
        // Floats that are not negative are in the order of their bits.
        let mut bits: Vec<_> = values.map(f32::to_bits).collect();
        self.start.trials.use_rules(&[])?;
        self.start.gpu.upload(&self.agreed, &bits)?;
        self.groups[0].communicator.find_greatest(&self.agreed, bits.len())?;
        self.start.gpu.download(&self.agreed, &mut bits)?;
        let mut values: Vec<_> = bits.into_iter().map(f32::from_bits).collect();
        self.elapsed = values.pop().unwrap_or_default().into();
        let _ = self.watchdog.send(());
        Ok(values)
    }

    /// Runs `point` several times in a row. Gives the call, and the seconds that each run took on
    /// this rank.
    fn run(&mut self, point: Point, rules: &[Rule], repeats: usize) -> Result<(Call, f32)> {
        let Group { communicator, members } = &self.groups[point.group];
        let call = self.buffers.call(point.collective, point.bytes, members.ranks.len());
        self.start.trials.use_rules(rules)?;
        let clock = Instant::now();
        for _ in 0..repeats {
            // SAFETY: `call` has checked that the buffers hold it, and they are never freed.
            unsafe {
                communicator.start_on_floats(call.collective, call.from, call.to, call.count)
            }?;
        }
        communicator.wait(Duration::ZERO)?;
        Ok((call, clock.elapsed().as_secs_f32() / repeats as f32))
    }
}

impl Bench for Job<'_> {
    fn shapes(&self) -> &[Shape] {
        &self.shapes
    }

    fn elapsed(&self) -> f64 {
        self.elapsed
    }

    fn survey(&mut self, point: Point) -> Result<Survey> {
        self.check(point, &[Vec::new()], Extent::Samples)?;
        let (_, seconds) = self.run(point, &[], 1)?;
        let seen = self.start.trials.observe()?;
        // Groups of one shape may differ in what they can run, and all must try the same.
        let lacks = Pair::all().map(|pair| f32::from(seen.usable & pair.bit() == 0));
        let agreed = self.agree(
            [seconds, seen.nccls as f32, f32::from(seen.chunk == 0)].into_iter().chain(lacks),
        )?;
        let usable = Pair::all().zip(&agreed[3..]).filter(|(_, lacks)| **lacks == 0.0);
        Ok(Survey {
            seconds: agreed[0].into(),
            nccls: Pair::members(agreed[1] as u32).next(),
            has_chunks: agreed[2] == 0.0,
            usable: usable.map(|(pair, _)| pair).collect(),
        })
    }

    fn check(&mut self, point: Point, entries: &[Vec<Rule>], extent: Extent) -> Result<()> {
        let (mut counts, mut pairs) = (Vec::new(), Vec::new());
        for rules in entries {
            let (call, _) = self.run(point, rules, 1)?;
            let seen = self.start.trials.observe()?;
            pairs.push(
                Pair::members(if seen.chosen == 0 { seen.nccls } else { seen.chosen }).next(),
            );
            let members = &self.groups[point.group].members;
            counts.push(
                self.buffers.count_wrong(&call, members, extent).context("cannot read a result")?
                    as f32,
            );
        }
        let counts = self.agree(counts)?;
        let Some((count, pair)) = counts.iter().zip(pairs).find(|(count, _)| **count > 0.0) else {
            return Ok(());
        };
        let pair = pair.map_or("an unknown algorithm".to_owned(), |pair| pair.to_string());
        bail!(
            "{point} on {} gave a rank {count} wrong values, by {pair}. That is a fault of NCCL, Weft \
             or the hardware, which a job could meet too; no rules are written",
            self.shapes[point.group]
        )
    }

    fn round(&mut self, point: Point, entries: &[&[Rule]], repeats: usize) -> Result<Vec<f64>> {
        let times = entries.iter().map(|rules| Ok(self.run(point, rules, repeats)?.1));
        let times = times.collect::<Result<Vec<_>>>()?;
        Ok(self.agree(times)?.into_iter().map(f64::from).collect())
    }
}

/// Ends the process unless it is told of progress in time. NCCL's calls wait for other ranks
/// without a limit.
fn watch(rank: usize, patience: Duration) -> Sender<()> {
    let (sender, progress) = mpsc::channel();
    thread::spawn(move || {
        let end = std::iter::repeat_with(|| progress.recv_timeout(patience)).find_map(Result::err);
        if end == Some(RecvTimeoutError::Timeout) {
            let seconds = patience.as_secs();
            eprintln!(
                "weft: rank {rank} has waited {seconds} s for NCCL; another rank may have failed, and NCCL_DEBUG=WARN shows more"
            );
            // SAFETY: it ends the process, without the exit handlers that would wait for the GPU.
            unsafe { libc::_exit(1) };
        }
    });
    sender
}
