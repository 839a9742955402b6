//! Arguments that NCCL should never pass. Each is refused, writes nothing, and breaks nothing.

use std::ptr::{self, null_mut};
use std::sync::LazyLock;

use weft_host::gin::raw::Offer;
use weft_host::gin::{Place, Signal, Transfer, Version, Window};
use weft_host::{Code, Handle, MemoryKind, Pattern, Result, log};
use weft_test_gpu::Place::{Gpu, Hole};
use weft_tests::{KIB, for_a_while, gpu, until};

use super::solo;
use super::team::{KINDS, Member, Team, WORD, assert_holds, load, on_both_kinds, on_tables};
use crate::assert_fails;

const SIZE: usize = 16 * KIB;

#[track_caller]
fn assert_refused<T>(result: Result<T>) {
    assert_fails(Code::InvalidArgument, result);
}

/// Lets rank 0 `misuse` a source of [`SIZE`] bytes and a blank window, and checks that no harm is
/// done. The window has [`SIZE`] bytes on rank 0, and half as many on rank 1.
fn assert_harmless(member: &mut Member, misuse: impl Fn(&mut Member, &Window, &Window)) {
    let from = member.window(SIZE, Pattern::Seeded(1));
    let memory = member.memory(2 * SIZE, Pattern::Blank);
    let range = KIB..KIB + SIZE / (1 + member.rank);
    let to = member.keep(member.setup(|comm| comm.register_with(&memory, range, 0, None)).unwrap());
    if member.rank == 0 {
        misuse(member, &from, &to);
    }
    member.sync();
    member.assert_all_to_all();
    assert_holds(&memory, Pattern::Blank);
    assert_holds(from.memory(), Pattern::Seeded(1));
}

#[test]
fn a_transfer_outside_a_window_is_refused() {
    let misuse = |member: &mut Member, from: &Window, to: &Window| {
        const FAR: usize = usize::MAX - 3;
        // Local offset, remote offset, size. The remote window ends at half of `SIZE`.
        let local = [(SIZE, 0, 1), (SIZE - 7, 0, 8), (FAR, 0, 8)];
        let remote = [(0, SIZE / 2, 1), (0, 0, SIZE / 2 + 1), (0, FAR, 8), (8, 8, FAR)];
        for (local, remote, size) in local.into_iter().chain(remote) {
            let put = Transfer::new(from.at(local), 1, to.at(remote), size);
            assert_refused(member.proxy.put(0, put));
            assert_refused(member.proxy.put_signal(0, put, Signal::inc(to.at(0))));
            if member.table().has_get() {
                assert_refused(member.proxy.get(0, put));
            }
        }
    };
    solo().run(|_| on_tables(&Version::ALL, 2, |member| assert_harmless(member, misuse)));
}

#[test]
fn a_bad_signal_is_refused_and_its_data_is_not_written() {
    let misuse = |member: &mut Member, from: &Window, to: &Window| {
        let put = Transfer::new(from.at(0), 1, to.at(0), KIB);
        let places = [SIZE / 2, usize::MAX - 7, 4, WORD + 1].map(|offset| to.at(offset));
        let misplaced = places.into_iter().chain([Place::NULL]).map(Signal::inc);
        let unknown = [0, 3, u32::MAX].map(|op| Signal { op, ..Signal::inc(to.at(0)) });
        for signal in misplaced.chain(unknown) {
            assert_refused(member.proxy.put_signal(0, put, signal));
            assert_refused(member.proxy.signal(0, 1, signal));
        }
    };
    solo().run(|_| on_both_kinds(2, |member| assert_harmless(member, misuse)));
}

#[test]
fn a_bad_rank_or_handle_is_refused() {
    solo().run(|_| {
        on_both_kinds(2, |member| {
            let gone = member.register(&member.memory(SIZE, Pattern::Blank));
            let handles = [null_mut(), gone.raw(), ptr::without_provenance_mut(0x5A1E_5A1E_5A10)];
            gone.deregister().unwrap();
            assert_harmless(member, |member, from, to| {
                let good = Transfer::new(from.at(0), 1, to.at(0), 8);
                let mut bad =
                    vec![Transfer { rank: 2, ..good }, Transfer { rank: u32::MAX, ..good }];
                for handle in handles {
                    // SAFETY: the plugin looks handles up, and so refuses these.
                    let place = unsafe { Place::from_raw(handle, 0) };
                    bad.extend([
                        Transfer { local: place, ..good },
                        Transfer { remote: place, ..good },
                    ]);
                    assert_refused(member.proxy.signal(0, 1, Signal::inc(place)));
                    // SAFETY: the plugin looks the handle up, and so refuses it.
                    let result =
                        unsafe { member.comm.table().dereg_mr_sym(member.comm.raw(), handle) };
                    // NCCL cleans up after a failed registration with a null handle.
                    if handle.is_null() { result.unwrap() } else { assert_refused(result) }
                }
                for transfer in bad {
                    assert_refused(member.proxy.put(0, transfer));
                    assert_refused(member.proxy.get(0, transfer));
                }
            });
        });
    });
}

#[test]
fn null_arguments_of_operations_are_refused() {
    let misuse = |member: &mut Member, from: &Window, to: &Window| {
        let (table, comm, context) = (member.comm.table(), member.comm.raw(), member.proxy.raw());
        let (put, signal) = (Transfer::new(from.at(0), 1, to.at(0), 8), Signal::inc(to.at(0)));
        let (null, mut out, mut done) = (null_mut(), null_mut(), 0);
        // SAFETY: the plugin refuses null, and all else is live.
        unsafe {
            assert_refused(table.iput(null, 0, put, &mut out));
            assert_refused(table.iput(context, 0, put, null.cast()));
            assert_refused(table.iput_signal(null, 0, put, signal, &mut out));
            assert_refused(table.iput_signal(context, 0, put, signal, null.cast()));
            assert_refused(table.test(comm, null, &mut done));
            assert_refused(table.progress(null));
            assert_refused(table.dereg_mr_sym(null, to.raw()));
            table.close_coll(null).expect("NCCL cleans up after a failed connect");
            if member.table().has_get() {
                assert_refused(table.iget(null, 0, put, &mut out));
                assert_refused(table.iget(context, 0, put, null.cast()));
                assert_refused(table.iflush(context, 0, null, 0, null.cast()));
                assert_refused(table.create_context(null, 1, &mut out));
                assert_refused(table.create_context(comm, 1, null.cast()));
            }
        }
    };
    solo().run(|rank| {
        let _running = rank.init();
        for table in Version::ALL {
            Team::new(table, MemoryKind::Host, 2).run(|member| assert_harmless(member, misuse));
        }
    });
}

#[test]
fn bad_arguments_of_setup_are_refused() {
    solo().run(|_| {
        for context in Version::ALL.map(|table| load(table).init(1).unwrap()) {
            let (table, ctx, (listener, handle)) =
                (context.table(), context.raw(), context.listen(0).unwrap());
            for device in [-1, context.devices().unwrap()] {
                assert_refused(context.properties(device));
                assert_refused(context.listen(device));
            }
            let (mut handle, null, mut out) = (Handle::from(handle), null_mut(), null_mut());
            let (mut handles, raw) = ([handle.as_mut_ptr()], listener.raw());
            let handles = handles.as_mut_ptr();
            // SAFETY: the plugin refuses null and such numbers, and all else is live.
            unsafe {
                assert_refused(table.devices(null_mut()));
                assert_refused(table.get_properties(0, null));
                assert_refused(table.listen(ctx, 0, null, &mut out));
                assert_refused(table.connect(ctx, null.cast(), 1, 0, raw, &mut out));
                assert_refused(table.connect(ctx, [null].as_mut_ptr(), 1, 0, raw, &mut out));
                assert_refused(table.connect(ctx, handles, 1, 0, null, &mut out));
                assert_refused(table.connect(ctx, handles, 1, 0, raw, null.cast()));
                for (ranks, rank) in [(0, 0), (-1, 0), (1, 1), (1, -1)] {
                    assert_refused(table.connect(ctx, handles, ranks, rank, raw, &mut out));
                }
            }
            assert!(listener.connect(&[handle.bytes(), [0; Handle::BYTES]], 0).is_err());
            assert_ne!(log::take_warnings(), [""; 0]);
        }
    });
}

/// Lets each of three ranks in turn `spoil` its part of a registration. The collComm must go on.
fn assert_registration_fails_on_all(spoil: impl Fn(Offer) -> Offer + Sync) {
    solo().run(|_| {
        Team::new(Version::Rma15, MemoryKind::Cuda, 3).run(|member| {
            let memory = member.memory(SIZE, Pattern::Blank);
            let (data, kind) = (memory.address().cast(), memory.kind().raw());
            let good = Offer { data, size: SIZE, kind, flags: 0, fd: None };
            for culprit in 0..member.ranks {
                let (offer, code) = match member.rank == culprit {
                    true => (spoil(good), Code::InvalidArgument),
                    false => (good, Code::RemoteError),
                };
                // SAFETY: the good memory is live, and the plugin refuses the rest.
                let result = member.setup(|comm| unsafe {
                    comm.table().reg_mr_sym(comm.raw(), offer, &mut null_mut(), null_mut())
                });
                assert_eq!(result.map_err(|error| error.code()), Err(Some(code)));
                member.assert_all_to_all();
            }
        });
        assert_eq!(log::take_warnings().len(), 9, "each rank must say why");
    });
}

#[test]
fn a_null_address_on_one_rank_fails_the_registration_on_all() {
    assert_registration_fails_on_all(|good| Offer { data: null_mut(), ..good });
}

#[test]
fn an_unknown_type_of_memory_on_one_rank_fails_the_registration_on_all() {
    assert_registration_fails_on_all(|good| Offer { kind: 7, ..good });
}

#[test]
fn a_hole_in_one_ranks_memory_fails_the_registration_on_all() {
    let holed = LazyLock::new(|| gpu().alloc_vmm(&[Gpu(0), Hole, Gpu(0)]).unwrap());
    assert_registration_fails_on_all(|good| Offer {
        data: holed.as_ptr(),
        size: holed.size(),
        ..good
    });
}

#[test]
fn what_a_peer_sends_for_a_deregistered_window_is_written_nowhere() {
    solo().run(|rank| {
        let _running = rank.init();
        for kind in KINDS {
            Team::new(Version::Rma15, kind, 2).run_and_leave(|mut member| {
                let (from, memory) =
                    (member.window(SIZE, Pattern::Seeded(1)), member.memory(SIZE, Pattern::Blank));
                let stale = Some(member.register(&memory)).filter(|_| member.rank == 0);
                // This window might take the place of the deregistered one in rank 1's tables.
                let successor = member.window(SIZE, Pattern::Blank);
                member.meet();
                if let Some(stale) = &stale {
                    for size in [8, SIZE] {
                        let put = Transfer::new(from.at(0), 1, stale.at(0), size);
                        member.proxy.put_signal(0, put, Signal::inc(stale.at(0))).unwrap();
                    }
                    // The sender may or may not get an error.
                    until(|| {
                        (member.proxy.turn().is_err() || member.proxy.outstanding() == 0)
                            .then_some(())
                    });
                }
                let have_all_come = member.arrive();
                while !have_all_come() {
                    for_a_while(|| drop(member.proxy.turn()));
                }
                for_a_while(|| drop(member.proxy.turn()));
                assert_holds(&memory, Pattern::Blank);
                assert_holds(successor.memory(), Pattern::Blank);
            });
        }
        log::take();
    });
}
