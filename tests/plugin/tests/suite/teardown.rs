//! Closing, finalizing and unloading: in good order, and as `ncclCommAbort` does it.

use std::sync::Arc;
use std::thread;

use weft_host::{Code, Context, Handle, Pattern, RecvComm, SendComm, log};
use weft_tests::{Channel, Footprint, KIB, MIB, Message, Rank, Rig, Slot, Test};
use weft_tests::{assert_carries, connect_locally, finish, for_a_while, outcome, post, until};
use weft_tests::{receive_all, send_all};

use crate::{WITH_FINALIZE, assert_fails};

/// More bytes than the kernel buffers for a connection, so that the message stays in flight while
/// one end makes no call.
const LARGE: usize = 24 * MIB;

/// This rank's end of a connection from rank 0 to rank 1.
enum End {
    Sender(SendComm),
    Receiver(RecvComm),
}

impl End {
    fn new(index: usize, channel: &Channel, context: &Context) -> Self {
        match index {
            0 => Self::Sender(channel.connect(context)),
            _ => Self::Receiver(channel.accept(context)),
        }
    }

    fn assert_works(&self) {
        match self {
            Self::Sender(comm) => send_all(comm, &Message::assortment()),
            Self::Receiver(comm) => receive_all(comm, &Message::assortment()),
        }
    }
}

#[test]
fn finalize_leaves_no_thread_or_descriptor_and_init_works_again() {
    let test = Test::pair().env("WEFT_RAILS", "2");
    test.tables(&WITH_FINALIZE).isolated().run(|rank| {
        let (plugin, before) = (rank.load(), Footprint::take());
        for comm_id in 0..3 {
            let context = plugin.init(comm_id).unwrap();
            End::new(rank.index, rank, &context).assert_works();
            assert_ne!(before.additions(), [""; 0], "the footprint misses the plugin");
            context.finalize().unwrap();
            before.assert_nothing_left();
        }
    });
}

#[test]
fn finalize_collects_listeners_and_half_made_connections() {
    Test::solo().tables(&WITH_FINALIZE).run(|rank| {
        let (plugin, before) = (rank.load(), Footprint::take());
        let context = plugin.init(1).unwrap();
        context.listen(0).unwrap().0.abandon();
        for attempts in [1, 1000] {
            let (listener, handle) = context.listen(0).unwrap();
            let mut handle = Handle::from(handle.bytes());
            // If the sender gets its comm, the receiver's end is the one that stays half made.
            drop((0..attempts).find_map(|_| context.connect(0, &mut handle).unwrap()));
            listener.abandon();
        }
        // This connection is accepted, but its sender never comes back for the comm.
        let (listener, mut handle) = context.listen(0).unwrap();
        assert!(context.connect(0, &mut handle).unwrap().is_none());
        drop(post(|| listener.accept()));
        listener.abandon();

        context.finalize().unwrap();
        before.assert_nothing_left();
    });
}

#[test]
fn finalizing_one_communicator_leaves_the_others_running() {
    Test::solo().tables(&WITH_FINALIZE).run(|rank| {
        let plugin = rank.load();
        // With ranks as threads, communicators in one process share an id.
        let [first, second] = [7, 7].map(|comm_id| plugin.init(comm_id).unwrap());
        let name = first.properties(0).unwrap().name;
        drop(connect_locally(&first, 0));
        let (sender, receiver) = connect_locally(&second, 0);
        first.finalize().unwrap();
        assert_carries(&sender, &receiver);
        assert_eq!(second.properties(0).unwrap().name, name);
    });
}

/// Before v11 the library is closed with no notice, while its threads may be running.
#[test]
fn the_library_can_be_closed_and_opened_again() {
    Test::solo().isolated().run(|rank| {
        for _ in 0..3 {
            let (sender, receiver) = connect_locally(&rank.init(), 0);
            assert_carries(&sender, &receiver);
            drop((sender, receiver));
            for_a_while(|| {});
        }
    });
}

#[test]
fn the_receiver_gets_everything_from_a_sender_that_exits_as_soon_as_it_is_done() {
    let messages = Message::series([8, 8 * MIB, 20 * KIB, MIB, 0, 8 * KIB, 8]);
    Test::pair().env("WEFT_RAILS", "4").isolated().run(|rank| {
        let context = rank.init();
        if rank.index == 0 {
            send_all(&rank.connect(&context), &messages);
            return context.finalize().unwrap();
        }
        let comm = rank.accept(&context);
        let slots: Vec<_> = messages.iter().map(|m| Slot::incoming(&comm, *m)).collect();
        let requests: Vec<_> = slots.iter().map(|s| post(|| comm.irecv(&[s.region()]))).collect();
        for (slot, mut request) in slots.iter().zip(requests) {
            // A slow reader leaves the sender's last bytes in its kernel when it goes.
            let sizes = post(|| {
                thread::sleep(std::time::Duration::from_millis(1));
                comm.test(&mut request)
            });
            slot.assert_received(sizes[0]);
        }
    });
}

#[test]
fn eager_messages_wait_for_their_receives_after_the_sender_has_gone() {
    let messages = [Message::new(0, 8).on_host(), Message::new(1, 8 * KIB).on_host()];
    Test::pair().run(|rank| {
        let context = rank.init();
        if rank.index == 0 {
            send_all(&rank.connect(&context), &messages);
            context.finalize().unwrap();
            return rank.barrier();
        }
        let comm = rank.accept(&context);
        rank.barrier();
        receive_all(&comm, &messages);
    });
}

#[test]
fn a_send_finishes_although_the_receiver_closes_as_soon_as_it_is_done() {
    let message = Message::new(0, 20 * KIB);
    Test::pair().run(|rank| {
        let context = rank.init();
        if rank.index == 1 {
            receive_all(&rank.accept(&context), &[message]);
            context.finalize().unwrap();
            return rank.barrier();
        }
        let comm = rank.connect(&context);
        let slot = Slot::outgoing(&comm, message);
        let request = post(|| comm.isend(slot.region()));
        rank.barrier();
        assert_eq!(finish(&comm, request), [message.size]);
    });
}

#[test]
fn a_receive_fails_when_the_sender_closes_instead_of_sending() {
    Test::pair().connected(
        |rank, comm| {
            rank.barrier();
            comm.close().unwrap();
        },
        |rank, comm| {
            let slot = Slot::incoming(&comm, Message::new(0, 20 * KIB));
            let request = post(|| comm.irecv(&[slot.region()]));
            rank.barrier();
            assert_fails(Code::RemoteError, outcome(&comm, request));
            slot.assert_blank();
            slot.registration.deregister().unwrap();
            comm.close().unwrap();
            log::take();
        },
    );
}

/// How NCCL's use of a buffer ends while a request is in flight on it.
#[derive(Clone, Copy)]
enum Abort {
    Deregister,
    Close,
}

/// Whether the receiver must rely on the sender to say that a message has begun. The emulated
/// device lands a write in one burst, and where a flush is needed no byte is visible yet.
fn goes_by_the_senders_word() -> bool {
    Rig::has_real_provider() || Rig::current().needs_flush()
}

/// Posts receives of `message` until one is caught with its data in flight. Whenever a receive
/// finishes too soon, the sender is asked for another message.
fn catch_in_flight(rank: &Rank, comm: &RecvComm, message: Message) -> Slot {
    if Rig::has_real_provider() {
        // Otherwise the device is often done before this process has its next turn on a core.
        (0..4).for_each(|nic| rank.network().inject(&format!("nic {nic} slow 100")).unwrap());
    }
    for _ in 0..20 {
        let slot = Slot::incoming(comm, message);
        let mut request = post(|| comm.irecv(&[slot.region()]));
        let mut is_done = false;
        let mut poll = || {
            is_done = is_done || comm.test(&mut request).unwrap().is_some();
            is_done
        };
        if goes_by_the_senders_word() {
            rank.barrier_while(|| _ = poll());
        } else {
            let has_landed = |at| Pattern::Blank.check(&*slot.memory, at..at + 1).is_err();
            until(|| (poll() || slot.range.clone().step_by(MIB).any(has_landed)).then_some(()));
        }
        if !poll() {
            return slot;
        }
        rank.tell(b"again");
    }
    panic!("every message had arrived before it could be aborted");
}

/// Aborts a receive while the data is on its way, and checks that none lands afterwards.
fn abort_a_receive(abort: Abort) {
    let message = Message::new(0, LARGE);
    let sender = |rank: &Rank, comm: SendComm| {
        let slot = Slot::outgoing(&comm, message);
        let request = loop {
            let request = post(|| comm.isend(slot.region()));
            if goes_by_the_senders_word() {
                rank.barrier();
            }
            if rank.hear() != b"again" {
                break request;
            }
            finish(&comm, request);
        };
        // The message may have left before the abort. What matters is that the send ends.
        let code = outcome(&comm, request).err().map(|error| error.code());
        assert!(matches!(code, None | Some(Some(Code::RemoteError))), "{code:?}");
        rank.barrier();
        drop((slot, comm));
        log::take();
    };
    let receiver = |rank: &Rank, comm: RecvComm| {
        let slot = catch_in_flight(rank, &comm, message);
        let context = comm.context().clone();
        let comm = match abort {
            Abort::Deregister => slot.registration.deregister().map(|()| Some(comm)),
            Abort::Close => {
                slot.registration.abandon();
                comm.close().map(|()| None)
            }
        };
        let (comm, all) = (comm.unwrap(), 0..slot.memory.size());
        Pattern::Blank.fill(&*slot.memory, all.clone());
        rank.tell(b"aborted");
        // Any call that makes progress could let the rest of the write land.
        let (listener, _) = context.listen(0).unwrap();
        rank.barrier_while(|| assert!(listener.accept().unwrap().is_none()));
        for_a_while(|| {});
        Pattern::Blank.check(&*slot.memory, all).unwrap();
        comm.map(RecvComm::close).transpose().unwrap();
        log::take();
    };
    Test::pair().connected(sender, receiver);
}

#[test]
fn nothing_lands_in_a_buffer_after_it_is_deregistered() {
    abort_a_receive(Abort::Deregister);
}

#[test]
fn nothing_lands_in_a_buffer_after_its_comm_is_closed() {
    abort_a_receive(Abort::Close);
}

#[test]
fn a_send_buffer_is_not_read_after_it_is_deregistered() {
    let message = Message::new(0, LARGE);
    let sender = |rank: &Rank, comm: SendComm| {
        let is_caught_in_flight = |_| {
            let slot = Slot::outgoing(&comm, message);
            let request = post(|| comm.isend(slot.region()));
            slot.registration.deregister().unwrap();
            // Only a send that was still in flight fails when its memory is deregistered.
            let is_caught = outcome(&comm, request).is_err();
            Pattern::Seeded(1).fill(&*slot.memory, slot.range);
            rank.tell(&[is_caught.into()]);
            // This unmaps the buffer, so that a late read would crash.
            assert_eq!(Arc::strong_count(&slot.memory), 1);
            drop(slot.memory);
            rank.barrier();
            is_caught
        };
        assert!((0..20).any(is_caught_in_flight), "every send had ended before its abort");
        comm.close().unwrap();
        log::take();
    };
    let receiver = |rank: &Rank, comm: RecvComm| {
        let mut is_aborted = false;
        while !is_aborted {
            let slot = Slot::incoming(&comm, message);
            let request = post(|| comm.irecv(&[slot.region()]));
            is_aborted = rank.hear() == [1];
            match outcome(&comm, request) {
                // All bytes may have left before the abort, but then they are the right ones.
                Ok(sizes) => slot.assert_received(sizes[0]),
                failure => drop(assert_fails(Code::RemoteError, failure)),
            }
            rank.barrier();
        }
        drop(comm);
        log::take();
    };
    Test::pair().connected(sender, receiver);
}

#[test]
fn an_abort_fails_its_own_communicator_and_no_other() {
    Test::pair().run(|rank| {
        let (plugin, index) = (rank.load(), rank.index);
        let (channel, other) = (rank.channel("bystander"), plugin.init(2).unwrap());
        let bystander = thread::spawn(move || End::new(index, &channel, &other));
        let bystander = bystander.join().unwrap();
        let context = plugin.init(1).unwrap();
        let [aborted, sibling] = [(); 2].map(|()| End::new(index, rank, &context));
        rank.barrier();

        if let (End::Receiver(aborted), End::Receiver(sibling)) = (&aborted, &sibling) {
            let message = Message::new(0, 20 * KIB);
            let [doomed, spare] = [aborted; 2].map(|comm| Slot::incoming(comm, message));
            let nearby = Slot::incoming(sibling, message);
            let mut request = post(|| aborted.irecv(&[doomed.region()]));
            for_a_while(|| assert_eq!(aborted.test(&mut request).unwrap(), None));
            doomed.registration.deregister().unwrap();
            let code = aborted.test(&mut request).unwrap_err().code().unwrap();
            assert_eq!(aborted.irecv(&[spare.region()]).unwrap_err().code(), Some(code));
            assert_eq!(sibling.irecv(&[nearby.region()]).unwrap_err().code(), Some(code));
        }
        rank.barrier();
        bystander.assert_works();
        End::new(index, rank, &context).assert_works();
        drop((aborted, sibling));
        rank.barrier();
        log::take();
    });
}
