//! Any answers to an importer, from a mock exporter. An open must fail or give readable memory of
//! the exporter's, and at the end none of it may be mapped.

use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver};

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown,
    SocketType,
};
use streampool_pool::ShareHandle;

use crate::{address, seal, words};

const MIB: usize = 1 << 20;
const FILE_MIB: usize = 8;
/// The first byte of each MiB of the exporter's file.
const MARK: u8 = 0x5a;

#[derive(Arbitrary, Debug)]
pub enum Step {
    /// The exporter gives these answers, and hangs up if it is asked for more.
    Open {
        secret: u8,
        size: Number,
        answers: Vec<Answer>,
    },
    Close(u8),
    Synchronize,
}

/// An address or a size. Most are near enough to each other to fit.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Number {
    Pages(u8),
    Mib(u8),
    FromTheEnd(u8),
    Any(usize),
}

impl Number {
    fn get(self) -> usize {
        match self {
            Self::Pages(pages) => pages as usize % 4 * 2 * MIB,
            Self::Mib(mib) => mib as usize % 8 * MIB,
            Self::FromTheEnd(mib) => (mib as usize % 8 * MIB).wrapping_neg(),
            Self::Any(number) => number,
        }
    }
}

#[derive(Arbitrary, Debug)]
pub struct Pieces {
    pieces: Vec<Piece>,
    /// One descriptor is missing.
    loses_one: bool,
}

#[derive(Arbitrary, Debug)]
struct Piece {
    mapping: u8,
    serial: u8,
    range: [Number; 2],
    has_fd: bool,
    /// In the file.
    offset: Number,
}

impl Pieces {
    /// Their bytes, and how many descriptors go with them.
    fn encode(&self) -> (Vec<u8>, usize) {
        let mut bytes = Vec::new();
        for &Piece { mapping, serial, range: [start, end], has_fd, offset } in &self.pieces {
            bytes.extend(words(&[
                mapping as usize % 8,
                serial as usize % 4,
                start.get(),
                end.get(),
            ]));
            bytes.extend(words(&[has_fd.into(), offset.get(), 0, 0, 0, 0, 0, 0, 0]));
        }
        let claimed = self.pieces.iter().filter(|piece| piece.has_fd).count();
        (bytes, claimed.saturating_sub(self.loses_one.into()))
    }
}

/// The manual's digest of the extents under a block.
fn stamp(start: usize, serials: &[u8]) -> usize {
    let mix = |digest: usize| digest.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32);
    serials.iter().fold(start, |digest, &serial| mix(digest) ^ (serial as usize % 4))
}

#[derive(Arbitrary, Debug)]
pub enum Answer {
    /// `late` sends a `Ready` afterwards, which says whether the work finished.
    Opened {
        home: [Number; 2],
        block: Number,
        paged: bool,
        keep: bool,
        late: Option<bool>,
        /// The serials that it claims are under the block, unless they are those of its pieces.
        serials: Option<Vec<u8>>,
        pieces: Pieces,
    },
    Extents(Pieces),
    /// These two come ahead of the next answer.
    Recall(Vec<u8>),
    Settle(u8),
    Stale,
    Failed(String),
}

pub fn talk_to(steps: Vec<Step>) {
    let file = File::from(memfd_create(c"exported", MemfdFlags::ALLOW_SEALING).unwrap());
    file.set_len((FILE_MIB * MIB) as u64).unwrap();
    (0..FILE_MIB).for_each(|mib| file.write_all_at(&[MARK], (mib * MIB) as u64).unwrap());
    let name = u64::from(std::process::id());
    let listener = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
    net::bind(&listener, &address(name)).unwrap();
    net::listen(&listener, 8).unwrap();

    std::thread::scope(|scope| {
        let (script, answers) = mpsc::channel();
        scope.spawn(|| serve(&listener, &file, answers));
        let platform = streampool_host::Options::new().platform().unwrap();
        platform.on_error(|_| {});
        let device = platform.device(0).unwrap();
        let (queue, mut imports) = (device.create_queue().unwrap(), Vec::new());
        let mut aligned = true;
        for step in steps {
            match step {
                Step::Open { secret, size, answers } => {
                    let handle = handle(name, secret % 4, size.get().max(1));
                    aligned &= answers.iter().all(Answer::is_aligned);
                    answers.into_iter().for_each(|answer| script.send(answer).unwrap());
                    // SAFETY: nobody writes the file.
                    imports.extend(unsafe { device.open(&queue, &handle) });
                }
                Step::Close(at) if !imports.is_empty() => {
                    imports.remove(at as usize % imports.len()).close().unwrap();
                }
                Step::Close(_) => {}
                Step::Synchronize => device.synchronize().unwrap(),
            }
            for import in &imports {
                // A gap in the mapping would be a fault. A wrong file would lack the mark.
                for offset in (0..import.size()).step_by(MIB).chain([import.size() - 1]) {
                    // SAFETY: the block is open, and nobody writes it.
                    let byte =
                        unsafe { import.ptr().offset(offset).as_ptr::<u8>().read_volatile() };
                    assert!(byte == MARK || byte == 0 && (!aligned || offset % MIB != 0));
                }
            }
        }
        drop((imports, queue, device, platform));
        net::shutdown(&listener, Shutdown::Both).unwrap();
    });
    fcntl_add_seals(&file, SealFlags::WRITE).expect("the importer left a mapping");
}

fn handle(exporter: u64, secret: u8, size: usize) -> ShareHandle {
    let mut bytes = b"SPSH\x02\0\0\0host".to_vec();
    bytes.resize(40, 0);
    bytes.extend(words(&[exporter as usize, secret.into(), 0, size]));
    ShareHandle::from_bytes(&seal(&bytes)).unwrap()
}

/// Answers each request at once, so that the importer never has to time out.
fn serve(listener: &OwnedFd, file: &File, answers: Receiver<Answer>) {
    let answers = &Mutex::new(answers);
    std::thread::scope(|scope| {
        while let Ok(socket) = net::accept(listener) {
            scope.spawn(move || {
                let mut request = [0; 8192];
                while let Ok((1.., _)) = net::recv(&socket, &mut request, RecvFlags::empty()) {
                    let word = |at| usize::from_le_bytes(*request[at..].first_chunk().unwrap());
                    let (tag, hold, size) = (word(0), word(8), word(88));
                    let mut is_answered = tag > 2;
                    while !is_answered {
                        let Ok(answer) = answers.lock().unwrap().try_recv() else { return };
                        answer.send(&socket, file, hold, size);
                        is_answered = !matches!(answer, Answer::Recall(_) | Answer::Settle(_));
                    }
                }
            });
        }
    });
}

impl Answer {
    fn is_aligned(&self) -> bool {
        let aligned = |number: &Number| number.get().is_multiple_of(MIB);
        let all_aligned = |it: &Pieces| it.pieces.iter().all(|piece| aligned(&piece.offset));
        match self {
            Self::Opened { home, block, pieces, .. } => {
                home.iter().chain([block]).all(aligned) && all_aligned(pieces)
            }
            Self::Extents(pieces) => all_aligned(pieces),
            _ => true,
        }
    }

    fn send(&self, socket: &OwnedFd, file: &File, hold: usize, size: usize) {
        let send = |message: &[u8], descriptors: usize| {
            let fds = vec![file.as_fd(); descriptors.min(64)];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(64))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            assert!(fds.is_empty() || control.push(SendAncillaryMessage::ScmRights(&fds)));
            // The importer may have hung up.
            _ = net::sendmsg(socket, &[IoSlice::new(message)], &mut control, SendFlags::NOSIGNAL);
        };
        match *self {
            Self::Opened {
                home: [start, end],
                block,
                paged,
                keep,
                late,
                ref serials,
                ref pieces,
            } => {
                let own = pieces.pieces.iter().map(|piece| piece.serial).collect();
                let stamp = stamp(block.get(), serials.as_ref().unwrap_or(&own));
                let block = [block.get(), block.get().wrapping_add(size)];
                let rest = [[paged.into(), stamp], [keep.into(), late.is_none().into()]];
                let fields = [[4, hold], [start.get(), end.get()], block, rest[0], rest[1]];
                let (bytes, descriptors) = pieces.encode();
                send(&[words(&fields.concat()), bytes].concat(), descriptors);
                late.inspect(|&finished| send(&words(&[6, hold, finished.into()]), 0));
            }
            Self::Extents(ref pieces) => {
                let (bytes, descriptors) = pieces.encode();
                send(&[words(&[5, hold]), bytes].concat(), descriptors);
            }
            Self::Recall(ref mappings) => {
                let mappings = mappings.iter().map(|&mapping| mapping as usize % 8);
                send(&words(&[9].into_iter().chain(mappings).collect::<Vec<_>>()), 0);
            }
            Self::Settle(number) => send(&words(&[11, number.into()]), 0),
            Self::Stale => send(&words(&[7, hold]), 0),
            Self::Failed(ref why) => send(&[&words(&[8, hold]), why.as_bytes()].concat(), 0),
        }
    }
}
