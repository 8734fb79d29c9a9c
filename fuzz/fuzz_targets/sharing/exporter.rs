//! Any conversation with an exporter that this process makes, among frees and withdrawals. When
//! it is over, all the memory must come back.

use std::time::{Duration, Instant};

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType};
use streampool_pool::internal::{PoolInternals, check_message};
use streampool_pool::{Backing, Pool};

use crate::{address, words};

const SIZES: [usize; 3] = [100, 4096, 5 << 20];

#[derive(Arbitrary, Debug)]
pub enum Step {
    Open {
        hold: u8,
        block: u8,
        narrow: bool,
    },
    /// From an offset from the start of the block.
    Fetch {
        hold: u8,
        block: u8,
        from: i32,
    },
    Unmapped(Vec<u8>),
    Settled(u8),
    /// A trim that does not wait, as this side would not answer.
    Recall,
    Close {
        hold: u8,
    },
    Raw(Vec<u8>),
    /// Waits for the answers so far.
    Drain,
    Free {
        block: u8,
    },
    Withdraw {
        block: u8,
    },
}

pub fn talk_to(paged: bool, steps: Vec<Step>) {
    let platform = streampool_host::Options::new().memory(64 << 20).platform().unwrap();
    platform.on_error(|_| {});
    let device = platform.device(0).unwrap();
    let backing = if paged { Backing::Pages } else { Backing::Slabs };
    let pool = Pool::builder(&device)
        .shareable(true)
        .backing(backing)
        .release_threshold(0)
        .build()
        .unwrap();
    let queue = device.create_queue().unwrap();
    let mut buffers = SIZES.map(|size| pool.alloc(&queue, size).ok());
    let blocks = buffers.each_mut().map(|buffer| {
        let buffer = buffer.as_mut().unwrap();
        (buffer.ptr().addr(), buffer.export().unwrap())
    });

    let exporter = u64::from_le_bytes(blocks[0].1.as_bytes()[40..48].try_into().unwrap());
    let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
    net::connect(&socket, &address(exporter)).unwrap();
    // The exporter may have hung up, or stopped reading.
    let send = |bytes: &[u8]| net::send(&socket, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
    // Reads up to the answer for a hold, or to the end.
    let drain = |until: &[u8]| {
        let mut answer = [0; 8192];
        while let Ok((len @ 1.., _)) = net::recv(&socket, &mut answer, RecvFlags::empty()) {
            assert!(check_message(&answer[..len]));
            if [4, 7, 8].contains(&answer[0]) && answer[8..16] == *until {
                break;
            }
        }
    };
    let open = |hold, block: u8, narrow: bool| {
        [&words(&[1, hold, narrow.into()]), &blocks[block as usize % 3].1.as_bytes()[..]].concat()
    };
    for (number, step) in steps.into_iter().enumerate() {
        match step {
            Step::Open { hold, block, narrow } => _ = send(&open(hold as usize % 4, block, narrow)),
            Step::Fetch { hold, block, from } => {
                let from = blocks[block as usize % 3].0.wrapping_add_signed(from as isize);
                _ = send(&words(&[2, hold as usize % 4, from]));
            }
            Step::Unmapped(mappings) => {
                let mappings = mappings.iter().map(|&mapping| mapping as usize % 16);
                _ = send(&words(&[10].into_iter().chain(mappings).collect::<Vec<_>>()));
            }
            Step::Settled(number) => _ = send(&words(&[12, number.into()])),
            Step::Recall => pool.catch_up().unwrap(),
            Step::Close { hold } => _ = send(&words(&[3, hold as usize % 4])),
            Step::Raw(bytes) => _ = send(&bytes),
            Step::Drain if send(&open(4 + number, 0, false)).is_ok() => {
                drain(&words(&[4 + number]))
            }
            Step::Drain => {}
            Step::Free { block } => buffers[block as usize % 3] = None,
            Step::Withdraw { block } => _ = pool.withdraw(&blocks[block as usize % 3].1),
        }
    }
    _ = net::shutdown(&socket, net::Shutdown::Write);
    drain(&[]);
    drop((socket, buffers));

    let start = Instant::now();
    while pool.stats().reserved > 0 {
        assert!(start.elapsed() < Duration::from_secs(10), "memory was lost: {:?}", pool.stats());
        device.synchronize().unwrap();
        pool.trim(0).unwrap();
    }
    pool.validate().unwrap();
}
