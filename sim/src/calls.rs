//! The driver's calls by name, and how to make them fail.

use streampool_pool::backend::DriverErrorKind;

macro_rules! calls {
    ($($call:ident $name:literal,)*) => {
        /// A method of the back-end traits that a real driver would answer.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Call {
            $(#[doc = concat!("`", $name, "`.")] $call,)*
        }

        impl Call {
            /// Every call.
            pub const ALL: &[Self] = &[$(Self::$call),*];

            /// The method's name, as errors give it.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$call => $name,)*
                }
            }
        }
    };
}

calls! {
    CreateQueue "create_queue",
    DestroyQueue "destroy_queue",
    DescribeQueue "describe_queue",
    IdentifyQueue "identify_queue",
    IsIdle "is_idle",
    CreateEvent "create_event",
    DestroyEvent "destroy_event",
    Record "record",
    RecordDevice "record_device",
    IsComplete "is_complete",
    Wait "wait",
    SynchronizeEvent "synchronize_event",
    Synchronize "synchronize",
    Fill "fill",
    Copy "copy",
    Upload "upload",
    Download "download",
    Alloc "alloc",
    Free "free",
    MemoryInfo "memory_info",
    AllowPeer "allow_peer",
    Reserve "reserve",
    Unreserve "unreserve",
    Create "create",
    Release "release",
    Map "map",
    Grant "grant",
    Unmap "unmap",
    CaptureId "capture_id",
    OnGraphGone "on_graph_gone",
    Advise "advise",
    Prefetch "prefetch",
    Context "context",
    ExportEvent "export_event",
    ImportEvent "import_event",
    DropImportedEvent "drop_imported_event",
    Query "query",
    Export "export",
    Import "import",
    CloseSlab "close_slab",
    Gate "gate",
}

#[derive(Clone, Copy, Debug)]
enum When {
    /// Once, after this many matching calls have succeeded.
    After(u64),
    Chance(f64),
    Spent,
}

/// Which driver calls [`Sim::inject`](crate::Sim::inject) makes fail. They then change nothing.
#[derive(Clone, Debug)]
#[must_use]
pub struct Fault {
    when: When,
    only: Option<Vec<Call>>,
    kind: Option<DriverErrorKind>,
}

impl Fault {
    /// Fails one call: the next if `n` is 0, the one after it if 1, and so on.
    pub fn nth(n: u64) -> Self {
        Self { when: When::After(n), only: None, kind: None }
    }

    /// Fails each call with this probability.
    pub fn random(probability: f64) -> Self {
        Self { when: When::Chance(probability), only: None, kind: None }
    }

    /// Fails every call.
    pub fn always() -> Self {
        Self::random(1.0)
    }

    /// Counts and fails only these calls.
    pub fn of(mut self, calls: impl IntoIterator<Item = Call>) -> Self {
        self.only = Some(calls.into_iter().collect());
        self
    }

    /// The error to give: by default `OutOfMemory` from `alloc` and `create`, and `Other` from the
    /// rest. `DeviceLost` and `ShutDown` are for good.
    pub fn kind(mut self, kind: DriverErrorKind) -> Self {
        self.kind = Some(kind);
        self
    }

    pub(crate) fn strikes(
        &mut self,
        call: Call,
        rng: &mut fastrand::Rng,
    ) -> Option<DriverErrorKind> {
        if self.only.as_ref().is_some_and(|only| !only.contains(&call)) {
            return None;
        }
        let strikes;
        (strikes, self.when) = match self.when {
            When::After(0) => (true, When::Spent),
            When::After(n) => (false, When::After(n - 1)),
            When::Chance(p) => (rng.f64() < p, self.when),
            When::Spent => (false, When::Spent),
        };
        strikes.then_some(self.kind.unwrap_or(match call {
            Call::Alloc | Call::Create => DriverErrorKind::OutOfMemory,
            _ => DriverErrorKind::Other,
        }))
    }
}
