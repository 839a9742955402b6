//! `listen`, `connect` and `accept`, none of which may block.

use std::ptr::null_mut;
use std::time::{Duration, Instant};
use std::{fs, process, thread};

use rustix::process::{Pid, Signal, getpid, kill_process};
use weft_host::raw::{Opaque, STALE};
use weft_host::{Code, Context, Handle, Listener, RecvComm, SendComm, Version};
use weft_tests::{Message, Slot, Test, assert_carries, connect_locally};
use weft_tests::{finish, for_a_while, post, receive_all, send_all, until};

use crate::{NEW_AND_OLD, assert_fails};

/// Both ends of a connection that is being made on this thread.
struct Pending {
    listener: Option<Listener>,
    handle: Handle,
    sender: Option<SendComm>,
    receiver: Option<RecvComm>,
}

impl Pending {
    fn new(context: &Context) -> Self {
        let (listener, handle) = context.listen(0).unwrap();
        Self {
            listener: Some(listener),
            handle: handle.bytes().into(),
            sender: None,
            receiver: None,
        }
    }

    /// Tries to connect, unless that is done. Returns whether it is.
    fn connect(&mut self, context: &Context) -> bool {
        if self.sender.is_none() {
            self.sender = context.connect(0, &mut self.handle).unwrap();
        }
        self.sender.is_some()
    }

    /// Tries to accept, unless that is done, and then closes the listener at once.
    fn accept(&mut self) -> bool {
        if let Some(listener) = self.listener.take() {
            self.receiver = listener.accept().unwrap();
            match self.receiver {
                Some(_) => listener.close().unwrap(),
                None => self.listener = Some(listener),
            }
        }
        self.receiver.is_some()
    }

    fn complete(mut self, context: &Context) -> (SendComm, RecvComm) {
        until(|| (self.connect(context) & self.accept()).then_some(()));
        (self.sender.unwrap(), self.receiver.unwrap())
    }
}

#[test]
fn one_thread_serves_both_ends_with_connect_first() {
    Test::solo().run(|rank| {
        let context = rank.init();
        let mut pending = Pending::new(&context);
        for_a_while(|| _ = pending.connect(&context));
        let (sender, receiver) = pending.complete(&context);
        assert_carries(&sender, &receiver);
    });
}

#[test]
fn one_thread_serves_both_ends_with_accept_first() {
    Test::solo().run(|rank| {
        let context = rank.init();
        let mut pending = Pending::new(&context);
        for_a_while(|| assert!(!pending.accept(), "nobody has connected"));
        let (sender, receiver) = pending.complete(&context);
        assert_carries(&sender, &receiver);
    });
}

#[test]
fn every_device_connects() {
    Test::solo().run(|rank| {
        let context = rank.init();
        for device in 0..context.devices().unwrap() {
            let (sender, receiver) = connect_locally(&context, device);
            assert_carries(&sender, &receiver);
        }
    });
}

#[test]
fn a_receive_may_be_posted_while_the_sender_is_still_connecting() {
    Test::solo().run(|rank| {
        let context = rank.init();
        let mut pending = Pending::new(&context);
        assert!(!pending.connect(&context), "the first attempt cannot have its answer yet");
        until(|| pending.accept().then_some(()));
        let (receiver, message) = (pending.receiver.take().unwrap(), Message::new(0, 20_000));
        let to = Slot::incoming(&receiver, message);
        let mut receiving = post(|| receiver.irecv(&[to.region()]));
        for_a_while(|| assert_eq!(receiver.test(&mut receiving).unwrap(), None));

        let sender = post(|| context.connect(0, &mut pending.handle));
        send_all(&sender, &[message]);
        to.assert_received(finish(&receiver, receiving)[0]);
    });
}

#[test]
fn many_pending_connections_each_find_their_own_listener() {
    const COUNT: usize = 64;
    Test::pair().run(|rank| {
        let context = rank.init();
        let (listeners, handles): (Vec<_>, Vec<_>) =
            (0..COUNT).map(|_| context.listen(0).unwrap()).unzip();
        handles.iter().for_each(|handle| rank.tell(&handle.bytes()));
        let mut handles: Vec<_> = (0..COUNT).map(|_| rank.hear_handle()).collect();
        let mut ends: Vec<_> = (0..COUNT).map(|_| (None, None)).collect();
        until(|| {
            for (index, opposite) in (0..COUNT).zip((0..COUNT).rev()) {
                if ends[index].0.is_none() {
                    ends[index].0 = context.connect(0, &mut handles[index]).unwrap();
                }
                if ends[opposite].1.is_none() {
                    ends[opposite].1 = listeners[opposite].accept().unwrap();
                }
            }
            ends.iter().all(|end| end.0.is_some() && end.1.is_some()).then_some(())
        });
        drop(listeners);

        for turn in 0..2 {
            for (index, (sender, receiver)) in ends.iter().enumerate() {
                let message = [Message::new(turn * COUNT + index, 100 + index)];
                match turn == rank.index {
                    true => send_all(sender.as_ref().unwrap(), &message),
                    false => receive_all(receiver.as_ref().unwrap(), &message),
                }
            }
        }
        rank.barrier();
    });
}

#[test]
fn listeners_that_nobody_connects_to_can_be_closed() {
    Test::solo().run(|rank| {
        let context = rank.init();
        let unused: Vec<_> = (0..100).map(|_| context.listen(0).unwrap().0).collect();
        let (sender, receiver) = connect_locally(&context, 0);
        for listener in unused {
            assert!(listener.accept().unwrap().is_none());
            listener.close().unwrap();
        }
        assert_carries(&sender, &receiver);
    });
}

#[test]
fn connections_can_be_made_and_closed_over_and_over() {
    Test::solo().run(|rank| {
        let context = rank.init();
        // Before v11 the endpoints go with the last comm, and opening them is slow.
        let _standing = connect_locally(&context, 0);
        for round in 0..100 {
            let (sender, receiver) = connect_locally(&context, 0);
            if round % 25 == 24 {
                assert_carries(&sender, &receiver);
            }
            if round % 2 == 0 {
                drop(receiver);
            }
            sender.close().unwrap();
        }
    });
}

/// NCCL passes no place for a device handle when it connects to itself.
#[test]
fn stale_comms_are_overwritten_and_the_device_handle_may_be_null() {
    Test::solo().run(|rank| {
        let context = rank.init();
        let (table, (listener, mut handle)) = (context.table(), context.listen(0).unwrap());
        let [mut sender, mut receiver]: [Opaque; 2] = [null_mut(); 2];
        until(|| {
            if receiver.is_null() {
                receiver = STALE;
                // SAFETY: the listener is open.
                unsafe { table.accept(listener.raw(), &mut receiver, null_mut()) }.unwrap();
            }
            if sender.is_null() {
                sender = STALE;
                let (context, handle) = (context.raw(), handle.as_mut_ptr());
                // SAFETY: the context is live, and the handle is from `listen`.
                unsafe { table.connect(context, 0, handle, &mut sender, null_mut()) }.unwrap();
            }
            assert!(sender != STALE && receiver != STALE);
            (!sender.is_null() && !receiver.is_null()).then_some(())
        });
        // SAFETY: both comms are open.
        unsafe { table.close_send(sender).and(table.close_recv(receiver)) }.unwrap();
    });
}

#[test]
fn a_closed_listener_refuses_the_sender() {
    Test::solo().run(|rank| {
        let context = rank.init();
        // Before v11 a thread's endpoints close with its last comm or listener.
        let _standing = context.listen(0).unwrap();
        let mut pending = Pending::new(&context);
        pending.listener.take().unwrap().close().unwrap();
        // The new listener may reuse the closed one's slot, and must not accept that one's sender.
        let successor = Pending::new(&context);
        let result = until(|| context.connect(0, &mut pending.handle).transpose());
        assert_fails(Code::RemoteError, result);

        let (sender, receiver) = successor.complete(&context);
        assert_carries(&sender, &receiver);
    });
}

/// NCCL lets a connect finish before the accept. Either way the sender must not be left waiting.
#[test]
fn a_sender_fails_when_the_listener_closes_without_accepting_it() {
    Test::solo().run(|rank| {
        let context = rank.init();
        let mut pending = Pending::new(&context);
        for_a_while(|| _ = pending.connect(&context));
        pending.listener.take().unwrap().close().unwrap();
        let connected = match pending.sender {
            Some(sender) => Ok(sender),
            None => until(|| context.connect(0, &mut pending.handle).transpose()),
        };
        let sent = connected.and_then(|sender| {
            let slot = Slot::outgoing(&sender, Message::new(0, 20_000));
            until(|| sender.isend(slot.region()).transpose())
        });
        assert_fails(Code::RemoteError, sent);
    });
}

#[test]
fn what_is_sent_as_soon_as_connect_finishes_waits_for_the_accept() {
    Test::solo().run(|rank| {
        let (context, message) = (rank.init(), [Message::new(0, 8).on_host()]);
        let mut pending = Pending::new(&context);
        until(|| pending.connect(&context).then_some(()));
        send_all(pending.sender.as_ref().unwrap(), &message);
        let (_sender, receiver) = pending.complete(&context);
        receive_all(&receiver, &message);
    });
}

#[test]
fn connect_times_out_when_the_listeners_process_never_answers() {
    let test = Test::pair().env("WEFT_CONNECT_TIMEOUT", "200ms");
    test.tables(&NEW_AND_OLD).isolated().run(|rank| {
        let context = rank.init();
        if rank.index == 1 {
            let (_listener, handle) = context.listen(0).unwrap();
            rank.tell(&handle.bytes());
            rank.tell(&process::id().to_ne_bytes());
            kill_process(getpid(), Signal::STOP).unwrap();
            return rank.barrier();
        }
        let mut handle = rank.hear_handle();
        let pid = i32::from_ne_bytes(rank.hear().try_into().unwrap());
        let status = || fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        until(|| status().contains("State:\tT").then_some(()));

        let start = Instant::now();
        let result = until(|| context.connect(0, &mut handle).transpose());
        assert_fails(Code::RemoteError, result);
        assert!(start.elapsed() >= Duration::from_millis(200));
        kill_process(Pid::from_raw(pid).unwrap(), Signal::CONT).unwrap();
        rank.barrier();
    });
}

#[test]
fn connect_outwaits_its_timeout_for_a_listener_that_is_only_slow_to_accept() {
    let test = Test::pair().env("WEFT_CONNECT_TIMEOUT", "1500ms");
    test.tables(&[Version::V11]).run(|rank| {
        let context = rank.init();
        rank.barrier();
        if rank.index == 0 {
            send_all(&rank.connect(&context), &Message::assortment());
        } else {
            let (listener, handle) = context.listen(0).unwrap();
            rank.tell(&handle.bytes());
            thread::sleep(Duration::from_secs(2));
            receive_all(&post(|| listener.accept()), &Message::assortment());
        }
    });
}
