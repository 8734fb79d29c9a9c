//! What streampool's own crates and tests need beyond the public interface. It may change in any
//! release, which is why those crates depend on each other's exact version.

pub use crate::api::{DeviceInternals, PoolInternals, PrivateId, PrivatePools, Supplier};
pub use crate::api::{GUEST_HANDLE_LEN, GuestExport, export_for_guest, open_for_guest};
pub use crate::api::{attribute, sleep_into, try_alloc, try_free};
pub use crate::base::{HolderRow, Library, Line, find_lines_with, holder_rows, printable};
pub use crate::base::{Size, check_environment};
pub use crate::base::{
    expect_legacy_ipc, expect_plain_copies, expect_unannounced_captures, is_known_tag, pop_tag,
    prefer_sharing, push_tag,
};
pub use crate::debug::describe_origins_with;
pub use crate::order::Guest;
pub use crate::share::check_message;
pub use crate::space::Segment;
pub use crate::sync::{Lock, prepare as prepare_locks};
pub use crate::top::{
    Answer, PoolFigures, Question, Report, Watched, ask_all, find_watched, pool_figures,
    show_in_top,
};
