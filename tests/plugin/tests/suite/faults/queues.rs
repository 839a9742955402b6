//! The queues of a rail, in states that NCCL's calls reach only by chance.

use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use weft_fabric::{
    Access, Completion, Local, Memory, PacketOptions, Rail, RailOptions, Refusal, Source, Write,
};
use weft_host::MemoryKind;
use weft_tests::{Footprint, MIB, until};

use super::{Fabric, alone_on_p5, keep_polling};
use crate::fabric::{nics, two_ends};

fn open() -> Rail<()> {
    let packets = Some(PacketOptions {
        max_bytes: 256,
        own_endpoint: true,
        low_latency: false,
        receive_batch: 1,
    });
    Rail::open(&nics()[0], RailOptions { packets, cq_size: 4096, batch: 16, waitable: false })
        .unwrap()
}

/// Polls `rail`, and counts the packets that have come and the operations that have ended.
fn drain(rail: &mut Rail<()>) -> usize {
    rail.poll();
    let mut count = 0;
    while let Some(completion) = rail.next_completion() {
        count += 1;
        if let Completion::Packet(packet) = completion {
            // SAFETY: it came from this rail.
            unsafe { rail.recycle(packet) };
        }
    }
    count
}

/// Has `near` post, and drives both until it has connected.
fn connect(
    near: &mut Rail<()>,
    far: &mut Rail<()>,
    post: impl Fn(&mut Rail<()>) -> Result<(), Refusal>,
) {
    until(|| post(near).map_err(|_| [drain(near), drain(far)]).ok());
}

/// A stale handle can name a TCP port that has since become a data endpoint's.
#[test]
fn a_stray_packet_does_not_hold_up_a_burst_of_others() {
    const BURST: usize = 100;
    Fabric::Tcp.solo().run(|_| {
        let (mut near, mut far) = (open(), open());
        let [data, control] =
            [far.data_address(), far.control_address()].map(|it| near.insert(it).unwrap());
        // SAFETY: both routes stay inserted.
        let send =
            |to, len| move |rail: &mut Rail<()>| unsafe { rail.send(to, &vec![0; len], &[], ()) };
        for (to, len) in [(control, 1), (data, 1), (data, 200), (data, 1)] {
            connect(&mut near, &mut far, send(to, len));
            keep_polling(Duration::from_millis(50), || _ = [drain(&mut near), drain(&mut far)]);
        }
        (0..BURST).for_each(|_| send(control, 1)(&mut near).unwrap());
        let mut come = 0;
        until(|| {
            drain(&mut near);
            come += drain(&mut far);
            (come >= BURST).then_some(())
        });
    });
}

/// A rail's thread polls on while it has no room for completions.
#[test]
fn an_error_that_waits_to_be_read_is_not_lost() {
    const WRITES: usize = 4;
    Fabric::Tcp.solo().run(|_| {
        let mut bytes = vec![0u8; 64 * MIB];
        let (address, len) = (bytes.as_mut_ptr() as u64, bytes.len());
        let (mut near, mut far) = (open(), open());
        let memory = Memory { address, len, source: Source::Host };
        // SAFETY: the bytes outlive both rails.
        let (source, target) = unsafe {
            (near.register(&memory, Access::Source), far.register(&memory, Access::Target))
        };
        let from = Local { descriptor: near.descriptor(source.unwrap()), address, len: len as u32 };
        let (to, at) = (near.insert(far.data_address()).unwrap(), far.remote(target.unwrap()));
        // SAFETY: the route and the region stay.
        let write =
            |rail: &mut Rail<()>| unsafe { rail.write(Write { to, from, at, data: Some(0) }, ()) };
        connect(&mut near, &mut far, write);
        (1..WRITES).for_each(|_| write(&mut near).unwrap());
        drop(far);
        keep_polling(Duration::from_millis(100), || _ = near.has_unread() || near.poll());
        let mut ended = 0;
        until(|| {
            ended += drain(&mut near);
            (ended == WRITES).then_some(())
        });
    });
}

/// A peer's provider sends its first bytes only when it is next polled, which may be never.
#[test]
fn a_closing_rail_leaves_no_socket_of_a_peer_that_has_said_nothing() {
    let through_rxm = Fabric::Tcp.solo().env("FI_PROVIDER", "tcp;ofi_rxm");
    for test in [Fabric::Tcp.solo(), through_rxm] {
        test.run(|_| {
            let mut bystander = open();
            let dial = |address: &[u8]| {
                let port = u16::from_be_bytes([address[2], address[3]]);
                TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap()
            };
            let spared = dial(bystander.data_address());
            keep_polling(Duration::from_millis(20), || _ = drain(&mut bystander));

            let footprint = Footprint::take();
            let mut rail = open();
            let silent = [rail.data_address(), rail.control_address()].map(dial);
            keep_polling(Duration::from_millis(20), || _ = drain(&mut rail));
            drop((rail, silent));
            footprint.assert_nothing_left();
            spared.set_nonblocking(true).unwrap();
            assert_eq!(spared.peek(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
        });
    }
}

#[test]
fn a_rail_whose_pools_cannot_grow_goes_on() {
    alone_on_p5(MemoryKind::Host).only_on_simulator().run(|rank| {
        let (mut near, mut far) = two_ends(&nics());
        rank.network().inject("call fi_mr_regattr 1 ENOMEM").unwrap();
        (0..2).for_each(|_| near.rail.expect_peers(100));
        assert_eq!(near.rail.packet_capacity(), 128);
        near.send(&mut far, 200);
        near.rail.expect_peers(1000);
        assert_eq!(near.rail.packet_capacity(), 1024);
    });
}
