//! What all ranks do together: meeting each other, and making windows.

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::gather::Gather;
use super::{Config, Extent, Group, Window};
use crate::wire::group::{Item, RankRecord, WindowRecord};
use crate::{Buffer, Failure, Introduction, MAX_RAILS, Nic};

/// The most operations in flight to one rank: half of what a write's cookie can count.
const MAX_DEPTH: usize = 128;
/// The staging slots of all ranks together, which make 64 MiB, unless there are more ranks.
const MAX_SLOTS: usize = 8192;
/// Linux's limit.
const HOST_NAME_BYTES: usize = 64;

/// All-gather 0 introduces the ranks, and each later one makes the window of its number.
pub(super) fn first_gathers(config: &Config, ranks: usize) -> [Gather; 2] {
    let own = RankRecord {
        direct: config.direct.into(),
        max_landings: u32::try_from(config.max_landings).unwrap_or(u32::MAX).into(),
    };
    let introduction = |rails, host| {
        let mut record = own.as_bytes().to_vec();
        Introduction { rails, host, terms: String::new(), ..config.introduction.clone() }
            .encode(&mut record);
        record
    };
    let Introduction { control, rails, host, .. } = &config.introduction;
    let longest = introduction(
        std::iter::repeat_n(control.clone(), MAX_RAILS).collect(),
        " ".repeat(HOST_NAME_BYTES),
    );
    let mut first = Gather::new(0, ranks, longest.len());
    first.begin(&introduction(
        rails.clone(),
        host.chars().filter(char::is_ascii).take(HOST_NAME_BYTES).collect(),
    ));
    [first, Gather::new(1, ranks, size_of::<WindowRecord>())]
}

impl Group {
    /// Whether the joining, or the last [`Self::add_window`], still waits for other ranks.
    pub fn is_gathering(&self) -> Result<bool, Failure> {
        self.check().map(|()| self.gathers[0].is_running())
    }

    /// Starts to make a window of `own` and each other rank's part, and gives its number. A rank
    /// that could not register its part takes part with `None`, so that none waits for ever.
    pub fn add_window(&mut self, nic: &impl Nic, own: Option<Extent>) -> Result<u32, Failure> {
        if self.is_gathering()? {
            return Err(Failure::Misuse("another window is being registered"));
        }
        let (number, mut record) = (self.gathers[0].number, WindowRecord::new_zeroed());
        if let Some(own) = own {
            (record.registered, record.on_host) = (1, own.on_host.into());
            (record.len, record.address) = (own.len.into(), (own.address % 8).into());
            if self.direct && own.len > 0 {
                let target = nic.target(own.buffer(0, 1));
                record.address = target.address.into();
                record
                    .keys
                    .iter_mut()
                    .zip(target.keys)
                    .for_each(|(place, &key)| *place = key.into());
            }
            // A faster rank may use it before we have heard from all.
            self.windows
                .insert(number, Window { own, parts: Vec::new(), uses: 0, retiring: false });
        }
        self.gathering_since = self.now;
        self.gathers[0].begin(record.as_bytes());
        Ok(number)
    }

    /// Whether the last window was made. If not, the group goes on without it.
    pub fn window_outcome(&self) -> Result<(), Failure> {
        self.spoiler.map_or(Ok(()), |rank| Err(self.blame(rank, Failure::NoWindow)))
    }

    /// Keeps flushes off a window that is about to be removed, so that it can fall idle.
    pub fn retire_window(&mut self, window: u32) {
        self.windows.entry(window).and_modify(|window| window.retiring = true);
    }

    /// Whether an operation of ours may yet touch `window`. After a failure nothing is known to end.
    pub fn is_using(&self, window: u32) -> bool {
        self.failure.is_some() || self.windows.get(&window).is_some_and(|window| window.uses > 0)
    }

    /// Forgets a window that is not in use. What peers still send for it is dropped.
    pub fn remove_window(&mut self, window: u32) {
        self.windows.remove(&window);
    }

    pub(super) fn on_gather(
        &mut self,
        rank: usize,
        number: u32,
        round: u8,
        chunk: u32,
        bytes: &[u8],
    ) -> Option<()> {
        let gather = self.gathers.iter_mut().find(|gather| gather.number == number)?;
        let sender = (self.rank + gather.distances().nth(round.into())?) % self.members.len();
        (rank == sender).then(|| gather.receive(round, chunk, bytes))??;
        self.members[rank].chunks_received += 1;
        Some(())
    }

    /// The rank that the running all-gather waits for.
    pub(super) fn awaited_rank(&self) -> Option<usize> {
        let round = self.gathers[0].awaited_round().filter(|_| self.gathers[0].is_running())?;
        Some((self.rank + (1 << round)) % self.members.len())
    }

    /// The ranks that this one exchanges records with.
    pub(super) fn neighbours(&self) -> impl Iterator<Item = usize> + use<> {
        let (rank, ranks) = (self.rank, self.members.len());
        self.gathers[0].distances().flat_map(move |distance| {
            [(rank + distance) % ranks, (rank + ranks - distance) % ranks]
        })
    }

    pub(super) fn advance_gather(&mut self, nic: &mut impl Nic) -> Result<(), Failure> {
        let (ranks, gather) = (self.members.len(), self.gathers[0].number);
        while let Some(chunk) = self.gathers[0].next_chunk() {
            let (to, bytes) =
                ((self.rank + ranks - (1 << chunk.round)) % ranks, chunk.bytes.to_vec());
            let item =
                Item::Gather { gather, round: chunk.round, chunk: chunk.number, bytes: &bytes };
            self.activate(to);
            self.expect_present(to)?;
            if !self.members[to].has_room(bytes.len())
                || !self.send(nic, to, Some(&item), Buffer::EMPTY, None)
            {
                return Ok(());
            }
            self.gathers[0].on_sent();
            self.members[to].chunks_sent += 1;
        }
        if let Some(rank) = self.awaited_rank() {
            return self.expect_present(rank);
        }
        let next = Gather::new(gather.wrapping_add(2), ranks, size_of::<WindowRecord>());
        self.gathers.swap(0, 1);
        let finished = std::mem::replace(&mut self.gathers[1], next);
        let records = finished.records_by_rank(self.rank);
        if self.depth == 0 {
            return self.meet(nic, records);
        }
        let parts: Vec<_> =
            records.filter_map(|record| WindowRecord::read_from_bytes(record).ok()).collect();
        self.spoiler = parts.iter().position(|part| part.registered == 0);
        match self.windows.get_mut(&gather) {
            Some(window) if self.spoiler.is_none() => window.parts = parts,
            _ => self.remove_window(gather),
        }
        Ok(())
    }

    /// Every rank draws the same conclusions from the same records.
    fn meet<'a>(
        &mut self,
        nic: &mut impl Nic,
        records: impl Iterator<Item = &'a [u8]>,
    ) -> Result<(), Failure> {
        let decode = |record| {
            let (head, mut rest) = RankRecord::read_from_prefix(record).ok()?;
            Some((head, Introduction::decode(&mut rest)?))
        };
        let all: Vec<_> = records
            .map(decode)
            .collect::<Option<_>>()
            .ok_or(Failure::Violation("an introduction is malformed"))?;
        self.direct = all.iter().all(|(head, _)| head.direct != 0);

        // After a failover, all stripes of a put may come by one rail.
        let fails_over = all.iter().any(|(_, introduction)| introduction.fails_over);
        self.uses_all_rails = self.direct || fails_over;
        let rails = all.iter().map(|(_, introduction)| introduction.rails.len());
        let stripes_per_rail = rails.clone().max().unwrap_or(1).div_ceil(if fails_over {
            1
        } else {
            rails.min().unwrap_or(1)
        });
        let landings =
            all.iter().map(|(head, _)| head.max_landings.get() as usize).min().unwrap_or(0)
                / stripes_per_rail;
        let share = if self.direct { landings / all.len() } else { (MAX_SLOTS / all.len()).max(1) };
        let log2 = share.min(MAX_DEPTH).checked_ilog2().ok_or(Failure::TooManyRanks(landings))?;

        for (member, (_, them)) in self.members.iter_mut().zip(all) {
            member.paths.introduce(&them);
            if self.direct || (fails_over && member.met) {
                member.paths.pair(nic, &self.config.introduction, &them)?;
            } else if fails_over {
                member.unpaired = Some(them.into());
            }
        }
        self.depth = 1 << log2;
        Ok(())
    }
}
