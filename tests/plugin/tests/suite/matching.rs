//! Which send meets which receive, and when each may be posted.

use std::ptr::null_mut;

use weft_host::{Comm, MemoryKind, RecvComm, Request, SendComm};
use weft_tests::{KIB, MIB, Message, Rank, Slot, Test};
use weft_tests::{finish, for_a_while, post, receive_all, receive_groups, send_all, until};

/// Sizes that take different paths, so that a later message could overtake an earlier one.
fn mixed(count: usize) -> Vec<Message> {
    let sizes = [8, 300 * KIB, 0, 8 * KIB, 8 * KIB + 1, 1, 40 * KIB];
    Message::series(sizes.into_iter().cycle().take(count))
}

fn four_rails() -> Test {
    Test::pair().env("WEFT_RAILS", "4")
}

fn assert_pending(comm: &Comm, request: &mut Request) {
    assert_eq!(comm.test(request).unwrap(), None);
}

#[test]
fn messages_keep_their_order_over_many_laps_of_every_queue() {
    let sizes = (0..1500).map(|index| [index % 100, 9 * KIB][usize::from(index % 5 == 0)]);
    let messages = Message::series(sizes).into_iter();
    let messages: Vec<_> = messages.map(|m| m.into_capacity(9 * KIB)).collect();
    four_rails()
        .connected(|_, comm| send_all(&comm, &messages), |_, comm| receive_all(&comm, &messages));
}

#[test]
fn tags_pick_the_buffer_in_a_group_whatever_the_order() {
    // Groups of 8 down to 1. Tags are ranks, so they are neither small nor dense.
    let mut messages = mixed(8 * 8 + 28).into_iter();
    let groups: Vec<Vec<_>> = ([8; 8].into_iter().chain((1..8).rev()))
        .map(|count| {
            let tags = [0, 1, 7, 255, 256, 65_536, i32::MAX, 3].into_iter().take(count);
            tags.map(|tag| messages.next().unwrap().tagged(tag)).collect()
        })
        .collect();
    let shuffled = groups.iter().enumerate().flat_map(|(index, group)| {
        let mut group = group.clone();
        group.sort_by_key(|message| (message.id * (2 * index + 3) + index) % 8);
        group
    });
    let shuffled: Vec<_> = shuffled.collect();
    four_rails().connected(
        |_, comm| send_all(&comm, &shuffled),
        |_, comm| receive_groups(&comm, groups.iter().map(Vec::as_slice)),
    );
}

#[test]
fn a_tag_never_matches_a_later_group() {
    let [a, b, c] = [0, 1, 2].map(|id| Message::new(id, 20 * KIB).tagged(id as i32));
    Test::pair().connected(
        |rank, comm| {
            send_all(&comm, &[a]);
            let early = Slot::outgoing(&comm, c);
            for_a_while(|| assert!(comm.isend(early.region()).unwrap().is_none()));
            rank.barrier();
            send_all(&comm, &[b, c]);
        },
        |rank, comm| {
            let slots = [a, b, c].map(|message| Slot::incoming(&comm, message));
            let mut first = post(|| comm.irecv(&[slots[0].region(), slots[1].region()]));
            let second = post(|| comm.irecv(&[slots[2].region()]));
            rank.barrier_while(|| assert_pending(&comm, &mut first));
            let sizes = [finish(&comm, first), finish(&comm, second)];
            for (slot, size) in slots.iter().zip(sizes.concat()) {
                slot.assert_received(size);
            }
        },
    );
}

#[test]
fn a_group_is_done_only_when_every_buffer_is_filled() {
    let group = [0, 1].map(|id| Message::new(id, 20 * KIB).tagged(id as i32));
    Test::pair().connected(
        |rank, comm| {
            send_all(&comm, &group[1..]);
            rank.barrier();
            rank.barrier();
            send_all(&comm, &group[..1]);
        },
        |rank, comm| {
            let slots = group.map(|message| Slot::incoming(&comm, message));
            let mut request = post(|| comm.irecv(&slots.each_ref().map(Slot::region)));
            rank.barrier_while(|| assert_pending(&comm, &mut request));
            for_a_while(|| assert_pending(&comm, &mut request));
            slots[0].assert_blank();
            rank.barrier();
            for (slot, size) in slots.iter().zip(finish(&comm, request)) {
                slot.assert_received(size);
            }
        },
    );
}

/// The most that NCCL has in flight. Nothing is tested until all of it is posted.
#[test]
fn a_comm_takes_32_groups_and_their_256_sends_at_once() {
    let sizes = [8, 9 * KIB, 0].into_iter().cycle().take(32 * 8);
    let messages = Message::series(sizes).into_iter();
    let messages: Vec<_> = messages.map(|m| m.tagged(m.id as i32 % 8)).collect();
    four_rails().connected(
        |rank, comm| {
            let slots: Vec<_> = messages.iter().map(|m| Slot::outgoing(&comm, *m)).collect();
            rank.barrier();
            let requests: Vec<_> = slots.iter().map(|s| post(|| comm.isend(s.region()))).collect();
            for (request, message) in requests.into_iter().zip(&messages) {
                assert_eq!(finish(&comm, request), [message.size]);
            }
        },
        |rank, comm| {
            let slots: Vec<_> = messages.iter().map(|m| Slot::incoming(&comm, *m)).collect();
            let regions: Vec<_> = slots.iter().map(Slot::region).collect();
            let requests: Vec<_> = regions.chunks(8).map(|g| post(|| comm.irecv(g))).collect();
            rank.barrier();
            // Testing the newest must move all the others.
            for (request, group) in requests.into_iter().zip(slots.chunks(8)).rev() {
                for (slot, size) in group.iter().zip(finish(&comm, request)) {
                    slot.assert_received(size);
                }
            }
        },
    );
}

/// Checks that `message` is not taken before its receive is posted, and that trying leaves nothing.
fn assert_waits_for_its_receive(test: Test, message: Message) {
    let messages = [message, Message::new(1, 100)];
    let sender = |rank: &Rank, comm: SendComm| {
        let decoy = Slot::outgoing(&comm, Message { id: 2, ..message });
        for_a_while(|| assert!(comm.isend(decoy.region()).unwrap().is_none()));
        rank.barrier();
        send_all(&comm, &messages);
    };
    let receiver = |rank: &Rank, comm: RecvComm| {
        rank.barrier();
        receive_all(&comm, &messages);
    };
    test.connected(sender, receiver);
}

#[test]
fn a_send_above_the_eager_size_waits_for_its_receive() {
    assert_waits_for_its_receive(Test::pair(), Message::new(0, 8 * KIB + 1));
}

#[test]
fn with_eager_messages_off_even_a_small_send_waits() {
    let test = Test::pair().env("OFI_NCCL_EAGER_MAX_SIZE", "-1");
    assert_waits_for_its_receive(test, Message::new(0, 8));
}

#[test]
fn small_sends_finish_before_any_receive_exists() {
    let sizes = Message::series([8 * KIB, 0, 1, 4 * KIB]).into_iter();
    let messages: Vec<_> = sizes.map(|m| m.on_host().into_capacity(MIB)).collect();
    Test::pair().connected(
        |rank, comm| {
            send_all(&comm, &messages);
            rank.barrier();
        },
        |rank, comm| {
            rank.barrier();
            receive_all(&comm, &messages);
        },
    );
}

#[test]
fn eager_sends_find_their_tags_in_a_group_that_is_posted_later() {
    let message = |(id, tag)| Message::new(id, 100).tagged(tag).on_host();
    let [a, b, c, d] = [(0, 5), (1, 6), (2, 7), (3, 5)].map(message);
    Test::pair().connected(
        |rank, comm| {
            send_all(&comm, &[c, a, b, d]);
            rank.barrier();
        },
        |rank, comm| {
            rank.barrier();
            receive_groups(&comm, [&[a, b, c][..], &[d]].into_iter());
        },
    );
}

#[test]
fn a_sender_that_runs_far_ahead_is_held_back_and_loses_nothing() {
    let messages = Message::series([1000; 300]).into_iter();
    let messages: Vec<_> = messages.map(Message::on_host).collect();
    Test::pair().connected(
        |rank, comm| {
            let mut sent = 0;
            while sent < messages.len() {
                let slot = Slot::outgoing(&comm, messages[sent]);
                let Some(request) = comm.isend(slot.region()).unwrap() else {
                    break;
                };
                finish(&comm, request);
                sent += 1;
            }
            assert!(sent < messages.len(), "nothing limits eager messages");
            rank.barrier();
            send_all(&comm, &messages[sent..]);
        },
        |rank, comm| {
            rank.barrier();
            receive_all(&comm, &messages);
        },
    );
}

#[test]
fn a_receive_is_granted_even_if_the_receiver_makes_no_further_call() {
    let message = Message::new(0, 20 * KIB);
    Test::pair().connected(
        |rank, comm| {
            let slot = Slot::outgoing(&comm, message);
            let request = post(|| comm.isend(slot.region()));
            rank.barrier();
            assert_eq!(finish(&comm, request), [message.size]);
        },
        |rank, comm| {
            let slot = Slot::incoming(&comm, message);
            let request = post(|| comm.irecv(&[slot.region()]));
            rank.barrier();
            slot.assert_received(finish(&comm, request)[0]);
        },
    );
}

#[test]
fn the_optional_completion_hint_gets_a_real_request() {
    Test::pair().connected(
        |_, comm| send_all(&comm, &mixed(7)),
        |_, comm| {
            for message in mixed(7) {
                let slot = Slot::incoming(&comm, message);
                let request = post(|| comm.irecv_optional(slot.region()));
                slot.assert_received(finish(&comm, request)[0]);
            }
        },
    );
}

#[test]
fn a_flush_leaves_the_data_alone_and_is_nothing_on_host_memory() {
    let group =
        [(0, 20 * KIB), (1, 0), (2, 8)].map(|(id, n)| Message::new(id, n).tagged(id as i32));
    Test::pair().connected(
        |_, comm| send_all(&comm, &group),
        |_, comm| {
            let slots = group.map(|message| Slot::incoming(&comm, message));
            let regions = slots.each_ref().map(Slot::region);
            let sizes = finish(&comm, post(|| comm.irecv(&regions)));
            if let Some(flush) = comm.iflush(&regions).unwrap() {
                assert_eq!(slots[0].memory.kind(), MemoryKind::Cuda);
                finish(&comm, flush);
            }
            for (slot, size) in slots.iter().zip(sizes) {
                slot.assert_received(size);
            }
        },
    );
}

/// NCCL passes no place for the sizes when it runs its bootstrap over the plugin.
#[test]
fn test_may_be_given_no_place_for_sizes() {
    let message = Message::new(0, 20 * KIB);
    let wait = |comm: &Comm, request: Request| {
        until(|| {
            let mut done = -1;
            // SAFETY: the request is live until it is done.
            unsafe { comm.table().test(request.raw(), &mut done, null_mut()) }.unwrap();
            (done == 1).then_some(())
        });
    };
    Test::pair().connected(
        |_, comm| {
            let slot = Slot::outgoing(&comm, message);
            wait(&comm, post(|| comm.isend(slot.region())));
        },
        |_, comm| {
            let slot = Slot::incoming(&comm, message);
            wait(&comm, post(|| comm.irecv(&[slot.region()])));
            slot.assert_received(message.size);
        },
    );
}
