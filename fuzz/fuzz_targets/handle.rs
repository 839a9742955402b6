//! Any bytes as the handle that NCCL carries.

#![no_main]

use weft_protocol::wire::Handle;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut padded = [0; Handle::BYTES];
    padded.iter_mut().zip(bytes).for_each(|(place, &byte)| *place = byte);
    if let Ok(handle) = Handle::decode(&padded) {
        assert_eq!(Handle::decode(&handle.encode()), Ok(handle));
    }
});
