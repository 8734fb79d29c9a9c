//! Peers that do not keep to the protocol, written from its description. Each talks only to an
//! exporter or importer that its own case made.

use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;

use libtest_mimic::{Completion, Trial};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketType};
use streampool::{Buffer, Error, Pool, ShareError, ShareHandle};

use crate::actor::Command;
use crate::local::{host_device, open, shareable};
use crate::side::{CHILD, eventually};
use crate::{Cases, MIB, named, plain};

const ALL: Cases<fn()> = named![
    silent_and_deaf_peers_stall_nobody,
    bad_requests_end_only_their_connection,
    a_hold_reaches_only_its_own_block,
    an_open_is_one_exchange_and_sends_each_page_once,
    bad_answers_are_errors,
];

pub fn trials() -> impl Iterator<Item = Trial> {
    let other_user = Trial::ignorable_test("strangers::another_user_is_refused", || {
        Ok(another_user_is_refused())
    });
    ALL.iter().map(|&(case, run)| plain(format!("strangers::{case}"), run)).chain([other_user])
}

fn exported() -> (Pool, Buffer, ShareHandle) {
    let (pool, queue) = shareable(&host_device());
    pool.device().platform().on_error(|_| {});
    let mut buffer = pool.alloc(&queue, 4 * MIB).unwrap();
    buffer.fill(7).unwrap();
    queue.synchronize().unwrap();
    let handle = buffer.export().unwrap();
    (pool, buffer, handle)
}

fn still_opens(handle: &ShareHandle) {
    let mut byte = [0];
    open(&host_device().create_queue().unwrap(), handle).unwrap().read(0, &mut byte).unwrap();
    assert_eq!(byte, [7]);
}

fn socket_for(handle: &ShareHandle) -> (OwnedFd, SocketAddrUnix) {
    let exporter = u64::from_le_bytes(handle.as_bytes()[40..48].try_into().unwrap());
    let name = format!("streampool-{exporter:016x}");
    let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
    (socket, SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap())
}

fn connect(handle: &ShareHandle) -> OwnedFd {
    let (socket, address) = socket_for(handle);
    net::connect(&socket, &address).unwrap();
    socket
}

fn message(words: &[usize], tail: &[u8]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).chain(tail.iter().copied()).collect()
}

/// The words of the next message, or none at the end of the connection.
fn receive(socket: &OwnedFd) -> Vec<usize> {
    let mut bytes = [0; 8192];
    let (len, _) = net::recv(socket, &mut bytes, RecvFlags::empty()).unwrap_or_default();
    bytes[..len].as_chunks().0.iter().map(|&word| usize::from_le_bytes(word)).collect()
}

fn exchange(socket: &OwnedFd, message: &[u8]) -> Vec<usize> {
    net::send(socket, message, SendFlags::NOSIGNAL).unwrap();
    receive(socket)
}

fn silent_and_deaf_peers_stall_nobody() {
    let (_pool, _buffer, handle) = exported();
    let _silent: Vec<_> = (0..50).map(|_| connect(&handle)).collect();
    let (deaf, mut hold) = (connect(&handle), 0);
    let mut ask = || {
        hold += 1;
        net::send(&deaf, &message(&[1, hold, 0], handle.as_bytes()), SendFlags::DONTWAIT).is_ok()
    };
    eventually("the exporter stops reading from it", || {
        while ask() {}
        crate::side::a_moment();
        !ask()
    });
    still_opens(&handle);
}

fn bad_requests_end_only_their_connection() {
    let (pool, buffer, handle) = exported();
    let (start, bytes) = (buffer.ptr().addr(), handle.as_bytes());
    for request in [
        vec![1],
        vec![0xff; 60_000],
        message(&[1, 1, 0], &bytes[1..]),
        message(&[2, 1, start], &[]),
        message(&[6, 1, 1], &[]),
        message(&[9, 1], &[]),
        message(&[13, 1], &[]),
    ] {
        assert_eq!(exchange(&connect(&handle), &request), [0; 0]);
    }
    assert!(!pool.is_open(&handle).unwrap());
    still_opens(&handle);
}

fn a_hold_reaches_only_its_own_block() {
    let (_pool, buffer, handle) = exported();
    let (start, end) = (buffer.ptr().addr(), buffer.ptr().addr() + buffer.size());
    for (from, allowed) in [(start, true), (end - 1, true), (end, false), (start - 1, false)] {
        let socket = connect(&handle);
        let opened = exchange(&socket, &message(&[1, 5, 0], handle.as_bytes()));
        assert_eq!((&opened[..2], &opened[4..7]), (&[4, 5][..], &[start, end, 1][..]));
        assert!(pieces(&opened).all(|piece| piece[2] < end && piece[3] > start));
        assert_eq!(exchange(&socket, &message(&[2, 5, from], &[])).first(), allowed.then_some(&5));
    }
    still_opens(&handle);
}

fn pieces(opened: &[usize]) -> impl Iterator<Item = &[usize]> {
    opened[10..].chunks(13)
}

fn an_open_is_one_exchange_and_sends_each_page_once() {
    let (_pool, buffer, handle) = exported();
    let socket = connect(&handle);
    let open = |hold| exchange(&socket, &message(&[1, hold, 0], handle.as_bytes()));
    let first = open(1);
    assert_eq!(pieces(&first).map(|piece| piece[3] - piece[2]).sum::<usize>(), buffer.size());
    assert_eq!(pieces(&open(2)).count(), 0);
    // Unless the importer says that it has unmapped one, however often.
    let lost = pieces(&first).last().unwrap();
    net::send(&socket, &message(&[10, lost[0], lost[0], 99], &[]), SendFlags::NOSIGNAL).unwrap();
    assert_eq!(pieces(&open(3)).map(|piece| &piece[1..4]).collect::<Vec<_>>(), [&lost[1..4]]);
}

/// Takes the name of an exporter that has gone, and answers in its place.
fn bad_answers_are_errors() {
    let handle = exported().2;
    let (listener, address) = socket_for(&handle);
    net::bind(&listener, &address).unwrap();
    net::listen(&listener, 1).unwrap();
    let (home, size) = (1 << 30, handle.size());
    let opened = |size| message(&[4, 1, home, 2 * home, home, home + size, 1, 0, 1, 1], &[]);
    let extent = |start, end| message(&[5, 1, 1, 1, start, end, 0], &[0; 64]);
    let queue = host_device().create_queue().unwrap();
    for (answers, expected) in [
        (vec![], ShareError::ExporterGone),
        (vec![vec![0xff; 9]], ShareError::Protocol),
        (vec![opened(size + 1)], ShareError::Protocol),
        (vec![opened(size), opened(size)], ShareError::Protocol),
        (vec![opened(size), extent(home, home + 1)], ShareError::Protocol),
        (vec![opened(size), extent(0, 4 * home)], ShareError::Protocol),
        (vec![opened(size), message(&[5, 1], &[])], ShareError::Protocol),
        (vec![opened(size), message(&[3, 1], &[])], ShareError::Protocol),
        (vec![opened(size), message(&[8, 1], b"no")], ShareError::Refused("no".into())),
    ] {
        let outcome = std::thread::scope(|scope| {
            scope.spawn(|| {
                let socket = net::accept(&listener).unwrap();
                receive(&socket);
                answers.iter().for_each(|answer| drop(exchange(&socket, answer)));
            });
            open(&queue, &handle)
        });
        assert!(matches!(&outcome, Err(Error::Share(error)) if *error == expected), "{outcome:?}");
    }
}

/// Both ends check: the library as importer, and then a bare connection for the exporter's sake.
fn another_user_is_refused() -> Completion {
    const NOBODY: u32 = 65534;
    if !rustix::process::geteuid().is_root() {
        return Completion::ignored_with("only root can act as another user");
    }
    let (pool, _buffer, handle) = exported();
    let (input, mut commands) = std::io::pipe().unwrap();
    let line = serde_json::json!(Command::Open(0, handle.as_bytes().to_vec())).to_string();
    std::io::Write::write_all(&mut commands, line.as_bytes()).unwrap();
    drop(commands);
    let mut child = std::process::Command::new("/proc/self/exe");
    let output = child.env(CHILD, "host").uid(NOBODY).stdin(input).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("OtherUser(0)"), "{output:?}");

    let as_nobody = std::thread::spawn(move || {
        // The bare system call changes this thread alone.
        rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(NOBODY)).unwrap();
        let socket = connect(&handle);
        _ = net::send(&socket, &message(&[1, 1, 0], handle.as_bytes()), SendFlags::NOSIGNAL);
        receive(&socket)
    });
    assert_eq!(as_nobody.join().unwrap(), [0; 0]);
    assert!(!pool.is_open(&handle).unwrap());
    still_opens(&handle);
    Completion::Completed
}
