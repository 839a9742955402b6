//! What the fuzz targets share: a NIC that takes everything, and the events that an input stands for.

use std::collections::VecDeque;
use std::time::Duration;

use weft_protocol::wire::{Address, Cookie, Handle, Introduction, Link};
use weft_protocol::*;

/// The secret of every link, so that an input can easily name one.
const SECRET: u32 = 0;
/// The size of the one registration, which starts at address 0.
const MEMORY_BYTES: u64 = 1 << 20;

/// The `len` bytes at `offset` of the registration.
pub fn buffer(offset: u64, len: u64, on_host: bool) -> Buffer {
    // SAFETY: nothing dereferences it, since neither this NIC nor its host touches memory.
    unsafe { Buffer::new(0, 0, MEMORY_BYTES, on_host) }.slice(offset, len)
}

pub fn config() -> Config {
    let rails = [1, 2].map(|byte| Address::new(&[byte]).unwrap()).to_vec();
    let (inboxes, (keepalive, host, process, settings)) = (rails.clone(), Default::default());
    let introduction = Introduction {
        endpoint: 1,
        rails,
        inboxes,
        keepalive,
        eager_bytes: 256,
        host,
        process,
        rank: None,
        settings,
    };
    Config {
        introduction,
        fabric: 0,
        fails_over: true,
        is_offloaded: true,
        striping: Striping { stripe_bytes: 128, rounds_up: true, threaded_bytes: None, packet_bytes: 0 },
        max_landings: 8,
        connect_timeout: Duration::from_secs(9),
        peer_timeout: Duration::from_secs(5),
    }
}

/// The handle of a GIN rank that has this [`config`].
pub fn handle() -> Handle {
    Handle { fabric: 0, contact: config().introduction.contact(), listener: Link::new(0, SECRET) }
}

/// Cuts an input into packets and landings. Each starts with a byte: its length, or 0 for a landing.
pub fn events(mut input: &[u8]) -> impl Iterator<Item = Event<'static>> {
    std::iter::from_fn(move || {
        let (&len, rest) = input.split_first()?;
        let bytes;
        (bytes, input) = rest.split_at_checked(if len == 0 { 6 } else { len.into() })?;
        Some(match (len, bytes) {
            (0, &[a, b, c, d, e, f]) => {
                let (cookie, len) =
                    (Cookie(u32::from_le_bytes([a, b, c, d])), u16::from_le_bytes([e, f]));
                Event::Landed(Landing { rail: 0, from: None, cookie, len: len.into() })
            }
            _ => Event::Packet(bytes.to_vec().into()),
        })
    })
}

/// Every operation succeeds. Packets come back to it, and writes go nowhere.
#[derive(Default)]
pub struct Loopback(pub VecDeque<(u8, Event<'static>)>);

impl Loopback {
    fn finish(&mut self, rail: u8, op: Op) -> Post {
        self.0.push_back((rail, Event::Finished(op)));
        Post::Posted
    }
}

impl Nic for Loopback {
    fn insert(&mut self, _: u8, _: &Address) -> Result<Route, NicError> {
        Ok(Route(0))
    }
    fn remove(&mut self, _: u8, _: Route) {}
    fn reserve(&mut self, _: usize) -> Capacity {
        Capacity { packets: 16, transfers: 16 }
    }
    fn target(&self, buffer: Buffer) -> Target<'_> {
        Target { address: buffer.address(), keys: &[1, 2], serial: 1 }
    }
    fn send(&mut self, rail: u8, _: Route, frames: &[u8], payload: Buffer, op: Op) -> Post {
        assert!(frames.len() + payload.len() as usize <= MAX_PACKET_BYTES);
        let packet = [frames, &vec![0; payload.len() as usize]].concat();
        self.0.push_back((rail, Event::Packet(packet.into())));
        self.finish(rail, op)
    }
    fn send_in_place(&mut self, rail: u8, to: Route, frame: &[u8], source: Buffer, op: Op) -> Post {
        self.send(rail, to, frame, source, op)
    }
    fn write(&mut self, write: Write, op: Op) -> Post {
        self.finish(write.rail, op)
    }
    fn read(&mut self, write: Write, op: Op) -> Post {
        self.finish(write.rail, op)
    }
    fn upload(&mut self, rail: u8, _: Buffer, _: Buffer, op: Op) -> Post {
        self.finish(rail, op)
    }
    fn flush(&mut self, rail: u8, _: Buffer, op: Op) -> Post {
        self.finish(rail, op)
    }
    fn poll(&mut self, _: u8, mut handle: impl FnMut(&mut Self, u8, Event<'_>)) -> bool {
        let batch = std::mem::take(&mut self.0);
        batch.into_iter().map(|(rail, event)| handle(self, rail, event)).count() > 0
    }
}

impl Host for Loopback {
    fn random(&mut self) -> u64 {
        SECRET.into()
    }
    fn micros(&self) -> u32 {
        0
    }
    fn report(&mut self, _: u8, _: &str, _: RailChange) {}
    fn describe(&self, _: &Address) -> String {
        String::new()
    }
    fn check_keepalive(&mut self, _: u64, _: &Address) -> Result<(), NicError> {
        Ok(())
    }
    fn end_keepalive(&mut self, _: u64) {}
    fn checksum(&mut self, _: Buffer) -> Result<u32, NicError> {
        Ok(0)
    }
    fn verify(&mut self, _: u8, _: Buffer, _: u32) -> Result<(), NicError> {
        Ok(())
    }
    fn place(&mut self, bytes: &[u8], to: Buffer) {
        assert!(bytes.is_empty() || (to.on_host() && bytes.len() as u64 <= to.len()));
    }
    fn stash(&mut self, bytes: &[u8], bounce: Buffer) {
        self.place(bytes, bounce);
    }
    fn unstash(&mut self, bounce: Buffer, to: Buffer) {
        assert!(to.on_host() && bounce.len() <= to.len());
    }
}
