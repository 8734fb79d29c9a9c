//! Giving descriptors to the driver. The specification does not say who closes an imported one,
//! and Intel's releases differ, so the driver never gets the caller's own.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};

use parking_lot::Mutex;
use rustix::fs::fstat;
use rustix::io::{FdFlags, dup, fcntl_getfd};
use streampool_pool::backend::{DriverError, DriverErrorKind, DriverResult};

fn failed(why: impl ToString) -> DriverError {
    DriverError::new(DriverErrorKind::Other, "dup", 0, why.to_string())
}

pub(crate) fn copy(fd: BorrowedFd) -> DriverResult<OwnedFd> {
    fd.try_clone_to_owned().map_err(failed)
}

/// Gives `import` a copy of `fd`, and closes that unless the driver has. Intel's closes a slab's
/// from release 26.14, and only on success.
pub(crate) fn offer<T>(
    fd: BorrowedFd,
    import: impl FnOnce(RawFd) -> DriverResult<T>,
) -> DriverResult<T> {
    // Once the driver has closed the copy, any thread may get its number, even for the same file.
    // But all others that we make close on exec, and there is one such copy at a time.
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock();
    let file = fstat(fd).map(|it| (it.st_dev, it.st_ino)).map_err(failed)?;
    let number = dup(fd).map_err(failed)?.into_raw_fd();
    let imported = import(number);
    // SAFETY: these two calls only read, and fail if the number is not open.
    let now = unsafe { BorrowedFd::borrow_raw(number) };
    let same = fstat(now).is_ok_and(|it| (it.st_dev, it.st_ino) == file);
    if same && fcntl_getfd(now).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC)) {
        // SAFETY: it is still our copy.
        drop(unsafe { OwnedFd::from_raw_fd(number) });
    }
    imported
}

/// Gives `import` a copy of `fd`, which is the driver's if that succeeds. Intel's keeps a page's,
/// and closes it with the page.
pub(crate) fn give<T>(
    fd: BorrowedFd,
    import: impl FnOnce(RawFd) -> DriverResult<T>,
) -> DriverResult<T> {
    let copy = copy(fd)?;
    import(copy.as_raw_fd()).inspect(|_| std::mem::forget(copy))
}
