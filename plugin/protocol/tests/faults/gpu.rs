//! A GPU that does its work late, and a kernel that looks at each signal the moment it shows.

use std::collections::{BTreeMap, VecDeque};

use weft_protocol::{Buffer, MAX_EAGER_BYTES, NicError, gin};

use crate::network::Network;
use crate::nic::SimNic;

/// Bytes that an operation must leave in `target`.
#[derive(Clone, Copy)]
pub struct Delivery {
    pub target: Buffer,
    pub bytes: &'static [u8],
}

impl Delivery {
    /// That of a signal alone.
    pub const NOTHING: Self = Self { target: Buffer::EMPTY, bytes: &[] };
    /// Checks them, and then uses their place for something else.
    pub fn consume(self, network: &mut Network, rank: usize, complaint: &str) {
        let (Self { target, bytes }, memory) = (self, &mut network.hosts[rank].memory);
        assert!(memory.bytes(target) == bytes, "rank {rank}, {target:x?}: {complaint}");
        memory.assert_flushed(target);
        memory.reuse(target);
        network.count("puts and gets checked");
    }
}

enum Job {
    Copy { from: Buffer, to: Buffer },
    Add { word: Buffer, value: u64 },
}

pub struct Gpu {
    nic: SimNic,
    /// By sender, in order: each put, and the value of its signal if it has one.
    pub promises: Vec<VecDeque<(Delivery, Option<u64>)>>,
    blocks: BTreeMap<u16, Buffer>,
    slots: BTreeMap<usize, Buffer>,
    jobs: VecDeque<Job>,
    pub submitted: u64,
}

impl Gpu {
    pub fn new(nic: &SimNic) -> Self {
        let promises = vec![VecDeque::new(); nic.net().hosts.len()];
        let (blocks, slots, jobs) = Default::default();
        Self { nic: nic.clone(), promises, blocks, slots, jobs, submitted: 0 }
    }

    /// Does the next job. Returns whether there was one.
    pub fn work(&mut self) -> bool {
        let Some(job) = self.jobs.pop_front() else { return false };
        match job {
            Job::Copy { from, to } => {
                let bytes = self.nic.memory().bytes(from).to_vec();
                self.nic.memory().fill(to.address(), &bytes);
            }

            Job::Add { word, value } => self.add(word, value),
        }
        true
    }

    /// Each sender has a word of its own.
    fn add(&mut self, word: Buffer, value: u64) {
        let (rank, sender) = (self.nic.rank, word.address() as u32 as usize / 8);
        let network = &mut *self.nic.net();
        trace!(network, "rank {rank} sees signal {value:x} from rank {sender}");
        network.hosts[rank].memory.bytes(word);
        network.count("signals checked");
        loop {
            let (delivery, signal) =
                self.promises[sender].pop_front().expect("an add was repeated");
            delivery.consume(network, rank, "a signal showed before its data");
            if let Some(expected) = signal {
                return assert_eq!(value, expected, "an add was lost, repeated or overtaken");
            }
        }
    }

    fn submit(&mut self, job: Job) -> u64 {
        self.jobs.push_back(job);
        self.submitted += 1;
        self.submitted
    }
}

impl gin::Memory for Gpu {
    /// Each use of a block has fresh memory, so that a touch of the last use is caught.
    fn download(&mut self, from: Buffer, block: u16) -> u64 {
        let to = self.nic.memory().lend(0, vec![0; from.len() as usize], true);
        if let Some(stale) = self.blocks.insert(block, to) {
            self.nic.memory().take_back(stale);
        }
        self.submit(Job::Copy { from, to })
    }

    fn block(&self, block: u16) -> Buffer {
        self.blocks[&block]
    }

    /// So has each use of a slot.
    fn slots(&mut self, first: usize, len: u64) -> Buffer {
        let buffer = self.nic.memory().lend(0, vec![0; len as usize], true);
        for slot in first..first + (len as usize).div_ceil(MAX_EAGER_BYTES) {
            if let Some(stale) = self.slots.insert(slot, buffer) {
                self.nic.memory().take_back(stale);
            }
        }
        buffer
    }

    fn upload(&mut self, from: Buffer, to: Buffer) -> u64 {
        self.submit(Job::Copy { from, to })
    }

    fn add_on_gpu(&mut self, _: usize, word: Buffer, value: u64) -> u64 {
        self.submit(Job::Add { word, value })
    }

    fn add_on_host(&mut self, word: Buffer, value: u64) {
        self.add(word, value);
    }

    fn completed(&mut self) -> Result<u64, NicError> {
        Ok(self.submitted - self.jobs.len() as u64)
    }
}
