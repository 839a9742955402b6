//! Every size arrives whole and in its place, however it is cut up.

use weft_host::{Region, Version};
use weft_tests::{KIB, MIB, Message, Test, finish, post, receive_all, send_all};

/// Messages on both sides of each size at which the path changes: inline, eager, and 2 to 5
/// stripes. Each comes aligned and exact, then at odd addresses and with room to spare.
fn around_every_boundary() -> Vec<Message> {
    let stripe = 128 * KIB;
    let small = [1, 32, 128, 4 * KIB, 8 * KIB, 16 * KIB];
    let boundaries = small.into_iter().chain([1, 2, 3, 4, 5].map(|n| n * stripe));
    let sizes = boundaries.flat_map(|size| [size - 1, size, size + 1]);
    let sizes = sizes.chain([2 * stripe + 127, 4 * stripe + 129, 2 * MIB + 3]);
    let mut messages = Message::series(sizes.flat_map(|size| [size; 2]));
    for message in messages.iter_mut().skip(1).step_by(2) {
        message.offsets = [message.id % 7 + 1, message.id * 37 % 4096];
        message.capacity += [1, 127, 512 * KIB][message.id % 3];
    }
    messages
}

fn assert_all_arrive(test: Test, messages: &[Message]) {
    test.connected(|_, comm| send_all(&comm, messages), |_, comm| receive_all(&comm, messages));
}

fn with_rails(sender: &str, receiver: &str) -> Test {
    (Test::pair().env_of(0, "WEFT_RAILS", sender)).env_of(1, "WEFT_RAILS", receiver)
}

#[test]
fn on_the_default_rails_with_each_table_alone_in_its_processes() {
    assert_all_arrive(Test::pair().isolated(), &around_every_boundary());
}

#[test]
fn on_one_rail() {
    assert_all_arrive(with_rails("1", "1"), &around_every_boundary());
}

#[test]
fn on_four_rails() {
    assert_all_arrive(with_rails("4", "4"), &around_every_boundary());
}

#[test]
fn from_more_rails_to_fewer() {
    assert_all_arrive(with_rails("4", "3"), &around_every_boundary());
}

#[test]
fn from_fewer_rails_to_more() {
    assert_all_arrive(with_rails("1", "4"), &around_every_boundary());
}

#[test]
fn with_eager_messages_off() {
    assert_all_arrive(Test::pair().env("WEFT_EAGER_MAX_SIZE", "off"), &around_every_boundary());
}

#[test]
fn when_the_ends_disagree_on_eager_and_stripe_sizes() {
    for rank in [0, 1] {
        let test = with_rails("2", "2").env_of(rank, "WEFT_EAGER_MAX_SIZE", "128").env_of(
            rank,
            "WEFT_MIN_STRIPE_SIZE",
            "1K",
        );
        assert_all_arrive(test.tables(&[Version::V11]), &around_every_boundary());
    }
}

#[test]
fn on_eight_rails_with_the_smallest_stripes() {
    let test =
        with_rails("8", "8").env("WEFT_MIN_STRIPE_SIZE", "128").env("WEFT_EAGER_MAX_SIZE", "off");
    let sizes = (1..=10).flat_map(|lines| [lines * 128 - 1, lines * 128, lines * 128 + 1]);
    assert_all_arrive(test.tables(&crate::NEW_AND_OLD), &Message::series(sizes.chain([MIB + 1])));
}

/// v8 takes the size as an `int`, so it is the table most likely to overflow on this size.
#[test]
fn one_gibibyte() {
    let test = with_rails("4", "4").tables(&[Version::V8]);
    assert_all_arrive(test, &[Message::new(0, 1 << 30)]);
}

#[test]
fn zero_bytes_need_no_buffer_and_use_up_a_receive() {
    let last = [Message::new(0, 8)];
    Test::pair().connected(
        |_, comm| {
            for _ in 0..2 {
                assert_eq!(finish(&comm, post(|| comm.isend(Region::NULL))), [0]);
            }
            send_all(&comm, &last);
        },
        |_, comm| {
            assert_eq!(finish(&comm, post(|| comm.irecv(&[Region::NULL]))), [0]);
            receive_all(&comm, &[Message::new(1, 0).into_capacity(MIB), last[0]]);
        },
    );
}
