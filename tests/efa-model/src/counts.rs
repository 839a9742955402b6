//! What each NIC has done, summed over the processes that share it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::nic::Verb;

macro_rules! counts {
    ($(#[doc = $doc:literal] $name:ident,)*) => {
        /// The counts of one NIC at one moment.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Counts {
            $(#[doc = $doc] pub $name: u64,)*
        }

        impl Counts {
            /// Each field with its name.
            pub fn fields(&self) -> Vec<(&'static str, u64)> {
                vec![$((stringify!($name), self.$name)),*]
            }
        }

        /// The counts of one NIC, as the processes that share it keep them.
        #[repr(C, align(64))]
        pub struct Counters {
            $(#[doc = $doc] pub $name: AtomicU64,)*
        }

        impl Counters {
            /// Their values now.
            pub fn read(&self) -> Counts {
                Counts { $($name: self.$name.load(Relaxed)),* }
            }
        }
    };
}

counts! {
    /// Sends that this NIC started.
    sends,
    /// The bytes of those sends.
    send_bytes,
    /// Writes that this NIC started.
    writes,
    /// The bytes of those writes.
    write_bytes,
    /// Reads that this NIC started.
    reads,
    /// The bytes of those reads.
    read_bytes,
    /// Messages that this NIC received.
    receives,
    /// The bytes of those messages.
    receive_bytes,
    /// Writes that landed through this NIC.
    remote_writes,
    /// The bytes of the writes that landed.
    remote_write_bytes,
    /// The bytes of the writes and reads that a queue pair with a counter has finished.
    counted_bytes,
    /// Writes that landed through this NIC and raised a counter.
    counted_arrivals,
    /// Reads of GPU memory that this NIC served. Each flushes the NIC's earlier writes.
    flushes,
    /// Writes that this NIC sent twice.
    replays,
    /// Posts that met a full queue.
    queue_full,
    /// Completions in error.
    errors,
    /// Registrations by DMA-BUF.
    dmabuf_registrations,
    /// Registrations by address, of host or GPU memory.
    address_registrations,
    /// Registrations by address of GPU memory alone.
    gpu_address_registrations,
    /// Registrations of either kind that a peer may write to.
    writable_registrations,
    /// Queue pairs, one for each enabled endpoint.
    qps,
    /// The most queue pairs at one time.
    peak_qps,
    /// Open completion queues.
    cqs,
    /// The most completion queues at one time.
    peak_cqs,
    /// Open memory regions.
    mrs,
    /// The most memory regions at one time.
    peak_mrs,
    /// Protection domains. Only the emulated device has them.
    pds,
    /// The most protection domains at one time.
    peak_pds,
    /// Address handles. Only the emulated device has them.
    ahs,
    /// The most address handles at one time.
    peak_ahs,
    /// Counters.
    counters,
    /// The most counters at one time.
    peak_counters,
}

/// A kind of object of which a NIC has only so many.
#[derive(Clone, Copy)]
pub enum Resource {
    /// A queue pair.
    Qp,
    /// A completion queue.
    Cq,
    /// A memory region.
    Mr,
    /// A protection domain.
    Pd,
    /// An address handle.
    Ah,
    /// A counter of finished work.
    Counter,
}

impl Resource {
    /// Every kind.
    pub const ALL: [Self; 6] = [Self::Qp, Self::Cq, Self::Mr, Self::Pd, Self::Ah, Self::Counter];
}

impl Counters {
    /// Counts an operation that the NIC starts.
    pub fn count_start(&self, verb: Verb, len: usize) {
        let (count, bytes) = match verb {
            Verb::Send => (&self.sends, &self.send_bytes),
            Verb::Write => (&self.writes, &self.write_bytes),
            Verb::Read => (&self.reads, &self.read_bytes),
        };
        count.fetch_add(1, Relaxed);
        bytes.fetch_add(len as u64, Relaxed);
    }

    /// Counts a registration, by how it was made, where its memory is and whether peers may write.
    pub fn count_registration(&self, by_dmabuf: bool, on_gpu: bool, remotely_writable: bool) {
        let kind = if by_dmabuf { &self.dmabuf_registrations } else { &self.address_registrations };
        kind.fetch_add(1, Relaxed);
        self.gpu_address_registrations.fetch_add((on_gpu && !by_dmabuf).into(), Relaxed);
        self.writable_registrations.fetch_add(remotely_writable.into(), Relaxed);
    }

    /// How many operations the NIC has started.
    pub fn started(&self) -> u64 {
        [&self.sends, &self.writes, &self.reads].iter().map(|count| count.load(Relaxed)).sum()
    }

    /// Takes one object, unless `limit` of them are in use.
    pub fn acquire(&self, resource: Resource, limit: usize) -> bool {
        let (live, peak) = self.gauge(resource);
        let one_more = |live| (live < limit as u64).then_some(live + 1);
        let before = live.fetch_update(Relaxed, Relaxed, one_more);
        before.map(|before| peak.fetch_max(before + 1, Relaxed)).is_ok()
    }

    /// Gives objects back.
    pub fn release(&self, resource: Resource, count: u64) {
        self.gauge(resource).0.fetch_sub(count, Relaxed);
    }

    fn gauge(&self, resource: Resource) -> (&AtomicU64, &AtomicU64) {
        match resource {
            Resource::Qp => (&self.qps, &self.peak_qps),
            Resource::Cq => (&self.cqs, &self.peak_cqs),
            Resource::Mr => (&self.mrs, &self.peak_mrs),
            Resource::Pd => (&self.pds, &self.peak_pds),
            Resource::Ah => (&self.ahs, &self.peak_ahs),
            Resource::Counter => (&self.counters, &self.peak_counters),
        }
    }
}
