//! Everything that sharing reads from another process: handles, messages, and whole conversations
//! in each direction. Both ends of every socket are this process's own.

#![no_main]

mod exporter;
mod importer;

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use libfuzzer_sys::fuzz_target;
use rustix::net::SocketAddrUnix;
use streampool_pool::internal::check_message;
use streampool_pool::{ShareError, ShareHandle};

#[derive(Arbitrary, Debug)]
enum Input<'a> {
    Handle(&'a [u8]),
    Message(&'a [u8]),
    ToExporter { paged: bool, steps: Vec<exporter::Step> },
    ToImporter(Vec<importer::Step>),
}

fuzz_target!(|input: Input| match input {
    Input::Handle(bytes) => {
        parse_handle(bytes);
        let handle = seal(&[b"SPSH\x02\0\0\0", bytes].concat());
        let opens = check_message(&[&words(&[1, 7, 0]), &handle[..]].concat());
        assert_eq!(opens, parse_handle(&handle));
    }
    // It panics unless what it accepts encodes to the same bytes.
    Input::Message(bytes) => _ = check_message(bytes),
    Input::ToExporter { paged, steps } => exporter::talk_to(paged, steps),
    Input::ToImporter(steps) => importer::talk_to(steps),
});

/// Says whether `bytes` are a handle, in which case no shorter, longer or altered ones are.
fn parse_handle(bytes: &[u8]) -> bool {
    let handle = match ShareHandle::from_bytes(bytes) {
        Ok(handle) => handle,
        Err(error) => {
            assert!(!error.to_string().is_empty());
            return false;
        }
    };
    assert_eq!(handle.as_bytes(), bytes);
    assert!(handle.size() > 0 && handle.backend().len() <= 16);
    let shown = format!("{handle:?} {} {:?}", handle.kind(), handle.device_uuid());
    assert!(!shown.contains(char::is_control), "{shown:?}");

    let cut = ShareHandle::from_bytes(&bytes[1..]);
    assert!(cut.is_err() && ShareHandle::from_bytes(&[bytes, &[0]].concat()).is_err());
    let mut altered = bytes.to_vec();
    altered[8 + handle.size() % (ShareHandle::LEN - 8)] ^= 1;
    assert_eq!(ShareHandle::from_bytes(&altered), Err(ShareError::Altered));
    true
}

/// Gives bytes a handle's length and checksum, which no fuzzer would find.
fn seal(bytes: &[u8]) -> Vec<u8> {
    let mut sealed = bytes.to_vec();
    sealed.resize(ShareHandle::LEN - 4, 0);
    sealed.extend(crc32fast::hash(&sealed).to_le_bytes());
    sealed
}

fn words(words: &[usize]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn address(exporter: u64) -> SocketAddrUnix {
    SocketAddrUnix::new_abstract_name(format!("streampool-{exporter:016x}").as_bytes()).unwrap()
}
