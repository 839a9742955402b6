//! Past a limit comes a quick refusal that names it.

use std::iter;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, setrlimit};
use weft_host::MemoryKind::Host;
use weft_host::{Code, Result};
use weft_tests::{KIB, assert_carries, connect_locally};

use super::party::{self, Party};
use super::stream::assert_works;
use super::{Fabric, KINDS, alone_on_p5};
use crate::{assert_contains, assert_fails};

const PER_PORT: usize = 1 << 20;
/// A million calls in an unoptimised build, perhaps on a busy machine.
const FILLING_A_PORT: Duration = Duration::from_secs(240);
const RANKS: usize = 1 << 16;

/// Checks that `make` gives just so many, and then an error with that number. Returns them.
#[track_caller]
fn exhaust<T>(limit: usize, mut make: impl FnMut() -> Result<T>) -> Vec<T> {
    let made = iter::repeat_with(&mut make).take(limit).collect::<Result<_>>().unwrap();
    assert_contains(&assert_fails(Code::SystemError, make()), &limit.to_string());
    made
}

#[test]
fn a_port_has_so_many_listeners() {
    Fabric::Tcp.solo().allowing(FILLING_A_PORT).run(|rank| {
        let context = rank.init();
        let mut listeners = exhaust(PER_PORT, || Ok(context.listen(0)?.0));
        listeners.pop();
        assert_works(&context);
    });
}

#[test]
fn a_port_has_so_many_registrations() {
    Fabric::Tcp.solo().allowing(FILLING_A_PORT).run(|rank| {
        let ((sender, receiver), memory) =
            (connect_locally(&rank.init(), 0), party::memory(Host, 8));
        drop(exhaust(PER_PORT, || sender.register(&memory, 0..0)));
        assert_carries(&sender, &receiver);
    });
}

#[test]
fn a_gin_group_has_so_many_ranks() {
    Fabric::Tcp.solo().run(|_| {
        let (listener, handle) = party::init().unwrap().listen(0).unwrap();
        let warning =
            assert_fails(Code::InvalidArgument, listener.connect(&vec![handle; RANKS + 1], 0));
        assert_contains(&warning, &RANKS.to_string());
    });
}

#[test]
fn a_failed_registration_gives_its_size_and_type_the_total_and_the_memlock_limit() {
    const HELD: usize = 123_456;
    const SIZE: usize = 77_777;
    const MEMLOCK: u64 = 60 * KIB as u64;
    alone_on_p5(Host).only_on_simulator().run(|rank| {
        setrlimit(Resource::Memlock, Rlimit { current: Some(MEMLOCK), maximum: Some(MEMLOCK) })
            .unwrap();
        let memories = KINDS.map(|kind| party::memory(kind, SIZE));
        let (sender, receiver) = connect_locally(&rank.init(), 0);
        let _held = sender.register(&party::memory(Host, HELD), 0..HELD).unwrap();
        let mut party = Party::alone(KINDS[1]).unwrap();
        let total = party.data.memory().size() + party.signals.memory().size();

        rank.network().inject("call fi_mr_regattr 1+ ENOMEM").unwrap();
        for (memory, kind) in memories.iter().zip(["host memory", "GPU memory"]) {
            let net = assert_fails(Code::SystemError, sender.register(memory, 0..SIZE));
            let gin = assert_fails(Code::SystemError, party.comm.register(memory));
            for (warning, total) in [(net, HELD), (gin, total)] {
                assert_contains(&warning, &format!("{SIZE} bytes of {kind}"));
                assert_contains(&warning, &total.to_string());
                assert_contains(&warning, &MEMLOCK.to_string());
            }
        }
        rank.network().inject("clear").unwrap();
        assert_carries(&sender, &receiver);
        party.run(1).unwrap();
    });
}
