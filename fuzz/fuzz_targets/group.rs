//! Any packets and landings, at a GIN group of one rank that puts to and gets from itself. The group
//! may fail, but must not panic.

#![no_main]

use std::time::{Duration, Instant};

use weft_fuzz::{Loopback, buffer, config, events, handle};
use weft_protocol::gin::{BLOCK_BYTES, Group, Memory, Options, Place, Signal};
use weft_protocol::{Buffer, NicError};

/// Its work takes effect at once.
struct Gpu;

impl Memory for Gpu {
    fn download(&mut self, _: Buffer, _: u16) -> u64 {
        1
    }
    fn block(&self, _: u16) -> Buffer {
        buffer(1 << 19, BLOCK_BYTES as u64, true)
    }
    fn slots(&mut self, first: usize, len: u64) -> Buffer {
        assert!(first as u64 * 8192 + len <= 1 << 20, "a group of one has 128 slots");
        buffer(0, len, true)
    }
    fn upload(&mut self, from: Buffer, to: Buffer) -> u64 {
        assert_eq!(from.len(), to.len());
        1
    }
    fn add_on_gpu(&mut self, _: usize, word: Buffer, value: u64) -> u64 {
        self.add_on_host(word, value);
        1
    }
    fn add_on_host(&mut self, word: Buffer, _: u64) {
        assert_eq!((word.address() % 8, word.len()), (0, 8));
    }
    fn completed(&mut self) -> Result<u64, NicError> {
        Ok(1)
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choices, input)) = input.split_first() else { return };
    let (nic, mut now) = (&mut Loopback::default(), Instant::now());
    let options = Options { direct: choices & 1 == 1, flushes: true, reads: true, pulls: true };
    let mut group = Group::new(nic, config(), options, (&[handle()], 0), now).unwrap();
    group.tick(nic, &mut Gpu, now);
    let window = group.add_window(nic, Some(buffer(0, 20_000, choices & 2 == 2))).unwrap();
    group.tick(nic, &mut Gpu, now);

    let (at, mut requests) = (Place { window, offset: 0 }, Vec::new());
    for (turn, event) in (0..).zip(events(input)) {
        match choices >> 2 & 3 {
            1 => requests.extend(group.put(0, at, at, 9000, Some(Signal { at, value: 1 }))),
            2 => requests.extend(group.get(0, at, at, 100)),
            _ => {}
        }
        nic.0.push_back((turn as u8 % 2, event));
        now += Duration::from_millis(u64::from(choices >> 4) * 100);
        group.tick(nic, &mut Gpu, now);
        requests.retain(|&request| group.test(request) == Ok(false));
    }
    group.report(nic, now, 0);
    group.try_remove_window(window);
    group.leave();
    (0..4).for_each(|_| _ = group.tick(nic, &mut Gpu, now));
});
