//! The encodings, which change only together with the wire version.

use std::fmt::Debug;

use weft_protocol::wire::*;
use zerocopy::little_endian::U64;

fn introduction() -> Box<Introduction> {
    let address = |byte| Address::new(&[byte; 2]).unwrap();
    Box::new(Introduction {
        endpoint: 0x19,
        rails: vec![address(0xa1), address(0xa2)],
        inboxes: vec![address(0xb1), address(0xb2)],
        keepalive: Some(address(0xc1)),
        eager_bytes: 8192,
        host: "h".into(),
        process: 0x77,
        rank: Some(0x33),
        settings: "A=1".into(),
    })
}

/// The first frame of `bytes`, and its bytes when it is encoded again.
fn recode(bytes: &[u8]) -> Option<(String, Vec<u8>)> {
    let mut again = Vec::new();
    if let Some((to, flow, rest)) = Flow::decode(bytes) {
        flow.encode(to, &mut again);
        return Some((format!("{flow:?}"), [&again, rest].concat()));
    }
    let (to, control, rest) = Control::decode(bytes)?;
    control.encode(to, &mut again);
    Some((format!("{control:?}"), [&again, rest].concat()))
}

/// A `frame` has these bytes, with the link after the first. No shorter run decodes, and with any one
/// byte changed it is refused or decodes to what it then encodes.
fn check(frame: impl Debug, hex: &str) {
    let hex = format!("{}01020304050607{}", &hex[..2], hex[2..].replace(' ', ""));
    let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
    let bytes: Vec<_> = (0..hex.len()).step_by(2).map(byte).collect();
    assert_eq!(recode(&bytes), Some((format!("{frame:?}"), bytes.clone())));
    for place in 0..bytes.len() {
        assert_eq!(recode(&bytes[..place]), None, "{frame:?}");
        for byte in [0, 1, 2, 3, 4, 9, 0x7f, 0x80, 0xff] {
            let damaged = recode(&[&bytes[..place], &[byte], &bytes[place + 1..]].concat());
            assert!(damaged.is_none_or(|it| recode(&it.1) == Some(it)), "{frame:?}");
        }
    }
}

#[test]
fn frames_have_the_bytes_of_version_2() {
    assert_eq!(VERSION, 2);
    let (seq, from, at) = (Seq(6), Link::new(9, 0), Place { window: 1, offset: 8 });
    let grant = Grant { seq, tag: -1, address: 0x1000, capacity: 16, ..Grant::default() };
    let head = "06000000 ffffffff 0010000000000000 10000000";
    let first = Grant { credits: 3, on_host: true, ..grant };
    check(Flow::Grant(first, &[]), &format!("01 {head} 03 01 00 00"));
    let last = Grant { ends_group: true, takes_cookies: true, ..grant };
    check(Flow::Grant(last, &[U64::new(7)]), &format!("11 {head} 00 00 01 01 0700000000000000"));
    let eager = Eager { seq, seen: Seq(2), tag: 3, len: 1 };
    check(Flow::Eager(eager), "02 06000000 02000000 03000000 01000000 ee");
    check(Flow::Deliver(Deliver { seq, len: 1 }), "03 06000000 01000000 ee");

    let them = "19 02 02a1a1 02a2a2 02 02b1b1 02b2b2 01 02c1c1 8040 0168 77 0133 03413d31";
    check(
        Control::Hello { endpoint: 5, from, sender: introduction() },
        &format!("04 00 05 09 {them}"),
    );
    check(
        Control::Welcome { from, credits: 8, receiver: introduction() },
        &format!("04 01 09 08 {them}"),
    );
    check(Control::Disagree { settings: "A=1" }, "04 02 03413d31");
    check(Control::Refuse, "04 03");
    let close = |reason| Control::Close(Close { count: Some(seq), reason });
    check(close(Reason::Lost), "04 04 0106 02");
    check(close(Reason::Oversized(3, 2)), "04 04 0106 03 03 02");
    check(close(Reason::RankFailed(5)), "04 04 0106 04 05");
    check(Control::Written { seq, len: 300 }, "04 05 06 ac02");
    check(Control::Sums { seq, sums: [(1, 2)].into_iter().collect() }, "04 06 06 01 01 02");
    let question = Question { transfer: 4, seq, cookie: Cookie(0x55) };
    check(Control::Ask(question), "04 07 04 06 55");
    check(Control::Answer(Answer { question, missing: true }), "04 08 04 06 55 01");
    let asker = introduction().contact().into();
    check(
        Control::CountRequest { endpoint: 5, from, asker, count: None },
        "04 09 05 09 19 02b1b1 01 02b2b2 00",
    );
    check(Control::Count(Some(seq)), "04 0a 0106");
    let operation = |action, data| Control::Operation { seq, ack: Seq(2), action, data };
    check(
        operation(Action::Signal { at, value: 3 }, Some((at, 1))),
        "04 0b 06 02 01 0108 03 01 0108 01 ee",
    );
    check(
        operation(Action::Get { request: 4, from: at, to: at, len: 5 }, None),
        "04 0b 06 02 02 04 0108 0108 05 00",
    );
    check(operation(Action::Got { request: 4 }, None), "04 0b 06 02 03 04 00");
    check(Control::Ack(seq), "04 0c 06");
    check(Control::Chunk { gather: 1, round: 2, number: 3, bytes: &[0xee] }, "04 0d 01 02 03 01ee");
    let pull = Pull { to: at, len: 5, operations: 1, address: 9, keys: [7; _] }.into();
    check(
        Control::Pull { seq, action: Action::None, pull },
        "04 0e 06 00 0108 05 01 09 0707070707070707",
    );
    check(Control::Pulled(seq), "04 0f 06");
}

#[test]
fn a_handle_of_another_plugin_or_version_is_told_apart() {
    let handle = Handle { fabric: 1, contact: introduction().contact(), listener: Link::new(9, 0) };
    assert!(handle.encode().starts_with(b"WEFT\x02\x01\x19\x02\xb1\xb1\x01\x02\xb2\xb2\x09\0"));
    let changed = |place: usize, byte| {
        let mut bytes = handle.encode();
        bytes[place] = byte;
        Handle::decode(&bytes)
    };
    assert_eq!(changed(127, 1), Ok(handle.clone()));
    assert_eq!(changed(0, b'X'), Err(HandleError::Foreign));
    let refusal = changed(4, 1).unwrap_err().to_string();
    assert!(refusal.starts_with("the peer speaks wire version 1 and this host version 2"));
    assert!([0, 65].into_iter().all(|len| changed(7, len) == Err(HandleError::Damaged)));
    let long = Address::new(&[7; Address::MAX_BYTES]).unwrap();
    let contact = Contact { endpoint: u64::MAX, first: long.clone(), second: Some(long) };
    let cut = Handle::decode(&Handle { contact: contact.clone(), ..handle }.encode()).unwrap();
    assert_eq!(cut.contact, Contact { second: None, ..contact });
}

#[test]
fn a_cookie_keeps_its_fields() {
    assert_eq!(Cookie::new(0x1234, Seq(0x156), 3).stripe(1, 2), Cookie(0x848d_158a));
    for step in 0..Cookie::SPAN {
        let (first, connection) = (Seq(u32::MAX - 100), Cookie::CONNECTIONS - 1 - 341 * step);
        let (count, index, attempt) = (step as u8 % 8 + 1, step as u8 / 8 % 8, step as u8 / 48);
        let it = Cookie::new(connection, first.plus(step), count).stripe(index, attempt);
        let fields = (it.connection(), it.seq(first), it.count(), it.index(), it.attempt());
        assert_eq!(fields, (connection, first.plus(step), count, index, attempt));
    }
}
