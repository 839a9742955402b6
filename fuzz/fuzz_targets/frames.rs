//! Any bytes as a packet. Each frame must use up bytes, keep its limits, and survive being encoded again.

#![no_main]

use weft_protocol::wire::{Control, Flow};
use weft_protocol::{MAX_EAGER_BYTES, MAX_RAILS};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut packet = input;
    loop {
        let (mut again, before) = (Vec::new(), packet.len());
        if let Some((to, flow, rest)) = Flow::decode(packet) {
            flow.encode(to, &mut again);
            again.extend_from_slice(rest);
            assert_eq!(Flow::decode(&again), Some((to, flow, rest)));
            packet = rest;
        } else if let Some((to, control, rest)) = Control::decode(packet) {
            if let Control::Hello { sender: them, .. } | Control::Welcome { receiver: them, .. } =
                &control
            {
                assert!(
                    [&them.rails, &them.inboxes]
                        .iter()
                        .all(|it| (1..=MAX_RAILS).contains(&it.len()))
                );
                assert!(usize::from(them.eager_bytes) <= MAX_EAGER_BYTES);
            }
            control.encode(to, &mut again);
            again.extend_from_slice(rest);
            assert_eq!(Control::decode(&again), Some((to, control, rest)));
            packet = rest;
        } else {
            break;
        }
        assert!(packet.len() < before);
    }
});
