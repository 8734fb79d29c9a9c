//! Starting the sides of a case, and talking to them.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use streampool::sim::Sim;
use streampool::{Backing, Platform};
use streampool_level_zero_rig::{Config, Rig};

use crate::actor::{Actor, Command, Handle};

/// Names the back end of a child.
pub const CHILD: &str = "STREAMPOOL_SHARING_CHILD";

const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

/// Far longer than anything that is not stuck takes.
const PATIENCE: Duration = Duration::from_secs(30);

/// Long enough for work that is free to run, or a message that is on its way, to get there.
pub fn a_moment() {
    std::thread::sleep(Duration::from_millis(30));
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "it never came true that {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn level_zero_rig() -> Option<&'static Rig> {
    Rig::start(Config { memory: 4 << 30, ..Config::default() })
}

#[derive(Clone, Copy)]
pub enum Venue {
    Processes(&'static str),
    Sim,
    HipRig(fn() -> streampool::Result<Platform>),
    LevelZeroRig,
}

pub struct Stage {
    pub backing: Backing,
    venue: Venue,
    sim: Sim,
}

impl Stage {
    pub fn run(venue: Venue, backing: Backing, case: impl FnOnce(&Self)) {
        let sim = match venue {
            Venue::HipRig(_) => streampool_hip_rig::sim().clone(),
            Venue::LevelZeroRig => level_zero_rig().unwrap().sim.clone(),
            _ => Sim::new(),
        };
        let stage = Self { backing, venue, sim };
        case(&stage);
        if let Venue::HipRig(_) = venue {
            streampool_hip_rig::verdict().unwrap();
        }
        stage.sim.finish().unwrap();
    }

    pub fn is_host(&self) -> bool {
        matches!(self.venue, Venue::Processes("host"))
    }

    /// Whether its driver is known to let pages move.
    pub fn moves_pages(&self) -> bool {
        matches!(self.venue, Venue::Processes("host" | "cuda") | Venue::Sim)
    }

    /// The simulator behind both sides, if there is one.
    pub fn sim(&self) -> Option<&Sim> {
        (!matches!(self.venue, Venue::Processes(_))).then_some(&self.sim)
    }

    pub fn side(&self) -> Side {
        self.side_with("")
    }

    /// A side whose pool has these settings too.
    pub fn side_with(&self, settings: &str) -> Side {
        let here = |platform: Platform| Place::Here(Box::new(Actor::new(&platform)));
        let place = match self.venue {
            Venue::Processes(backend) => Place::Apart(Process::start(backend, None)),
            // SAFETY: it has one device.
            Venue::Sim => here(unsafe { Platform::new("sim", vec![self.sim.driver(0)]) }),
            Venue::HipRig(platform) => here(platform().unwrap()),
            Venue::LevelZeroRig => {
                // SAFETY: the devices share a context.
                here(unsafe { Platform::new("level-zero", level_zero_drivers()) })
            }
        };
        self.with_pool(place, settings)
    }

    /// A process that sees only these of our CUDA devices, and works on the first of them.
    pub fn side_seeing(&self, ordinals: &[usize]) -> Side {
        let ours = std::env::var(VISIBLE).ok();
        let name = |&ordinal: &usize| match &ours {
            Some(list) => list.split(',').nth(ordinal).unwrap().to_owned(),
            None => ordinal.to_string(),
        };
        let visible = ordinals.iter().map(name).collect::<Vec<_>>().join(",");
        self.with_pool(Place::Apart(Process::start("cuda", Some(visible))), "")
    }

    fn with_pool(&self, place: Place, settings: &str) -> Side {
        let side = Side(RefCell::new(place));
        side.tell(Command::Pool(format!("shareable=true,backing={},{settings}", self.backing)));
        side
    }
}

fn level_zero_drivers() -> Vec<std::sync::Arc<dyn streampool::backend::Driver>> {
    #[cfg(feature = "level-zero")]
    return streampool::level_zero::internal::drivers().unwrap();
    #[cfg(not(feature = "level-zero"))]
    panic!("this build has no Level Zero back end");
}

struct Process {
    child: Child,
    commands: ChildStdin,
    answers: Receiver<String>,
}

impl Process {
    fn start(backend: &str, visible: Option<String>) -> Self {
        let mut command = std::process::Command::new(std::env::current_exe().unwrap());
        let command = command.env(CHILD, backend).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.envs(visible.map(|list| (VISIBLE, list))).spawn().unwrap();
        let (output, (forward, answers)) = (child.stdout.take().unwrap(), mpsc::channel());
        let mut lines = BufReader::new(output).lines().map_while(Result::ok);
        std::thread::spawn(move || lines.try_for_each(|line| forward.send(line)));
        Self { commands: child.stdin.take().unwrap(), child, answers }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

enum Place {
    Apart(Process),
    Here(Box<Actor>),
}

pub struct Side(RefCell<Place>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
pub struct Stats {
    pub used: usize,
    pub pending: usize,
    pub exported: usize,
    pub reserved: usize,
    pub moves: u64,
}

impl Side {
    fn process<T>(&self, then: impl FnOnce(&mut Process) -> T) -> T {
        let Place::Apart(process) = &mut *self.0.borrow_mut() else { panic!("not a process") };
        then(process)
    }

    /// Sends a process a command without waiting for the [answer](Self::answer).
    pub fn send(&self, command: &Command) {
        let line = format!("{}\n", json!(command));
        self.process(|process| process.commands.write_all(line.as_bytes()).unwrap());
    }

    pub fn answer(&self, within: Duration) -> Option<Result<Value, String>> {
        let line = self.process(|process| process.answers.recv_timeout(within).ok())?;
        Some(serde_json::from_str(&line).unwrap())
    }

    #[track_caller]
    pub fn try_to(&self, command: Command) -> Result<Value, String> {
        if let Place::Here(actor) = &mut *self.0.borrow_mut() {
            return actor.obey(command);
        }
        self.send(&command);
        self.answer(PATIENCE).unwrap_or_else(|| panic!("no answer to {command:?}"))
    }

    #[track_caller]
    pub fn ask<T: DeserializeOwned>(&self, command: Command) -> T {
        serde_json::from_value(self.try_to(command).unwrap()).unwrap()
    }

    #[track_caller]
    pub fn tell(&self, command: Command) {
        self.try_to(command).unwrap();
    }

    #[track_caller]
    pub fn refuses(&self, command: Command, with: &str) {
        let error = self.try_to(command).unwrap_err();
        assert!(error.contains(with), "{error}");
    }

    /// Allocates a block of `byte`s, and gives its address.
    #[track_caller]
    pub fn filled(&self, name: usize, size: usize, byte: u8) -> usize {
        let addr = self.ask(Command::Alloc(name, size));
        self.tell(Command::Fill(name, byte));
        addr
    }

    #[track_caller]
    pub fn exported(&self, name: usize, size: usize, byte: u8) -> Handle {
        self.filled(name, size, byte);
        self.ask(Command::Export(name))
    }

    #[track_caller]
    pub fn open(&self, name: usize, handle: &Handle) -> usize {
        self.ask(Command::Open(name, handle.clone()))
    }

    #[track_caller]
    pub fn holds(&self, name: usize, byte: u8) {
        assert_eq!(self.ask::<Vec<u8>>(Command::Read(name)), [byte]);
    }

    pub fn is_open(&self, handle: &Handle) -> bool {
        self.ask(Command::IsOpen(handle.clone()))
    }

    pub fn stats(&self) -> Stats {
        self.ask(Command::Stats)
    }

    /// The figures once its own work is done and it has been trimmed.
    pub fn trimmed(&self) -> Stats {
        self.tell(Command::Trim);
        self.stats()
    }

    pub fn signal(&self, signal: i32) {
        let child = self.process(|process| process.child.id());
        // SAFETY: the process is our child, and has not been waited for.
        assert_eq!(unsafe { libc::kill(child as _, signal) }, 0);
    }

    /// `kill -STOP`, which has taken effect on return.
    pub fn stop(&self) {
        self.signal(libc::SIGSTOP);
        let child = self.process(|process| process.child.id()) as libc::pid_t;
        // SAFETY: the process is our child, and the status is not wanted.
        assert_eq!(unsafe { libc::waitpid(child, std::ptr::null_mut(), libc::WUNTRACED) }, child);
    }

    /// `kill -9`. Its forked children live until the side is dropped.
    pub fn kill(&self) {
        self.signal(libc::SIGKILL);
        self.process(|process| process.child.wait().unwrap());
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        let killed = match self.0.get_mut() {
            Place::Apart(process) => process.child.try_wait().unwrap().is_some(),
            Place::Here(_) => false,
        };
        if !killed && !std::thread::panicking() {
            assert_eq!(self.ask::<Vec<String>>(Command::Reports), [""; 0]);
        }
    }
}
