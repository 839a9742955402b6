//! Laying out the kernels' structs in one run of bytes, for a known address on the GPU.

use serde::{Deserialize, Serialize};
use weft_fabric::gda::SendQueue;
use zerocopy::{FromZeros, Immutable, IntoBytes};

use super::heap::Contents;
use super::layout::{self, Context, Count, Endpoint, Part, QueuePairV1, QueuePairV2, Window};
use super::shape::{Backend, DATA, FIRST_COUNTER, PUT_VALUE};

/// The bytes of a put-value's slot in the pool.
pub const SLOT_BYTES: u32 = 8;
/// Kernels write to some of the structs, so each starts a cache line of the GPU's.
pub const LINE_BYTES: usize = 128;

/// How a work request names a queue pair: by its number and its key.
pub type Name = (u16, u32);

/// Registered memory, as a peer's work request names it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Place {
    pub address: u64,
    pub key: u32,
}

/// A queue pair that posts. Its queue has the GPU's addresses.
pub struct Sender {
    pub queue: SendQueue,
    /// The GPU's address of the count of the queue pair's finished work.
    pub finished: u64,
}

/// This rank's own part of a context.
pub struct Row {
    pub rail: usize,
    pub senders: Vec<Sender>,
    /// The address of each signal's count.
    pub signals: Vec<u64>,
    /// Where the slots of put-values are, in backend version 1.
    pub pool: u64,
}

/// What a context's work requests say of one rank.
pub struct Target<'a> {
    pub address_handle: u16,
    pub scratch: Place,
    /// The queue pair that takes writes with no signal, and so counts nothing.
    pub sink: Name,
    pub signals: &'a [Name],
}

/// All that a context's structs are made from. `rank` is this rank's place among the `targets`, and
/// `local_key` is the key of the scratch space and the pool.
pub struct Described<'a> {
    pub row: &'a Row,
    pub local_key: u32,
    pub rank: usize,
    pub targets: Vec<Target<'a>>,
}

struct Image {
    base: u64,
    bytes: Vec<u8>,
}

impl Image {
    /// An image that leaves its first `head` bytes for [`Self::finish`] to fill.
    fn new(base: u64, head: usize) -> Self {
        Self { base, bytes: vec![0; head] }
    }

    /// Appends `value`, and gives its address.
    fn push(&mut self, value: &(impl IntoBytes + Immutable + ?Sized)) -> u64 {
        let start = self.bytes.len().next_multiple_of(LINE_BYTES);
        self.bytes.resize(start, 0);
        self.bytes.extend(value.as_bytes());
        self.base + start as u64
    }

    /// Appends an array, and gives its address, or null if it is empty.
    fn push_all<T: IntoBytes + Immutable>(&mut self, items: impl IntoIterator<Item = T>) -> u64 {
        let items: Vec<T> = items.into_iter().collect();
        if items.is_empty() { 0 } else { self.push(&items[..]) }
    }

    fn finish(mut self, head: &[impl IntoBytes + Immutable]) -> Vec<u8> {
        head.write_to_prefix(&mut self.bytes).expect("room was left for it");
        self.bytes
    }
}

/// The bytes of an array of contexts at `base`, followed by all the structs that they point to.
pub fn contexts(base: u64, backend: Backend, contexts: &[Described<'_>]) -> Vec<u8> {
    let mut image = Image::new(base, contexts.len() * size_of::<Context>());
    let head: Vec<_> = contexts.iter().map(|it| context(&mut image, backend, it)).collect();
    image.finish(&head)
}

fn context(image: &mut Image, backend: Backend, described: &Described<'_>) -> Context {
    let &Described { row, local_key, rank, ref targets } = described;
    // Ranks may differ in their numbers of signals. A write for a signal that its target lacks goes
    // to the sink, and lands uncounted.
    let signals = targets.iter().map(|target| target.signals.len()).max().unwrap_or(0);
    let table = || (0..=signals).flat_map(|line| targets.iter().map(move |target| (line, target)));
    let names = || {
        table()
            .map(|(line, target)| *target.signals.get(line.wrapping_sub(1)).unwrap_or(&target.sink))
    };
    // Address handles are the domain's, so one table serves all the context's queue pairs.
    let shared = Endpoint {
        address_handles: image.push_all(table().map(|(_, target)| target.address_handle)),
        numbers: image.push_all(names().map(|(number, _)| number)),
        keys: image.push_all(names().map(|(_, key)| key)),
        ..Endpoint::new_zeroed()
    };
    let endpoint = |Sender { queue, finished }: &Sender| Endpoint {
        queue_pair: queue_pair(image, backend, queue),
        finished: *finished,
        entries: queue.entries,
        ..shared
    };
    let endpoints: Vec<_> = row.senders.iter().map(endpoint).collect();
    let mut count = |endpoint, value| image.push(&Count { endpoint, value, ..Count::new_zeroed() });
    let counters: Vec<_> =
        endpoints[FIRST_COUNTER..].iter().map(|&it| count(it, it.finished)).collect();
    let signals: Vec<_> =
        row.signals.iter().map(|&value| count(Endpoint::new_zeroed(), value)).collect();
    Context {
        data: endpoints[DATA],
        put_value: Endpoint { pool: row.pool, ..endpoints[PUT_VALUE] },
        counter_count: counters.len() as u32,
        signal_count: signals.len() as u32,
        counters: image.push_all(counters),
        signals: image.push_all(signals),
        ranks: targets.len() as u32,
        rank: rank as u32,
        rail: row.rail as u32,
        scratch_key: local_key,
        scratch: targets[rank].scratch.address,
        remote_scratches: image.push_all(targets.iter().map(|target| target.scratch.address)),
        remote_scratch_keys: image.push_all(targets.iter().map(|target| target.scratch.key)),
        pool_key: local_key,
        pool_slot_bytes: SLOT_BYTES,
        ..Context::new_zeroed()
    }
}

/// Reads the endpoints that post work, as the kernels have left them, from the `count` contexts at
/// `base`.
pub fn senders(structs: &Contents, base: u64, count: usize) -> Vec<Endpoint> {
    let at = |index: usize| structs.at::<Context>(base + (index * size_of::<Context>()) as u64);
    let of_context = |context: Context| {
        let counter =
            move |index: u32| structs.at(structs.at(context.counters + 8 * u64::from(index))?);
        [context.data, context.put_value]
            .into_iter()
            .chain((0..context.counter_count).map_while(counter))
    };
    (0..count).filter_map(at).flat_map(of_context).collect()
}

fn queue_pair(image: &mut Image, backend: Backend, queue: &SendQueue) -> u64 {
    /// A work request has its header first. For RDMA the remote buffer follows, and then the local one.
    const AFTER_HEADER: u8 = 32;
    const AFTER_REMOTE_BUFFER: u8 = 48;
    let &SendQueue { ring, doorbell, entry_bytes, entries, max_batch, inline_bytes } = queue;
    let sends = layout::SendQueue {
        max_buffers: 1,
        entries,
        entry_mask: entries - 1,
        entries_log2: entries.ilog2(),
        max_batch,
        ring,
        doorbell,
        ..FromZeros::new_zeroed()
    };
    match backend {
        Backend::V1 => image.push(&QueuePairV1 { sends, ..FromZeros::new_zeroed() }),
        Backend::V2 => image.push(&QueuePairV2 {
            sends,
            remote_buffer_at: AFTER_HEADER,
            local_buffer_at: AFTER_REMOTE_BUFFER,
            send_buffers_at: AFTER_HEADER,
            inline_send_at: AFTER_HEADER,
            inline_write_at: if inline_bytes > 0 { AFTER_REMOTE_BUFFER } else { 0 },
            inline_bytes,
            max_rdma_buffers: 1,
            entry_bytes: entry_bytes as u16,
            ..FromZeros::new_zeroed()
        }),
    }
}

/// The bytes of a window at `base`: an array with a pointer for each rail, followed by the structs
/// that those point to. `places` has a list for each rank, with an entry for each rail.
pub fn window(base: u64, local_keys: &[u32], rank: usize, places: &[Vec<Place>]) -> Vec<u8> {
    let mut image = Image::new(base, local_keys.len() * size_of::<u64>());
    let on_rail = |(rail, &local_key): (usize, &u32)| {
        let head =
            Window { local_key, ranks: places.len() as u32, address: places[rank][rail].address };
        let part = |Place { address, key }| Part { address, key, _padding: 0 };
        let parts: Vec<_> = places.iter().map(|by_rail| part(by_rail[rail])).collect();
        image.push(&[head.as_bytes(), parts.as_bytes()].concat()[..])
    };
    let pointers: Vec<_> = local_keys.iter().enumerate().map(on_rail).collect();
    image.finish(&pointers)
}
