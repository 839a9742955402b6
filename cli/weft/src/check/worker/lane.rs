//! One NIC of this host, paired with one NIC of another host. They exchange *bursts* of checked
//! bytes, and *notices*, which are small writes that each carry a 32-bit number.

use std::collections::VecDeque;
use std::rc::Rc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use weft_fabric::{
    Access, Arena, Completion, Local, Memory, NicInfo, Rail, RailOptions, Refusal, RegionId,
    Remote, Source, Write,
};
use weft_host::Pattern;
use weft_settings::Settings;

use super::buffers::Buffer;
use crate::check::order::Address;

const WRITE_BYTES: usize = 1 << 20;
const NOTICE_BYTES: usize = 8;
/// Each notice is answered before the next is sent, so more unread notices than this cannot be the
/// partner's.
const MAX_UNREAD_NOTICES: usize = 4;
const CQ_SIZE: usize = 4096;
/// A burst that is being timed is polled without sleeping for this long. On a real NIC the burst is
/// over by then.
const SPIN: Duration = Duration::from_millis(2);
const MAX_SLEEP: Duration = Duration::from_millis(10);

/// The fields are in the order in which they must be closed.
pub struct Lane {
    rail: Rail<()>,
    buffer: Rc<Buffer>,
    /// The memory that notices leave from and land in. A notice's number travels in its completion,
    /// so these bytes are never read.
    mailbox: Arena,
    regions: [RegionId; 2],
    peer: Option<Peer>,
    in_flight: usize,
    notices: VecDeque<u32>,
    /// The seed of the last burst's data. Both ends start with the same seed, and advance it with
    /// each burst.
    seed: u64,
    pub patience: Duration,
    /// Whether the NIC moves data without being polled.
    is_offloaded: bool,
    /// The first thing that went wrong, after which the lane is not used.
    pub failure: Option<String>,
}

#[derive(Clone, Copy)]
struct Peer {
    route: u64,
    /// The route to our own NIC, through which GPU memory is flushed.
    route_back: u64,
    buffer: Remote,
    mailbox: Remote,
}

impl Lane {
    pub fn open(
        offer: &NicInfo,
        buffer: Rc<Buffer>,
        seed: u64,
        patience: Duration,
        settings: &Settings,
    ) -> Result<Self> {
        let mailbox = Arena::new(2 * NOTICE_BYTES)?;
        let batch = settings.cq_read_count;
        let options = RailOptions { packets: None, cq_size: CQ_SIZE, batch, waitable: false };
        let mut rail = Rail::open(offer, options)?;
        let notices =
            Memory { address: mailbox.address(), len: mailbox.size(), source: Source::Host };
        // SAFETY: the rail is dropped before the buffer and the mailbox, both in this function and
        // in the lane.
        let regions = unsafe {
            let data = buffer.register(&mut rail, !settings.disable_dmabuf)?;
            [data, rail.register(&notices, Access::Window)?]
        };
        Ok(Self {
            rail,
            buffer,
            mailbox,
            regions,
            peer: None,
            in_flight: 0,
            notices: VecDeque::new(),
            seed: seed << 16,
            patience,
            is_offloaded: offer.profile.is_offloaded,
            failure: None,
        })
    }

    pub fn address(&self) -> Address {
        let remotes = self.regions.map(|region| self.rail.remote(region));
        let [buffer, mailbox] = remotes.map(|remote| (remote.address, remote.key));
        Address { name: self.rail.data_address().into(), buffer, mailbox }
    }

    pub fn connect(&mut self, address: &Address) {
        self.attempt(|lane| {
            let route = lane.rail.insert(&address.name)?;
            let needs_flush = lane.buffer.gpu().is_some();
            let route_back = if needs_flush { lane.rail.insert_itself()? } else { route };
            let remote = |(address, key)| Remote { address, key };
            let (buffer, mailbox) = (remote(address.buffer), remote(address.mailbox));
            lane.peer = Some(Peer { route, route_back, buffer, mailbox });
            Ok(())
        });
    }

    /// Does `work` unless the lane has failed. If `work` fails, so does the lane.
    pub fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        if self.failure.is_some() {
            return None;
        }
        work(self).map_err(|error| self.failure = Some(format!("{error:#}"))).ok()
    }

    /// Drives the NIC, and gives the other end's next notice if that has come.
    pub fn take_notice(&mut self) -> Result<Option<u32>> {
        self.poll()?;
        Ok(self.notices.pop_front())
    }

    /// Waits for the next notice. It waits twice as long as usual, since the other end may first
    /// have to check a burst and send one.
    pub fn await_notice(&mut self) -> Result<u32> {
        self.wait(Duration::ZERO, 2 * self.patience, |lane| Ok(lane.notices.pop_front()))
    }

    /// Tries to post a notice, and says whether the NIC has taken it.
    pub fn try_notify(&mut self, notice: u32) -> Result<bool> {
        let peer = self.peer()?;
        let (descriptor, address) = (self.rail.descriptor(self.regions[1]), self.mailbox.address());
        let from = Local { descriptor, address, len: NOTICE_BYTES as u32 };
        let at = beyond(peer.mailbox, NOTICE_BYTES);
        // SAFETY: the route and the region stay until the rail closes.
        let posted =
            unsafe { self.rail.write(Write { to: peer.route, from, at, data: Some(notice) }, ()) };
        self.count(posted)
    }

    pub fn notify(&mut self, notice: u32) -> Result<()> {
        let post = |lane: &mut Self| Ok(lane.try_notify(notice)?.then_some(()));
        self.wait(Duration::ZERO, self.patience, post)
    }

    /// Writes `size` fresh bytes to the other end, and gives the time until they were in place.
    pub fn send_burst(&mut self, size: usize) -> Result<Duration> {
        let (peer, descriptor) = (self.peer()?, self.rail.descriptor(self.regions[0]));
        self.next_pattern().fill(self.buffer.memory()?, 0..size);
        let (start, mut posted) = (Instant::now(), 0);
        self.wait(SPIN, self.patience, |lane| {
            while posted < size {
                let len = WRITE_BYTES.min(size - posted);
                let address = lane.buffer.address() + posted as u64;
                let from = Local { descriptor, address, len: len as u32 };
                let write =
                    Write { to: peer.route, from, at: beyond(peer.buffer, posted), data: None };
                // SAFETY: the bytes lie in the region, which like the route stays until the rail closes.
                let outcome = unsafe { lane.rail.write(write, ()) };
                if !lane.count(outcome)? {
                    return Ok(None);
                }
                posted += len;
            }
            Ok((lane.in_flight == 0).then(|| start.elapsed()))
        })
    }

    /// Says whether the other end's burst of `size` bytes has arrived intact.
    pub fn check_burst(&mut self, size: usize) -> Result<bool> {
        if self.buffer.gpu().is_some() {
            self.flush().context("flushing GPU memory")?;
        }
        Ok(self.next_pattern().check(self.buffer.memory()?, 0..size).is_ok())
    }

    /// Reads from the GPU through the NIC. On some machines a GPU sees a NIC's writes only after
    /// such a read.
    fn flush(&mut self) -> Result<()> {
        let (route, at) = (self.peer()?.route_back, self.rail.remote(self.regions[0]));
        let mut is_posted = false;
        self.wait(Duration::ZERO, self.patience, |lane| {
            if !is_posted {
                // SAFETY: the route stays until the rail closes.
                let outcome = unsafe { lane.rail.touch(route, at, ()) };
                is_posted = lane.count(outcome)?;
            }
            Ok((is_posted && lane.in_flight == 0).then_some(()))
        })
    }

    fn next_pattern(&mut self) -> Pattern {
        self.seed = self.seed.wrapping_add(1);
        Pattern::Seeded(self.seed)
    }

    fn peer(&self) -> Result<Peer> {
        self.peer.context("it has no other end")
    }

    /// Counts an operation as in flight if it was posted, and says whether it was.
    fn count(&mut self, outcome: Result<(), Refusal>) -> Result<bool> {
        match outcome {
            Ok(()) => self.in_flight += 1,
            Err(Refusal::Busy | Refusal::Full) => return Ok(false),
            Err(Refusal::Failed(error)) => bail!(*error),
        }
        Ok(true)
    }

    fn poll(&mut self) -> Result<()> {
        self.rail.check_events();
        self.rail.poll();
        while let Some(completion) = self.rail.next_completion() {
            match completion {
                Completion::Finished(()) => self.in_flight = self.in_flight.saturating_sub(1),
                Completion::Landed { data, .. } => self.notices.push_back(data),
                Completion::Trouble(trouble) => bail!(trouble.error().clone()),
                Completion::Packet(_) => bail!("a packet came that nobody sent"),
            }
        }
        ensure!(self.notices.len() <= MAX_UNREAD_NOTICES, "writes came that nobody sent");
        Ok(())
    }

    fn wait<T>(
        &mut self,
        spin: Duration,
        patience: Duration,
        mut step: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<T> {
        let since = Instant::now();
        loop {
            self.poll()?;
            if let Some(value) = step(self)? {
                return Ok(value);
            }
            let waited = since.elapsed();
            ensure!(waited < patience, "no answer for {patience:?}");
            match waited < spin {
                true => thread::yield_now(),
                false => thread::sleep(self.pause(waited)),
            }
        }
    }

    /// How long to sleep after having `waited` so long. The sleep adds at most a sixteenth to a
    /// measured time.
    pub fn pause(&self, waited: Duration) -> Duration {
        // Where the CPU moves the data, a sleep at either end holds it up.
        let most = if self.is_offloaded { MAX_SLEEP } else { MAX_SLEEP / 10 };
        (waited / 16).min(most)
    }
}

fn beyond(remote: Remote, offset: usize) -> Remote {
    Remote { address: remote.address.wrapping_add(offset as u64), ..remote }
}
