//! Who runs, and in which parts.

use crate::results::Part::{self, Calls, Limits, Queues, Slack, Traces};
use crate::results::Role;

/// What tables call streampool with its defaults.
pub(crate) const OURS: &str = "streampool";
pub(crate) const PYTORCH: &str = "PyTorch";
pub(crate) const EXPANDABLE: &str = "PyTorch, expandable";

/// A file of `contenders/`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Program {
    Streampool,
    Driver,
    PyTorch,
    Rmm,
    Umf,
}

/// An allocator with its settings.
pub struct Contender {
    /// What the command line calls it.
    pub key: &'static str,
    pub(crate) name: &'static str,
    pub(crate) role: Role,
    pub(crate) program: Program,
    /// The program's argument.
    pub(crate) mode: &'static str,
    pub(crate) parts: &'static [Part],
}

const EVERY_PART: &[Part] = &[Calls, Queues, Traces, Limits];

const fn peer(
    key: &'static str,
    name: &'static str,
    program: Program,
    mode: &'static str,
) -> Contender {
    Contender { key, name, role: Role::Peer, program, mode, parts: EVERY_PART }
}

macro_rules! setting {
    ($setting:literal, $part:expr) => {
        Contender {
            role: Role::Setting,
            parts: &[$part],
            ..peer($setting, concat!("streampool, ", $setting), Program::Streampool, $setting)
        }
    };
}

/// All of them, in the order of the tables.
pub static ALL: &[Contender] = &[
    Contender { role: Role::Ours, ..peer(OURS, OURS, Program::Streampool, "") },
    Contender {
        role: Role::Bare,
        parts: &[Calls, Queues, Traces],
        ..peer("bare", "streampool, bare handles", Program::Streampool, "bare")
    },
    setting!("slack=0", Slack),
    setting!("slack=0.02", Slack),
    setting!("slack=0.05", Slack),
    setting!("slack=0.1", Slack),
    setting!("slack=0.2", Slack),
    setting!("slack=0.5", Slack),
    setting!("slack=16", Traces),
    setting!("pending_budget=16MiB", Queues),
    setting!("backing=slabs", Traces),
    peer("driver", "Driver pool", Program::Driver, ""),
    peer("pytorch", PYTORCH, Program::PyTorch, ""),
    peer("pytorch-expandable", EXPANDABLE, Program::PyTorch, "expandable"),
    peer("rmm-pool", "RMM pool", Program::Rmm, "pool"),
    peer("rmm-arena", "RMM arena", Program::Rmm, "arena"),
    Contender { role: Role::UnorderedPeer, ..peer("umf", "UMF", Program::Umf, "") },
];

impl Contender {
    pub(crate) fn needs_cuda(&self) -> bool {
        matches!(self.role, Role::Bare | Role::Peer)
    }

    /// What its process needs in its environment.
    pub(crate) fn environment(&self) -> Vec<(&'static str, &'static str)> {
        let settings = match (self.program, self.mode) {
            (Program::PyTorch, "expandable") => "expandable_segments:True",
            (Program::PyTorch, _) => "expandable_segments:False",
            _ => return Vec::new(),
        };
        vec![("PYTORCH_CUDA_ALLOC_CONF", settings), ("PYTORCH_ALLOC_CONF", settings)]
    }
}
