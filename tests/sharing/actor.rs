//! One side of a case: a pool, a queue, and named blocks, driven by commands.

use std::collections::{BTreeMap, HashMap};
use std::process::ExitCode;
use std::sync::{Arc, Mutex};

use rustix::process::{Resource, Rlimit, setrlimit};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use streampool::backend::GateOpener;
use streampool::internal::{
    DeviceInternals, GuestExport, PoolInternals, export_for_guest, open_for_guest,
};
use streampool::{
    Backend, Buffer, Device, DevicePtr, Import, On, Platform, Pool, Queue, Request, Result,
    ShareHandle,
};

pub type Handle = Vec<u8>;

/// Blocks are named by numbers, whether they are buffers or imports.
#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    /// Makes the pool, with these settings.
    Pool(String),
    /// Gives the address.
    Alloc(usize, usize),
    AllocIsolated(usize, usize),
    Fill(usize, u8),
    /// Fills an import from the device with this ordinal, and waits for that.
    FillFrom(usize, usize, u8),
    AllowPeer(usize),
    /// Gives the distinct values of the bytes.
    Read(usize),
    Export(usize),
    /// Gives the handle, or null for a slab.
    ExportForGuest(usize),
    Withdraw(Handle),
    IsOpen(Handle),
    /// Gives the address.
    Open(usize, Handle),
    OpenForGuest(usize, Handle),
    /// Opens with no queue, and closes again.
    OpenSync(Handle),
    /// Frees or closes.
    Drop(usize),
    /// Holds the queue.
    Hold,
    Release,
    IsIdle,
    Synchronize,
    /// Waits only for its own queue, since a stand-in device has the other side's too.
    Trim,
    EmptyCache,
    Stats,
    /// Checks the pool's invariants, and takes the failures that had no caller.
    Reports,
    /// Counts sockets, shared memory files and our threads.
    Resources,
    /// Names its sockets and our threads.
    Identities,
    /// Forks a child that lives until standard input ends, and gives the sockets that it has.
    Fork,
    /// Lowers the limit on descriptors.
    LimitFiles(u64),
    LimitAddresses(u64),
    /// Gives the answers to them all.
    Many(Vec<Command>),
}

pub struct Actor {
    /// First, so that a held queue goes on before anything waits for it.
    hold: Held,
    buffers: HashMap<usize, Buffer>,
    imports: HashMap<usize, Import>,
    /// The address and size of what is open for a guest.
    guests: HashMap<usize, (DevicePtr, usize)>,
    pool: Option<Pool>,
    queue: Queue,
    device: Device,
    reports: Arc<Mutex<Vec<String>>>,
}

struct Held(Option<GateOpener>);

impl Drop for Held {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|open| open().unwrap());
    }
}

impl Actor {
    pub fn new(platform: &Platform) -> Self {
        let (device, reports) = (platform.device(0).unwrap(), Arc::<Mutex<Vec<_>>>::default());
        let kept = reports.clone();
        platform.on_error(move |error| kept.lock().unwrap().push(format!("{error:?}")));
        let (queue, (buffers, imports, guests)) =
            (device.create_queue().unwrap(), Default::default());
        Self { hold: Held(None), buffers, imports, guests, pool: None, queue, device, reports }
    }

    /// An error comes back as both its variant and its text.
    pub fn obey(&mut self, command: Command) -> Result<Value, String> {
        self.run(command).map_err(|error| format!("{error:?}: {error}"))
    }

    fn pool(&self) -> &Pool {
        self.pool.as_ref().expect("the first command makes the pool")
    }

    fn alloc(&mut self, name: usize, request: Request) -> Result<Value> {
        let buffer = self.pool().alloc(&self.queue, request)?;
        Ok(json!(self.buffers.entry(name).insert_entry(buffer).get().ptr().addr()))
    }

    fn read(&self, name: usize) -> Result<Vec<u8>> {
        let mut bytes;
        if let Some(import) = self.imports.get(&name) {
            bytes = vec![0; import.size()];
            import.read(0, &mut bytes)?;
        } else if let Some(&(ptr, size)) = self.guests.get(&name) {
            bytes = vec![0; size];
            let (driver, queue) = (self.device.dyn_driver(), self.queue.raw());
            // SAFETY: the block is open, and the bytes outlast the copy.
            unsafe { driver.download(queue, bytes.as_mut_ptr(), ptr, size) }?;
            self.queue.synchronize()?;
        } else {
            bytes = vec![0; self.buffers[&name].size()];
            self.buffers[&name].read(0, &mut bytes)?;
        }
        // A comparison of slices is fast in a debug build too.
        if bytes[1..] == bytes[..bytes.len() - 1] {
            bytes.truncate(1);
        }
        bytes.dedup();
        Ok(bytes)
    }

    fn run(&mut self, command: Command) -> Result<Value> {
        let parse = |handle: Handle| ShareHandle::from_bytes(&handle);
        Ok(match command {
            Command::Pool(settings) => {
                self.pool = Some(Pool::builder(&self.device).settings(&settings)?.build()?);
                Value::Null
            }
            Command::Alloc(name, size) => self.alloc(name, Request::new(size))?,
            Command::AllocIsolated(name, size) => {
                self.alloc(name, Request::new(size).isolated())?
            }
            Command::Fill(name, byte) => json!(match self.imports.get_mut(&name) {
                Some(import) => import.fill(byte)?,
                None => self.buffers.get_mut(&name).unwrap().fill(byte)?,
            }),
            Command::FillFrom(ordinal, name, byte) => {
                let (peer, import) =
                    (self.device.platform().device(ordinal)?, &self.imports[&name]);
                let queue = peer.create_queue()?;
                queue.wait(&self.queue.record()?)?;
                // SAFETY: the block is open until the fill has finished.
                unsafe { queue.fill(import.ptr(), byte, import.size()) }?;
                json!(queue.synchronize()?)
            }
            Command::AllowPeer(ordinal) => {
                json!(self.pool().allow_peer(&self.device.platform().device(ordinal)?)?)
            }
            Command::Read(name) => json!(self.read(name)?),
            Command::Export(name) => {
                json!(self.buffers.get_mut(&name).unwrap().export()?.as_bytes()[..])
            }
            Command::ExportForGuest(name) => {
                // SAFETY: the actor borrows no buffer's bytes.
                match unsafe { export_for_guest(self.pool(), self.buffers[&name].ptr()) }? {
                    GuestExport::Handle(bytes) => json!(bytes),
                    GuestExport::Slab(_) => Value::Null,
                }
            }
            Command::OpenForGuest(name, bytes) => {
                // SAFETY: the cases order the two sides' uses, and free no block early.
                let ptr = unsafe { open_for_guest(&self.device, &bytes) }?;
                self.guests.insert(name, (ptr, parse(bytes[..ShareHandle::LEN].into())?.size()));
                json!(ptr.addr())
            }
            Command::Drop(name) if self.guests.contains_key(&name) => {
                let (ptr, _) = self.guests.remove(&name).unwrap();
                // SAFETY: the open is this name's.
                json!(unsafe { self.device.close_raw(On::no_queue(), ptr) }?)
            }
            Command::Withdraw(handle) => json!(self.pool().withdraw(&parse(handle)?)?),
            Command::IsOpen(handle) => json!(self.pool().is_open(&parse(handle)?)?),
            Command::Open(name, handle) => {
                // SAFETY: the cases order the two sides' uses.
                let import = unsafe { self.device.open(&self.queue, &parse(handle)?) }?;
                json!(self.imports.entry(name).insert_entry(import).get().ptr().addr())
            }
            // SAFETY: nothing touches the block.
            Command::OpenSync(handle) => unsafe {
                let ptr = self.device.open_raw(On::no_queue(), &parse(handle)?)?;
                json!(self.device.close_raw(&self.queue, ptr)?)
            },
            Command::Drop(name) => json!(match self.imports.remove(&name) {
                Some(import) => import.close()?,
                None => self.buffers.remove(&name).unwrap().free()?,
            }),
            Command::Hold => {
                // SAFETY: the queue is live.
                self.hold.0 = Some(unsafe { self.device.dyn_driver().gate(self.queue.raw()) }?);
                Value::Null
            }
            Command::Release => json!(self.hold.0.take().unwrap()()?),
            Command::IsIdle => json!(self.queue.record()?.is_complete()?),
            Command::Synchronize => json!(self.device.synchronize()?),
            Command::Trim => json!(self.queue.synchronize().and_then(|()| self.pool().trim(0))?),
            Command::EmptyCache => json!(self.pool().empty_cache()?),
            Command::Stats => {
                let stats = self.pool().stats();
                json!([stats.used, stats.pending, stats.exported, stats.reserved, stats.moves])
            }
            Command::Reports => {
                self.pool().validate().unwrap();
                json!(std::mem::take(&mut *self.reports.lock().unwrap()))
            }
            Command::Resources => json!(resources("self")),
            Command::Identities => {
                let [sockets, _, threads] = identities("self");
                json!([sockets, threads].concat())
            }
            Command::Many(commands) => {
                commands.into_iter().map(|command| self.run(command)).collect::<Result<_>>()?
            }
            Command::Fork => json!(self.fork()),
            Command::LimitFiles(most) => json!(limit(Resource::Nofile, most)),
            Command::LimitAddresses(most) => json!(limit(Resource::As, most)),
        })
    }

    /// The child drops what it inherited, as a data loader's worker would.
    fn fork(&mut self) -> usize {
        use std::io::{Read, Write};
        let (mut done, mut tell) = std::io::pipe().unwrap();
        // SAFETY: the child only uses the library, which allows for forks, and then exits.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let refused = self.buffers.values_mut().all(|buffer| buffer.export().is_err());
            self.imports.clear();
            self.buffers.clear();
            tell.write_all(&[refused.into()]).unwrap();
            let mut hang_up = libc::pollfd { fd: 0, events: 0, revents: 0 };
            // SAFETY: the call gets one valid entry.
            unsafe {
                libc::poll(&mut hang_up, 1, 60_000);
                libc::_exit(0);
            }
        }
        drop(tell);
        let mut refused = [0];
        done.read_exact(&mut refused).unwrap();
        assert_eq!(refused, [1], "a forked child could export");
        resources(&child.to_string())[0]
    }
}

fn limit(resource: Resource, most: u64) {
    setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) }).unwrap();
}

/// The names of a process's sockets, of its descriptors and mappings of shared memory files, and of
/// our threads.
fn identities(process: &str) -> [Vec<String>; 3] {
    let entries = |part| std::fs::read_dir(format!("/proc/{process}/{part}")).unwrap().flatten();
    let links: Vec<_> = entries("fd").flat_map(|fd| std::fs::read_link(fd.path())).collect();
    let maps = std::fs::read_to_string(format!("/proc/{process}/maps")).unwrap();
    let named = |word| {
        let all = links.iter().map(|link| link.display().to_string());
        all.chain(maps.lines().map(str::to_owned)).filter(|it| it.contains(word)).collect()
    };
    let ours = |task: &std::fs::DirEntry| {
        let name = std::fs::read_to_string(task.path().join("comm")).unwrap_or_default();
        name.starts_with("streampool-") && !name.contains("host") && !name.contains("sweep")
    };
    let threads = entries("task").filter(ours).map(|task| task.path().display().to_string());
    [named("socket:"), named("streampool-shared"), threads.collect()]
}

fn resources(process: &str) -> [usize; 3] {
    identities(process).map(|names| names.len())
}

/// Denies every way into another process's memory or descriptors, as a container does.
fn deny_tracing() {
    let calls = [
        libc::SYS_ptrace,
        libc::SYS_pidfd_getfd,
        libc::SYS_process_vm_readv,
        libc::SYS_process_vm_writev,
    ];
    let rules = BTreeMap::from(calls.map(|call| (call, Vec::new())));
    let (refuse, arch) = (SeccompAction::Errno(libc::EPERM as _), std::env::consts::ARCH);
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refuse, arch.try_into().unwrap());
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
    // SAFETY: the descriptor is not one, so without the filter the call fails with EBADF.
    unsafe { libc::syscall(libc::SYS_pidfd_getfd, -1, -1, 0) };
    assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EPERM));
}

/// A child's life: one command and one answer a line.
pub fn serve(backend: &str) -> ExitCode {
    deny_tracing();
    let mut actor = Actor::new(&backend.parse().and_then(Backend::platform).unwrap());
    for line in std::io::stdin().lines() {
        let answer = actor.obey(serde_json::from_str(&line.unwrap()).unwrap());
        println!("{}", json!(answer));
    }
    ExitCode::SUCCESS
}
