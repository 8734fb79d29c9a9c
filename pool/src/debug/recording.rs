//! The process's recording: gives blocks, streams and events their numbers, and writes their rows.

use std::fmt;
use std::path::Path;

use hashbrown::HashMap;

use super::trace_file::TraceFile;
use crate::base::{
    DevicePtr, Diversion, Error, Line, PerProcess, PoolId, Result, Tag, is_diverted, tell,
};
use crate::order::{Site, Timeline};
use crate::sync::Mutex;

static RECORDER: PerProcess<Mutex<Recorder>> = PerProcess::new();

/// Its lock comes before a lane's.
#[derive(Default)]
struct Recorder {
    recording: Option<Recording>,
    /// Why the last recording ended early.
    failure: Option<Error>,
    /// Blocks and events are numbered across recordings, so that none is taken for a later one's.
    numbers: u64,
    followed_environment: bool,
}

/// Starts to write a trace for `streampool replay`: every allocation, free, declared use, event
/// and wait of this process. A pool's blocks that are already live come first.
///
/// Each row is in the file when its call returns, so there is no need to stop before the process
/// ends. It is an error if the file exists, or if a recording is in progress.
pub fn start_recording(path: impl AsRef<Path>) -> Result<()> {
    RECORDER.get().lock().start(path.as_ref(), false).map(drop)
}

/// Ends the recording, if there is one, whoever started it.
///
/// It is an error if a failed write ended it early. The calls that it recorded went on as usual.
pub fn stop_recording() -> Result<()> {
    let mut recorder = RECORDER.get().lock();
    recorder.end();
    recorder.failure.take().map_or(Ok(()), Err)
}

/// Starts the recording that the environment asks for, once in each process.
pub(crate) fn record_from_environment(path: &Path) -> Result<()> {
    let mut recorder = RECORDER.get().lock();
    if !recorder.followed_environment && recorder.recording.is_none() {
        let used = recorder.start(path, true)?;
        if used != path {
            tell(format_args!("{} exists, so recording to {}", path.display(), used.display()));
        }
    }
    recorder.followed_environment = true;
    Ok(())
}

/// Runs `write` on the recording, if there is one. A failure ends the recording and nothing else.
#[inline]
pub(crate) fn with_recording<T>(write: impl FnOnce(&mut Recording) -> Result<T>) -> Option<T> {
    let mut recorder = is_diverted().then(|| RECORDER.get().lock())?;
    write(recorder.recording.as_mut()?).map_err(|error| recorder.fail(error)).ok()
}

impl Recorder {
    fn start(&mut self, path: &Path, may_rename: bool) -> Result<&Path> {
        if let Some(recording) = &self.recording {
            let reason = format!("already recording to {}", recording.file.path.display());
            return Err(Error::setting("record", reason));
        }
        let recording = Recording {
            file: TraceFile::create(path, may_rename)?,
            before: self.numbers,
            last: self.numbers,
            pools: HashMap::new(),
            blocks: HashMap::new(),
            streams: HashMap::new(),
            _diversion: Diversion::new(),
        };
        self.failure = None;
        Ok(&self.recording.insert(recording).file.path)
    }

    fn end(&mut self) {
        self.numbers = self.recording.take().map_or(self.numbers, |recording| recording.last);
    }

    #[cold]
    fn fail(&mut self, error: Error) {
        if let Error::Setting { reason, .. } = &error {
            tell(format_args!("the recording has stopped: {reason}"));
        }
        self.end();
        self.failure = Some(error);
    }
}

pub(crate) struct Recording {
    file: TraceFile,
    /// The last number that earlier recordings gave, and the last that anybody did.
    before: u64,
    last: u64,
    pools: HashMap<PoolId, String>,
    /// The number and size of each live block.
    blocks: HashMap<(PoolId, DevicePtr), (u64, usize)>,
    /// By timeline and, where that stands for many, by handle. A timeline passes to a new queue
    /// only when its work is done, so a program that keeps making queues still has few streams.
    streams: HashMap<(usize, Option<usize>), usize>,
    _diversion: Diversion,
}

/// The `stream` column.
#[derive(Clone, Copy)]
pub(crate) enum Stream {
    Numbered(usize),
    NoQueue,
    Idle,
}

impl fmt::Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Numbered(number) => write!(f, "{number}"),
            Self::NoQueue => f.write_str("none"),
            Self::Idle => f.write_str("idle"),
        }
    }
}

impl Recording {
    /// Enters a pool, and says whether it is new.
    pub fn meet(&mut self, pool: PoolId, name: impl FnOnce() -> String) -> bool {
        let before = self.pools.len();
        self.pools.entry(pool).or_insert_with(name);
        self.pools.len() > before
    }

    /// The stream of a call on `site`, or of a free of an idle block.
    pub fn stream_at(&mut self, site: Option<&Site>) -> Stream {
        site.map_or(Stream::Idle, |site| self.stream(site.home(), site.raw.map(|raw| raw.0)))
    }

    pub fn stream(&mut self, timeline: &Timeline, handle: Option<usize>) -> Stream {
        let device_wide = timeline.slot.index() == timeline.link.ordinal;
        if device_wide && handle.is_none() {
            return Stream::NoQueue;
        }
        let key = (std::ptr::from_ref(timeline).addr(), handle.filter(|_| device_wide));
        let next = self.streams.len();
        Stream::Numbered(*self.streams.entry(key).or_insert(next))
    }

    /// Writes the allocation of a block, in a pool that has been [met](Self::meet).
    pub fn alloc(
        &mut self,
        pool: PoolId,
        ptr: DevicePtr,
        bytes: usize,
        on: Stream,
        (line, tag): (Option<Line>, Tag),
    ) -> Result<()> {
        self.last += 1;
        // A free that was under way when the recording began has no row yet.
        if let Some(missed) = self.blocks.insert((pool, ptr), (self.last, bytes)) {
            self.free(missed, on)?;
        }
        let (id, pool) = (self.last - self.before, &self.pools[&pool]);
        let [id, bytes, on] = [id.to_string(), bytes.to_string(), on.to_string()];
        self.file.write(["alloc", &id, &bytes, &on, pool, line.map_or("", Line::text), tag.name()])
    }

    /// Takes out a block that is about to be freed, as its address may be reused at once.
    pub fn take(&mut self, pool: PoolId, ptr: DevicePtr) -> Option<(u64, usize)> {
        self.blocks.remove(&(pool, ptr))
    }

    /// Puts back a block whose free failed.
    pub fn restore(&mut self, pool: PoolId, ptr: DevicePtr, block: (u64, usize)) {
        if block.0 > self.before {
            self.blocks.insert((pool, ptr), block);
        }
    }

    pub fn free(&mut self, (number, bytes): (u64, usize), on: Stream) -> Result<()> {
        self.row("free", number, &bytes, on)
    }

    pub fn declare_use(&mut self, pool: PoolId, ptr: DevicePtr, on: Stream) -> Result<()> {
        let number = self.blocks.get(&(pool, ptr)).map_or(0, |block| block.0);
        self.row("use", number, &"", on)
    }

    /// Writes that an event was recorded, and returns its number.
    pub fn record(&mut self, site: &Site) -> Result<u64> {
        self.last += 1;
        let on = self.stream_at(Some(site));
        self.row("record", self.last, &"", on).map(|()| self.last)
    }

    pub fn wait(&mut self, site: &Site, event: u64) -> Result<()> {
        let on = self.stream_at(Some(site));
        self.row("wait", event, &"", on)
    }

    /// Writes a row about a block or an event, unless this recording has not seen that.
    fn row(&mut self, op: &str, number: u64, bytes: &dyn fmt::Display, on: Stream) -> Result<()> {
        match number.saturating_sub(self.before) {
            0 => Ok(()),
            id => self.file.write([
                op,
                &id.to_string(),
                &bytes.to_string(),
                &on.to_string(),
                "",
                "",
                "",
            ]),
        }
    }
}
