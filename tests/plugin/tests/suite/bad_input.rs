//! Bad input gets an error code and a warning, and harms nothing else.

use std::ffi::c_int;
use std::ptr::null_mut;

use nccl_sys::{NCCL_PTR_DMABUF, NCCL_PTR_HOST};
use weft_host::raw::{Opaque, STALE, Table, default_config};
use weft_host::{Code, Context, Handle, RecvComm, Result, SendComm, Version, log};
use weft_tests::{KIB, MIB, Message, Rank, Rig, Slot, Test};
use weft_tests::{assert_carries, connect_locally, finish, outcome, post, until};

use crate::{NEW_AND_OLD, assert_contains, assert_fails};

const NULL: Opaque = null_mut();
const SIZE: usize = 20 * KIB;

/// Makes each raw call, and checks that it is refused with `ncclInvalidArgument` and a warning.
macro_rules! assert_refused {
    ($($call:expr),+ $(,)?) => {$(
        // The last of these lines before a failure names the call.
        eprintln!("{}", stringify!($call));
        // SAFETY: the arguments are valid but for one, which the plugin promises to refuse.
        assert_fails(Code::InvalidArgument, unsafe { $call });
    )+};
}

/// A connection within one process, with a registered buffer at each end.
struct Fixture {
    from: Slot,
    to: Slot,
    sender: SendComm,
    receiver: RecvComm,
    context: Context,
}

impl Fixture {
    /// Runs `abuse` for each table, and checks that the connection still works.
    fn survives(abuse: impl Fn(&Self, &Table) + Sync) {
        Test::solo().run(|rank| {
            let context = rank.init();
            let (sender, receiver) = connect_locally(&context, 0);
            let fixture = Self {
                from: Slot::outgoing(&sender, Message::new(0, SIZE).on_host()),
                to: Slot::incoming(&receiver, Message::new(0, SIZE).on_host()),
                sender,
                receiver,
                context,
            };
            abuse(&fixture, fixture.context.table());
            assert_carries(&fixture.sender, &fixture.receiver);
            fixture.to.assert_blank();
        });
    }
}

/// The address and the memory handle of a slot's buffer.
fn raw(slot: &Slot) -> (Opaque, Opaque) {
    let data = slot.memory.address().wrapping_add(slot.range.start);
    (data.cast(), slot.registration.raw())
}

/// A raw receive of one buffer.
unsafe fn irecv(
    table: &Table,
    comm: Opaque,
    data: Opaque,
    size: usize,
    mhandle: Opaque,
) -> Result<()> {
    // SAFETY: each array has its one entry; the caller vouches for their contents.
    unsafe {
        table.irecv(comm, 1, &mut { data }, &mut { size }, &mut 0, &mut { mhandle }, &mut { STALE })
    }
}

#[test]
fn null_is_refused_by_the_calls_that_connect() {
    Fixture::survives(|it, table| {
        let (listener, mut handle) = it.context.listen(0).unwrap();
        let (context, handle, out) = (it.context.raw(), handle.as_mut_ptr(), &mut { NULL });
        assert_refused!(
            table.devices(null_mut()),
            table.get_properties(0, NULL),
            table.listen(context, 0, NULL, out),
            table.listen(context, 0, Handle::from([0; 128]).as_mut_ptr(), null_mut()),
            table.connect(context, 0, NULL, out, null_mut()),
            table.connect(context, 0, handle, null_mut(), null_mut()),
            table.accept(NULL, out, null_mut()),
            table.accept(listener.raw(), null_mut(), null_mut()),
        );
        if table.version().has_contexts() {
            assert_refused!(
                table.init(null_mut(), 1, &mut default_config(), Some(log::logger())),
                table.listen(NULL, 0, handle, out),
                table.connect(NULL, 0, handle, out, null_mut()),
            );
        }
        assert!(out.is_null(), "NCCL would close this");
    });
}

#[test]
fn null_and_nonsense_are_refused_by_registration() {
    Fixture::survives(|it, table| {
        let (comm, (data, mhandle), out) = (it.sender.raw(), raw(&it.from), &mut { NULL });
        let top = NULL.with_addr(usize::MAX - 7);
        assert_refused!(
            table.reg_mr(NULL, data, SIZE, NCCL_PTR_HOST, out),
            table.reg_mr(comm, NULL, SIZE, NCCL_PTR_HOST, out),
            table.reg_mr(comm, top, SIZE, NCCL_PTR_HOST, out),
            table.reg_mr(comm, data, SIZE, NCCL_PTR_HOST, null_mut()),
            table.reg_mr(comm, data, SIZE, 0, out),
            table.reg_mr(comm, data, SIZE, NCCL_PTR_DMABUF, out),
            table.reg_mr_dma_buf(NULL, data, SIZE, NCCL_PTR_HOST, -1, out),
            table.reg_mr_dma_buf(comm, data, SIZE, NCCL_PTR_HOST, -1, null_mut()),
            table.dereg_mr(NULL, mhandle),
        );
        assert!(out.is_null(), "NCCL would deregister this");
    });
}

#[test]
fn null_is_refused_by_the_calls_that_send_and_test() {
    Fixture::survives(|it, table| {
        let (comm, (data, mhandle), out) = (it.sender.raw(), raw(&it.from), &mut { STALE });
        assert_refused!(
            table.isend(NULL, data, 8, 0, mhandle, out),
            table.isend(comm, NULL, 8, 0, mhandle, out),
            table.isend(comm, data, 8, 0, NULL, out),
            table.isend(comm, data, 8, 0, mhandle, null_mut()),
            table.test(NULL, &mut 0, &mut 0),
        );
        let to = Slot::incoming(&it.receiver, it.from.message);
        let receiving = post(|| it.receiver.irecv(&[to.region()]));
        assert_refused!(table.test(receiving.raw(), null_mut(), &mut 0));
        finish(&it.sender, post(|| it.sender.isend(it.from.region())));
        to.assert_received(finish(&it.receiver, receiving)[0]);
    });
}

#[test]
fn null_and_bad_counts_are_refused_by_the_calls_that_receive() {
    Fixture::survives(|it, table| {
        let (comm, (buffer, mhandle), out) = (it.receiver.raw(), raw(&it.to), &mut { STALE });
        let (mut data, mut mhandles) = ([buffer; 9], [mhandle; 9]);
        let (mut sizes, mut ints, mut tags) = ([8; 9], [8; 9], [0, 1, 2, 3, 4, 5, 6, 7, 8]);
        let (data, mhandles) = (data.as_mut_ptr(), mhandles.as_mut_ptr());
        let (sizes, ints, tags) = (sizes.as_mut_ptr(), ints.as_mut_ptr(), tags.as_mut_ptr());
        assert_refused!(
            table.irecv(NULL, 1, data, sizes, tags, mhandles, out),
            table.irecv(comm, 1, null_mut(), sizes, tags, mhandles, out),
            table.irecv(comm, 1, data, null_mut(), tags, mhandles, out),
            table.irecv(comm, 1, data, sizes, null_mut(), mhandles, out),
            table.irecv(comm, 1, data, sizes, tags, null_mut(), out),
            table.irecv(comm, 1, data, sizes, tags, mhandles, null_mut()),
            irecv(table, comm, NULL, 8, mhandle),
            irecv(table, comm, buffer, 8, NULL),
            table.iflush(NULL, 1, data, ints, mhandles, out),
            table.iflush(comm, 1, null_mut(), ints, mhandles, out),
            table.iflush(comm, 1, data, null_mut(), mhandles, out),
            table.iflush(comm, 1, data, ints, null_mut(), out),
            table.iflush(comm, 1, data, ints, mhandles, null_mut()),
        );
        for count in [0, -1, 9, c_int::MAX] {
            assert_refused!(
                table.irecv(comm, count, data, sizes, tags, mhandles, out),
                table.iflush(comm, count, data, ints, mhandles, out),
            );
        }
    });
}

/// NCCL cleans up after a failure with whatever it has.
#[test]
fn null_is_accepted_by_the_calls_that_clean_up() {
    Fixture::survives(|it, table| {
        // SAFETY: NCCL itself makes each of these calls, so the plugin must accept them.
        unsafe {
            table.close_send(NULL).unwrap();
            table.close_recv(NULL).unwrap();
            table.close_listen(NULL).unwrap();
            table.dereg_mr(it.sender.raw(), NULL).unwrap();
            table.dereg_mr(it.receiver.raw(), NULL).unwrap();
            table.finalize(NULL).unwrap();
        }
    });
}

#[test]
fn init_survives_having_no_logger_and_no_config() {
    Test::solo().tables(&NEW_AND_OLD).isolated().run(|rank| {
        let (plugin, mut context) = (rank.load(), NULL);
        // SAFETY: the plugin promises to survive null arguments.
        match unsafe { plugin.table().init(&mut context, 1, null_mut(), None) } {
            // SAFETY: the context is from `init`.
            Ok(()) => unsafe { plugin.table().finalize(context) }.unwrap(),
            Err(error) => assert_eq!(error.code(), Some(Code::InvalidArgument)),
        }
        let context = plugin.init(2).unwrap();
        assert_fails(Code::InvalidArgument, context.properties(-1));
    });
}

#[test]
fn a_device_that_does_not_exist_is_refused() {
    Fixture::survives(|it, _| {
        let (context, (_listener, mut handle)) = (&it.context, it.context.listen(0).unwrap());
        for device in [-1, context.devices().unwrap(), c_int::MAX, c_int::MIN] {
            for result in [
                assert_fails(Code::InvalidArgument, context.properties(device)),
                assert_fails(Code::InvalidArgument, context.listen(device)),
                assert_fails(Code::InvalidArgument, context.connect(device, &mut handle)),
            ] {
                assert_contains(&result, &device.to_string());
            }
        }
    });
}

#[test]
fn a_handle_from_another_plugin_or_wire_version_is_refused() {
    Fixture::survives(|it, _| {
        let (_listener, handle) = it.context.listen(0).unwrap();
        let refuse = |bytes: [u8; Handle::BYTES]| {
            assert_fails(Code::InvalidArgument, it.context.connect(0, &mut bytes.into()))
        };
        let changed = |index: usize, byte| {
            let mut bytes = handle.bytes();
            bytes[index] = byte;
            bytes
        };
        assert_eq!(&handle.bytes()[..4], b"WEFT");
        refuse([0; Handle::BYTES]);
        refuse([0xFF; Handle::BYTES]);
        refuse(changed(3, b'X'));
        for version in [0, handle.bytes()[4] + 1, u8::MAX] {
            assert_contains(&refuse(changed(4, version)), "version");
        }
    });
}

#[test]
fn the_wrong_kind_of_comm_is_refused() {
    Fixture::survives(|it, table| {
        let (listener, _) = it.context.listen(0).unwrap();
        let (listener, sender, receiver) = (listener.raw(), it.sender.raw(), it.receiver.raw());
        let ((from, from_handle), (to, to_handle)) = (raw(&it.from), raw(&it.to));
        let out = &mut { NULL };
        assert_refused!(
            table.isend(receiver, to, 8, 0, to_handle, out),
            table.isend(listener, from, 8, 0, from_handle, out),
            irecv(table, sender, from, 8, from_handle),
            table.accept(sender, out, null_mut()),
            table.reg_mr(listener, from, 8, NCCL_PTR_HOST, out),
        );
    });
}

#[test]
fn an_unknown_memory_handle_is_refused() {
    Fixture::survives(|it, table| {
        let (sender, receiver, out) = (it.sender.raw(), it.receiver.raw(), &mut { NULL });
        let ((from, _), (to, _)) = (raw(&it.from), raw(&it.to));
        let all = 0..it.from.memory.size();
        // These are deregistered at once, though their memory stays registered under other handles.
        let old_from = it.sender.register(&it.from.memory, all.clone()).unwrap().raw();
        let old_to = it.receiver.register(&it.to.memory, all).unwrap().raw();
        for (from_handle, to_handle) in [(old_from, old_to), (STALE, STALE)] {
            assert_refused!(
                table.isend(sender, from, 8, 0, from_handle, out),
                irecv(table, receiver, to, 8, to_handle),
                table.dereg_mr(sender, from_handle),
            );
        }
    });
}

#[test]
fn a_buffer_outside_its_registration_is_refused() {
    Fixture::survives(|it, table| {
        // The bounds are within pages, which a registration may cover whole.
        let (memory, start, end) = (Rig::current().memory(MIB), 70_000, 100_000);
        let from = it.sender.register(&memory, start..end).unwrap();
        let to = it.receiver.register(&memory, start..end).unwrap();
        for range in [start - 1..start + 7, end - 7..end + 1, start..end + 1, 0..8, 0..MIB] {
            assert_fails(Code::InvalidArgument, it.sender.isend(from.region(range.clone())));
            // The good buffer of the group must not stay posted.
            let group = [it.to.region(), to.region(range).tagged(1)];
            assert_fails(Code::InvalidArgument, it.receiver.irecv(&group));
        }
        if table.version() >= Version::V9 {
            let data = memory.address().wrapping_add(start).cast();
            for size in [(1 << 32) + 8, usize::MAX] {
                assert_refused!(
                    table.isend(it.sender.raw(), data, size, 0, from.raw(), &mut { NULL }),
                    irecv(table, it.receiver.raw(), data, size, to.raw()),
                );
            }
        }
    });
}

/// Sends one byte more than the receive holds, with either end posting first.
fn assert_oversize_fails_both_ends(size: usize, is_receive_first: bool) {
    let message = Message::new(0, size).into_capacity(size - 1).on_host();
    let sender = |rank: &Rank, comm: SendComm| {
        let [slot, later] = [message, Message::new(1, SIZE)].map(|m| Slot::outgoing(&comm, m));
        if is_receive_first {
            rank.barrier();
        }
        let posted = until(|| comm.isend(slot.region()).transpose());
        let mut result = posted.and_then(|request| outcome(&comm, request)).map(drop);
        if !is_receive_first {
            rank.barrier();
        }
        if size <= 8 * KIB && result.is_ok() {
            // The message went eagerly, so the sender learns of the failure on a later call.
            result = until(|| match comm.isend(later.region()) {
                Ok(None) => None,
                Ok(Some(request)) => Some(outcome(&comm, request).map(drop)),
                Err(error) => Some(Err(error)),
            });
        }
        assert_fails(Code::InvalidUsage, result);
        assert_eq!(comm.isend(later.region()).unwrap_err().code(), Some(Code::InvalidUsage));
        rank.barrier();
        (slot.registration.deregister()).and(later.registration.deregister()).unwrap();
        comm.close().unwrap();
        log::take();
    };
    let receiver = |rank: &Rank, comm: RecvComm| {
        let slot = Slot::incoming(&comm, message);
        if !is_receive_first {
            rank.barrier();
        }
        let posted = until(|| comm.irecv(&[slot.region()]).transpose());
        if is_receive_first {
            rank.barrier();
        }
        let warning = assert_fails(Code::InvalidUsage, posted.and_then(|it| outcome(&comm, it)));
        assert_contains(&warning, &size.to_string());
        assert_eq!(comm.irecv(&[slot.region()]).unwrap_err().code(), Some(Code::InvalidUsage));
        rank.barrier();
        slot.assert_blank();
        slot.registration.deregister().unwrap();
        comm.close().unwrap();
        log::take();
    };
    Test::pair().connected(sender, receiver);
}

#[test]
fn a_large_send_that_exceeds_its_receive_fails_both_ends() {
    assert_oversize_fails_both_ends(MIB, true);
}

#[test]
fn a_small_send_that_exceeds_its_receive_fails_both_ends() {
    assert_oversize_fails_both_ends(1, true);
}

#[test]
fn an_eager_send_that_exceeds_a_later_receive_fails_both_ends() {
    assert_oversize_fails_both_ends(8 * KIB, false);
}

#[test]
fn an_oversized_send_fails_the_receives_behind_it_and_no_other_comm() {
    Fixture::survives(|it, _| {
        let (sender, receiver) = connect_locally(&it.context, 0);
        let message = Message::new(0, SIZE).into_capacity(8);
        let from = Slot::outgoing(&sender, message);
        let slots = [(); 3].map(|()| Slot::incoming(&receiver, message));
        let requests = slots.each_ref().map(|slot| post(|| receiver.irecv(&[slot.region()])));
        let posted = until(|| sender.isend(from.region()).transpose());
        assert_fails(Code::InvalidUsage, posted.and_then(|request| outcome(&sender, request)));
        for (slot, request) in slots.iter().zip(requests) {
            assert_eq!(outcome(&receiver, request).unwrap_err().code(), Some(Code::InvalidUsage));
            slot.assert_blank();
        }
        assert_carries(&it.sender, &it.receiver);
        // Deregistering a granted buffer may close the communicator, so these are leaked.
        std::mem::forget((from, slots, sender, receiver));
        log::take();
    });
}
