//! One rank's memory. It panics at a touch of what the application has not lent to the protocol.

use weft_protocol::Buffer;

/// What the application writes over bytes that it has finished with.
const SCRIBBLE: u8 = 0xff;

struct Allocation {
    bytes: Vec<u8>,
    region: u32,
    lent: bool,
}

/// The upper half of an address numbers its allocation.
#[derive(Default)]
pub struct Memory {
    allocations: Vec<Allocation>,
    /// The communicator of each region, and a bit for each communicator whose regions are closed.
    pub owners: Vec<u64>,
    pub evicted: u64,
    /// The writes that the GPU may not see until a read through their rail.
    unflushed: Vec<(u8, Buffer)>,
}

/// The `len` bytes at `address`, as the network sees them.
pub fn at(address: u64, len: usize) -> Buffer {
    buffer(0, address, len, true)
}

fn buffer(region: u32, address: u64, len: usize, on_host: bool) -> Buffer {
    // SAFETY: the address is never dereferenced. It only indexes a `Memory`, which checks it.
    unsafe { Buffer::new(region, address, len as u64, on_host) }
}

impl Memory {
    pub fn lend(&mut self, region: u32, bytes: Vec<u8>, on_host: bool) -> Buffer {
        let (address, len) = ((self.allocations.len() as u64) << 32, bytes.len());
        self.allocations.push(Allocation { bytes, region, lent: true });
        buffer(region, address, len, on_host)
    }

    pub fn take_back(&mut self, buffer: Buffer) -> Vec<u8> {
        let allocation = &mut self.allocations[(buffer.address() >> 32) as usize];
        allocation.lent = false;
        std::mem::take(&mut allocation.bytes)
    }

    pub fn region_of(&self, address: u64) -> u32 {
        self.allocations[(address >> 32) as usize].region
    }

    pub fn is_closed(&self, address: u64) -> bool {
        self.evicted >> self.owners[self.region_of(address) as usize] & 1 == 1
    }

    pub fn bytes(&mut self, buffer: Buffer) -> &mut [u8] {
        if buffer.is_empty() {
            return &mut [];
        }
        let allocation = &mut self.allocations[(buffer.address() >> 32) as usize];
        assert!(allocation.lent, "{buffer:x?} was touched after it was given back");
        &mut allocation.bytes[buffer.address() as u32 as usize..][..buffer.len() as usize]
    }

    /// Writes as a transfer does, which must keep off what the application has finished with.
    pub fn fill(&mut self, address: u64, bytes: &[u8]) {
        let place = self.bytes(at(address, bytes.len()));
        let reused = place.first() == Some(&SCRIBBLE);
        assert!(!reused, "the bytes at {address:x} were written after they were given back");
        place.copy_from_slice(bytes);
    }

    /// The application uses a part of a window for something else.
    pub fn reuse(&mut self, buffer: Buffer) {
        self.bytes(buffer).fill(SCRIBBLE);
    }

    pub fn hide(&mut self, rail: u8, buffer: Buffer) {
        self.unflushed.push((rail, buffer));
    }

    pub fn flush(&mut self, rail: u8) {
        self.unflushed.retain(|&(other, _)| other != rail);
    }

    pub fn is_flushed(&self, buffer: Buffer) -> bool {
        let range = buffer.address()..buffer.address() + buffer.len();
        buffer.on_host() || !self.unflushed.iter().any(|(_, it)| range.contains(&it.address()))
    }

    pub fn assert_flushed(&self, buffer: Buffer) {
        assert!(self.is_flushed(buffer), "the GPU was shown {buffer:x?} before its flush");
    }
}
