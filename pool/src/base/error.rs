//! Exhaustion, misuse and driver failure, as distinct values.

use std::fmt;

use bytesize::ByteSize;

use super::driver_error::{DriverError, DriverErrorKind};
use super::holders::Holders;
use super::share_error::ShareError;
use super::types::{Advice, DevicePtr, MemoryKind};
use super::warning::{Hint, Warning};

/// The result of a fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The pool stays usable, and loses nothing.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request does not fit the limit or the device.
    #[error(transparent)]
    OutOfMemory(Box<OutOfMemory>),
    /// The arguments break the call's rules. Nothing was changed.
    #[error(transparent)]
    Misuse(#[from] Misuse),
    /// A driver call failed.
    #[error(transparent)]
    Driver(DriverError),
    /// A handle could not be made, read or opened.
    #[error(transparent)]
    Share(#[from] ShareError),
    /// The back end has no driver or no such device on this machine.
    #[error("the {backend} back end is unavailable: {reason}")]
    Unavailable {
        /// The back end's name.
        backend: String,
        /// What is missing.
        reason: String,
    },
    /// The back end cannot do what was asked.
    #[error("{0}")]
    Unsupported(String),
    /// A hint would have been ignored, and the platform is [strict](crate::Platform::set_strict).
    #[error(transparent)]
    AdapterSpecific(Box<Warning>),
    /// A setting is unknown, or has a value that cannot be used.
    #[error("bad setting `{name}`: {reason}")]
    Setting {
        /// The setting's name.
        name: String,
        /// What is wrong with it.
        reason: String,
    },
    /// This process was forked after the back end had started.
    #[error("the back end was started before this process was forked; spawn the process instead")]
    Forked,
    /// An earlier call panicked in the middle of a change to the pool. Its live blocks stay valid.
    #[error("the pool refuses all work, since an earlier call panicked inside it")]
    Broken,
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        match error.kind {
            DriverErrorKind::Unsupported => Self::Unsupported(error.to_string()),
            _ => Self::Driver(error),
        }
    }
}

impl Error {
    pub(crate) fn setting(name: &str, reason: impl fmt::Display) -> Self {
        Self::Setting { name: name.to_owned(), reason: reason.to_string() }
    }

    /// Makes this a success for a free, if there is nothing left to free.
    pub(crate) fn unless_after_the_end(self) -> Result<()> {
        if self.is_after_the_end() { Ok(()) } else { Err(self) }
    }

    /// Whether the driver is out of reach for good, so that there is nothing left to free.
    pub(crate) fn is_after_the_end(&self) -> bool {
        match self {
            Self::Driver(error) => error.kind == DriverErrorKind::ShutDown,
            other => matches!(other, Self::Forked),
        }
    }
}

/// A call that broke the rules.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Misuse {
    /// The address is the pool's, but no live block holds it.
    #[error("{0} is not allocated: it has been freed already, or was never handed out")]
    DoubleFree(DevicePtr),
    /// The address is not the pool's.
    #[error("{0} did not come from this pool")]
    ForeignPointer(DevicePtr),
    /// The address is inside a block, and the call needs its start.
    #[error("{ptr} points inside the block at {base}, not at its start")]
    InteriorPointer {
        /// The address that was passed.
        ptr: DevicePtr,
        /// The start of its block.
        base: DevicePtr,
    },
    /// The queue belongs to another device.
    #[error("the queue is on device {found}, but device {expected} is needed")]
    WrongDevice {
        /// The ordinal that the call needs.
        expected: usize,
        /// The ordinal that it got.
        found: usize,
    },
    /// The handle belongs to another back end, or another instance of it.
    #[error("a handle of one platform ({found}) was passed to another ({expected})")]
    WrongPlatform {
        /// The platform that was called.
        expected: String,
        /// The platform of the handle.
        found: String,
    },
    /// The size, with its alignment, is more than any address space holds.
    #[error("the size {0}, with its alignment, overflows the address space")]
    SizeOverflow(usize),
    /// The alignment is not a power of two.
    #[error("the alignment {0} is not a power of two")]
    BadAlignment(usize),
    /// The range does not lie inside the block.
    #[error("{len} bytes at offset {offset} do not fit a block of {size}")]
    OutOfBounds {
        /// Where the range starts in the block.
        offset: usize,
        /// The length of the range.
        len: usize,
        /// The size of the block.
        size: usize,
    },
    /// A hint was given for no bytes.
    #[error("a hint needs a length above 0")]
    EmptyRange,
    /// These bits are no [`Advice`].
    #[error("the bits {0:#x} are not advice flags")]
    UnknownAdvice(u32),
    /// These two flags were given together.
    #[error("{} contradicts itself", Hint::Advice(*.0))]
    ContradictoryAdvice(Advice),
    /// The native handle or pointer is not one of this platform's.
    #[error("{raw:#x} is no {what} that this platform knows")]
    UnknownHandle {
        /// What it was passed as.
        what: &'static str,
        /// Its value.
        raw: usize,
    },
    /// The host cannot reach the memory, or not while the device is busy with other blocks.
    #[error("the host cannot safely touch this device's {0} memory; copy with `read` and `write`")]
    NoHostAccess(MemoryKind),
    /// The host wants the bytes of a block that a graph's replays may be using.
    #[error("a graph may be using {0}; release its memory first, or copy with `read` and `write`")]
    HeldByGraph(DevicePtr),
    /// The per-thread default stream was wrapped as one queue.
    #[error("the per-thread default stream is a different queue on each thread; pass it bare")]
    PerThreadQueue,
    /// An event was recorded or awaited with [no queue](crate::On::no_queue).
    #[error("events need a queue")]
    NoQueue,
    /// No import starts at the address.
    #[error("{0} is not open: it has been closed already, or did not come from a handle")]
    NotOpen(DevicePtr),
    /// Other processes may write the block, so there can be no reference to its bytes.
    #[error("the block at {0} has been exported, so its bytes can be copied but not borrowed")]
    Exported(DevicePtr),
    /// The block is [asleep](crate::sleep), so there is no memory behind it.
    #[error("the block at {0} is asleep; wake it first")]
    Asleep(DevicePtr),
    /// The block did not come from [`alloc_growable`](crate::Pool::alloc_growable).
    #[error("the block at {0} is not growable")]
    NotGrowable(DevicePtr),
    /// A growable block was asked to pass the capacity that it was made with.
    #[error("{size} bytes are more than the buffer's capacity of {capacity}")]
    PastCapacity {
        /// The size that was asked for.
        size: usize,
        /// The most that it can have.
        capacity: usize,
    },
    /// The call would end a graph capture in error.
    #[error("cannot {0} during a graph capture")]
    Capturing(&'static str),
    /// The checking mode found a write past the end of a block, after the call that freed it.
    #[error(
        "overrun: a write at offset {offset} of the {size} bytes at {ptr}, allocated at{origin}"
    )]
    #[non_exhaustive]
    Overrun {
        /// The start of the block.
        ptr: DevicePtr,
        /// The size that was asked for.
        size: usize,
        /// The first byte past the end that was changed, counted from the start.
        offset: usize,
        /// Where the block was allocated: a line break and a frame, for each frame.
        origin: String,
    },
}

impl Misuse {
    pub(crate) fn check_range(offset: usize, len: usize, size: usize) -> Result<(), Self> {
        match offset.checked_add(len) {
            Some(end) if end <= size => Ok(()),
            _ => Err(Self::OutOfBounds { offset, len, size }),
        }
    }
}

/// The state of a pool that could not serve a request. Its figures are bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// What was asked for.
    pub size: usize,
    /// In blocks that are not freed.
    pub used: usize,
    /// Freed, but work or a graph may still touch it.
    pub pending: usize,
    /// Free, but in pieces that share a page or slab with other memory, or too little.
    pub cached: usize,
    /// In pinned pages or slabs, whatever they hold.
    pub pinned: usize,
    /// Held for graphs, live or pending.
    pub graph_owned: usize,
    /// In exported blocks, live or pending.
    pub exported: usize,
    /// All that the pool holds.
    pub reserved: usize,
    /// The pool's limit.
    pub limit: Option<usize>,
    /// What the driver says is free.
    pub device_free: Option<usize>,
    /// Whether a graph capture may be open, during which the pool neither waits nor frees slabs.
    pub capturing: bool,
    /// Whether it was addresses that ran out, and not memory.
    pub out_of_addresses: bool,
    /// In host pages that the pool has [spilled](crate::PoolBuilder::spill) to.
    pub spilled: usize,
    /// Whether it was host memory that ran out, for the backup of a [sleep](crate::sleep).
    pub for_backup: bool,
    /// The pool would have spilled, but the host has too little memory.
    pub host_is_full: bool,
    /// Who holds the memory. It is empty for a [handler](crate::PoolBuilder::on_out_of_memory).
    pub holders: Holders,
}

/// The lines, the other holders and the characters of a name that a message has, so that it fits C's
/// 1,024 bytes. The holders come last, with the lines first, so a cut loses the least.
const SHOWN: (usize, usize, usize) = (4, 3, 60);

impl OutOfMemory {
    fn remedies(&self) -> Vec<&'static str> {
        if self.out_of_addresses {
            return vec![
                "raise `ulimit -v` or drop other pools, as it is the process's address space that is full",
            ];
        }
        let spare = self.pending + self.cached;
        let at_limit = self.limit.is_some_and(|l| self.reserved.saturating_add(self.size) > l)
            && self.device_free.is_none_or(|free| self.size <= free + spare);
        let stranded = self.cached >= self.size;
        let remedies = [
            (true, "free blocks or ask for less"),
            (at_limit, "raise the pool's limit"),
            (!at_limit, "stop other users of the device, or lower `headroom` if it is set"),
            (self.capturing && spare > 0, "trim the pool before a capture"),
            (self.host_is_full, "free host memory, as there is too little to spill to"),
            (self.spilled > 0 && !self.host_is_full, "raise `spill`"),
            (self.pinned > 0, "unpin blocks"),
            (self.graph_owned > 0, "release graphs' memory and private pools"),
            (self.exported > 0, "close exported blocks in the processes that opened them"),
            (stranded, "use pages with a smaller `slack`, as the cached bytes are in pieces"),
        ];
        remedies.into_iter().filter_map(|(applies, text)| applies.then_some(text)).collect()
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = |bytes: usize| ByteSize(bytes as u64).to_string();
        if self.for_backup {
            return write!(
                f,
                "out of host memory: the backup needs {}, so nothing has gone to sleep. \
                 Try: free host memory, or sleep without a backup",
                size(self.size)
            );
        }
        write!(
            f,
            "out of memory: asked for {}; the pool holds {} ({} live, {} pending, {} cached; \
             {} pinned, {} held for graphs or private pools, {} exported); limit {}; \
             free on the device {}. Try: {}",
            size(self.size),
            size(self.reserved),
            size(self.used),
            size(self.pending),
            size(self.cached),
            size(self.pinned),
            size(self.graph_owned),
            size(self.exported),
            self.limit.map_or("none".to_owned(), size),
            self.device_free.map_or("unknown".to_owned(), size),
            self.remedies().join("; "),
        )?;
        if self.holders == Holders::default() {
            return Ok(());
        }
        writeln!(f)?;
        self.holders.write(f, SHOWN)
    }
}

impl std::error::Error for OutOfMemory {}
