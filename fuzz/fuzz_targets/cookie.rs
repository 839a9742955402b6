//! A write's cookie can be made again from its fields.

#![no_main]

use weft_protocol::wire::{Cookie, Seq};

libfuzzer_sys::fuzz_target!(|input: (u32, u32)| {
    let (cookie, first) = (Cookie(input.0), Seq(input.1));
    assert!(cookie.seq(first).since(first).is_some_and(|steps| steps < 256));
    let again = Cookie::new(cookie.connection(), cookie.seq(first), cookie.count());
    assert_eq!(again.stripe(cookie.index(), cookie.attempt()), cookie);
});
