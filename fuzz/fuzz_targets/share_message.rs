//! The parser of the socket's messages: whatever it accepts encodes to the same bytes.

#![no_main]

use libfuzzer_sys::fuzz_target;

fuzz_target!(|bytes: &[u8]| {
    streampool_pool::check_message(bytes);
});
