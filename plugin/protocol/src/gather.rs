//! An all-gather of equal records in ceil(log2 n) rounds, by Bruck's method.
//!
//! A rank keeps the records in rank order, starting with its own. In round k it sends the first 2^k
//! of them to the rank 2^k before it, and so gets the next 2^k from the rank 2^k after it.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::limits::MAX_EAGER_BYTES;

#[derive(Debug, Default)]
pub struct Gather {
    pub number: u32,
    ranks: usize,
    record_bytes: usize,
    /// Empty until the first record is known.
    records: Vec<u8>,
    /// Whether our own record has been given.
    begun: bool,
    /// The chunks that have come, by round and number.
    received: BTreeSet<(u8, u32)>,
    next_to_send: (u8, u32),
}

/// A part of one round's message.
pub struct Chunk<'a> {
    pub round: u8,
    pub number: u32,
    pub bytes: &'a [u8],
}

impl Gather {
    pub fn new(number: u32, ranks: usize, record_bytes: usize) -> Self {
        Self { number, ranks, record_bytes, ..Self::default() }
    }

    /// Starts the all-gather with our `record`, which is padded with zeros or cut to size.
    pub fn begin(&mut self, record: &[u8]) {
        let len = record.len().min(self.record_bytes);
        self.records()[..len].copy_from_slice(&record[..len]);
        self.begun = true;
    }

    pub fn is_running(&self) -> bool {
        self.begun
    }

    /// The distance between sender and receiver in each round.
    pub fn distances(&self) -> impl Iterator<Item = usize> + use<> {
        let ranks = self.ranks;
        (0..usize::BITS).map(|round| 1 << round).take_while(move |&distance| distance < ranks)
    }

    /// Returns false for a chunk that is not expected.
    pub fn receive(&mut self, Chunk { round, number, bytes }: Chunk) -> bool {
        let range = self.span(round, number).filter(|range| range.len() == bytes.len());
        let Some(range) = range.filter(|_| self.received.insert((round, number))) else {
            return false;
        };
        let start = (self.record_bytes << round) + range.start;
        self.records()[start..][..bytes.len()].copy_from_slice(bytes);
        true
    }

    /// The first round of which a chunk is still missing.
    pub fn awaited_round(&self) -> Option<u8> {
        (0..self.distances().count() as u8).find(|&round| {
            let count = self.received.range((round, 0)..=(round, u32::MAX)).count();
            self.span(round, count as u32).is_some()
        })
    }

    /// The next chunk to send, once the records in it have come.
    pub fn next_chunk(&self) -> Option<Chunk<'_>> {
        let (round, number) = self.next_to_send;
        let has_come = self.awaited_round().is_none_or(|awaited| round <= awaited);
        let range = self.span(round, number).filter(|_| has_come)?;
        Some(Chunk { round, number, bytes: &self.records[range] })
    }

    pub fn on_sent(&mut self) {
        let (round, number) = self.next_to_send;
        let has_more = self.span(round, number + 1).is_some();
        self.next_to_send = if has_more { (round, number + 1) } else { (round + 1, 0) };
    }

    pub fn records_by_rank(&self, own_rank: usize) -> impl Iterator<Item = &[u8]> {
        let (from_own, before_own) =
            self.records.split_at((self.ranks - own_rank) * self.record_bytes);
        before_own.chunks(self.record_bytes).chain(from_own.chunks(self.record_bytes))
    }

    /// Where a chunk lies in its round's message.
    fn span(&self, round: u8, number: u32) -> Option<Range<usize>> {
        let distance = self.distances().nth(round.into())?;
        let len = distance.min(self.ranks - distance) * self.record_bytes;
        let start = number as usize * MAX_EAGER_BYTES;
        (start < len).then(|| start..len.min(start + MAX_EAGER_BYTES))
    }

    fn records(&mut self) -> &mut [u8] {
        self.records.resize(self.ranks * self.record_bytes, 0);
        &mut self.records
    }
}
