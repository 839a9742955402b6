//! Rails by themselves, on whichever provider the run has.

use std::env;
use std::path::PathBuf;

use weft_fabric::{
    Access, Arena, Chunk, Completion, Hints, Libfabric, Local, Memory, NicInfo, PacketOptions,
    Rail, RailOptions, Refusal, RegionId, Source, Trouble, Write,
};
use weft_tests::{MIB, Test, until};

const DEFAULT_CQ_SIZE: usize = 12288;

/// The NICs of this process's provider. On tcp there is only loopback.
pub fn nics() -> Vec<NicInfo> {
    let path = env::var_os("WEFT_LIBFABRIC").map(PathBuf::from);
    let hints = Hints { interfaces: &["lo".to_owned()], ..Hints::default() };
    Libfabric::load(path.as_deref()).unwrap().discover(&hints).unwrap()
}

/// A rail with a megabyte of memory, and a record of what it has reported.
pub struct End {
    /// The rail is the first field, so that it closes before its memory is freed.
    pub rail: Rail<()>,
    pub bytes: Chunk,
    pub region: RegionId,
    pub finished: usize,
    pub packets: usize,
    pub landed: usize,
    pub troubles: Vec<Trouble<()>>,
}

impl End {
    pub fn open(nic: &NicInfo) -> Self {
        let packets = Some(PacketOptions {
            max_bytes: 64,
            own_endpoint: true,
            low_latency: true,
            receive_batch: 1,
        });
        let options = RailOptions { packets, cq_size: DEFAULT_CQ_SIZE, batch: 32, waitable: false };
        let mut rail = Rail::open(nic, options).unwrap();
        let bytes = Arena::new(MIB).unwrap().take(MIB);
        let region = register(&mut rail, &bytes);
        Self { rail, bytes, region, finished: 0, packets: 0, landed: 0, troubles: Vec::new() }
    }

    /// Registers its memory once more, under another key.
    pub fn register_again(&mut self) -> RegionId {
        register(&mut self.rail, &self.bytes)
    }

    /// Describes a write of the first `len` bytes to the same place in `far`, and gives each end
    /// the other's address.
    pub fn write_to(&mut self, far: &mut Self, len: usize, data: Option<u32>) -> Write {
        far.rail.insert(self.rail.data_address()).unwrap();
        let (descriptor, address) = (self.rail.descriptor(self.region), self.bytes.as_ptr() as u64);
        let to = self.rail.insert(far.rail.data_address()).unwrap();
        let from = Local { descriptor, address, len: len as u32 };
        Write { to, from, at: far.rail.remote(far.region), data }
    }

    /// Posts `write`, and drives both ends for as long as the provider is not ready for it.
    pub fn post(&mut self, far: &mut Self, write: Write) {
        // SAFETY: addresses are never removed, and the source stays registered.
        until(|| match unsafe { self.rail.write(write, ()) } {
            Err(Refusal::Failed(error)) => panic!("{error}"),
            posted => posted.map_err(|_| [self.poll(), far.poll()]).ok(),
        });
    }

    pub fn poll(&mut self) {
        self.rail.check_events();
        self.rail.poll();
        while let Some(completion) = self.rail.next_completion() {
            match completion {
                Completion::Finished(()) => self.finished += 1,
                Completion::Landed { .. } => self.landed += 1,
                Completion::Trouble(trouble) => self.troubles.push(*trouble),
                Completion::Packet(packet) => {
                    self.packets += 1;
                    // SAFETY: the packet came from this rail.
                    unsafe { self.rail.recycle(packet) };
                }
            }
        }
    }

    /// Drives both ends until `is_done`.
    #[track_caller]
    pub fn drive(&mut self, far: &mut Self, is_done: impl Fn(&Self, &Self) -> bool) {
        until(|| {
            self.poll();
            far.poll();
            is_done(self, far).then_some(())
        });
    }

    /// Sends `count` packets to `far`, and waits until they have come.
    pub fn send(&mut self, far: &mut Self, count: usize) {
        let (to, total) =
            (self.rail.insert(far.rail.control_address()).unwrap(), far.packets + count);
        for _ in 0..count {
            // SAFETY: addresses are never removed.
            let send = |rail: &mut Rail<()>| unsafe { rail.send(to, &[7; 48], &[], ()) };
            until(|| send(&mut self.rail).map_err(|_| [self.poll(), far.poll()]).ok());
        }
        self.drive(far, |_, far| far.packets == total);
    }
}

fn register(rail: &mut Rail<()>, bytes: &Chunk) -> RegionId {
    let memory = Memory { address: bytes.as_ptr() as u64, len: bytes.len(), source: Source::Host };
    // SAFETY: an end keeps its bytes until its rail has closed.
    unsafe { rail.register(&memory, Access::Window) }.unwrap()
}

/// Two ends, on different NICs if there are two.
pub fn two_ends(nics: &[NicInfo]) -> (End, End) {
    (End::open(&nics[0]), End::open(&nics[1 % nics.len()]))
}

fn solo() -> Test {
    Test::solo().tables(&[weft_host::Version::V12])
}

fn assert_writes_without_data(provider: Option<&str>) {
    let nics = nics();
    assert!(provider.is_none_or(|name| nics[0].provider == name), "{}", nics[0].provider);
    let (mut near, mut far) = two_ends(&nics);
    for (round, len) in [(1, 8), (2, MIB), (3, 5000)] {
        near.bytes[..len].fill(round as u8);
        let write = near.write_to(&mut far, len, None);
        near.post(&mut far, write);
        until(|| {
            far.poll();
            near.poll();
            (near.finished == round).then_some(())
        });
        assert!(far.bytes[..len] == near.bytes[..len], "{len} bytes are not in place");
    }
    let write = near.write_to(&mut far, 8, Some(1));
    near.post(&mut far, write);
    near.drive(&mut far, |near, far| near.finished == 4 && far.landed > 0);
    assert_eq!((far.landed, far.troubles.len()), (1, 0));
}

#[test]
fn a_write_without_data_is_in_place_when_it_ends_and_its_target_is_not_told() {
    solo().run(|_| assert_writes_without_data(None));
}

#[test]
fn a_write_without_data_works_through_ofi_rxm() {
    let test = solo().only_on_tcp().env("FI_PROVIDER", "tcp;ofi_rxm");
    test.run(|_| assert_writes_without_data(Some("tcp;ofi_rxm")));
}

#[test]
fn a_nic_counts_the_endpoints_of_its_open_rails() {
    solo().run(|_| {
        let (nic, again) = (nics().swap_remove(0), nics().swap_remove(0));
        let (first, second) = (End::open(&nic), End::open(&again));
        let each = nic.profile.endpoints_per_rail;
        assert_eq!(first.rail.control_address() != first.rail.data_address(), each == 2);
        assert_eq!(nic.open_endpoints(), 2 * each);
        drop(first);
        assert_eq!(nic.open_endpoints(), each);
        drop(second);
        assert_eq!(nic.open_endpoints(), 0);
    });
}

#[test]
fn the_packet_pools_grow_with_the_peers_and_take_no_room_from_writes() {
    const PACKETS: usize = 300;
    solo().run(|_| {
        let nics = nics();
        let (mut near, mut far) = two_ends(&nics);
        let constants = |end: &End| (end.rail.room_for_writes(), end.rail.transfer_capacity());
        let before = constants(&near);
        assert!(before.0 >= DEFAULT_CQ_SIZE - 1536 && before.1 >= 512, "{before:?}");
        near.send(&mut far, 1);
        for (peers, capacity) in [(64, 128), (65, 256), (1, 256), (200, 512)] {
            near.rail.expect_peers(peers);
            assert_eq!(near.rail.packet_capacity(), capacity, "for {peers} peers");
        }
        far.rail.expect_peers(usize::MAX);
        assert_eq!([constants(&near), constants(&far)], [before; 2]);

        // More packets are sent at once than the pool held at first. On a NIC each finds a receive
        // without a poll.
        near.drive(&mut far, |near, _| near.finished == 1);
        let to = near.rail.insert(far.rail.control_address()).unwrap();
        for _ in 0..PACKETS {
            // SAFETY: the address stays inserted.
            until(|| match unsafe { near.rail.send(to, &[7; 48], &[], ()) } {
                Err(Refusal::Busy) => {
                    near.poll();
                    far.poll();
                    None
                }
                posted => Some(posted),
            })
            .unwrap();
        }
        if nics[0].profile.writes_complete_on_nic {
            until(|| {
                near.poll();
                (near.finished == 1 + PACKETS).then_some(())
            });
        }
        near.drive(&mut far, |_, far| far.packets == 1 + PACKETS);
    });
}
