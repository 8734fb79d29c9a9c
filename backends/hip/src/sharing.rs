//! Device memory for other processes: pages as descriptors, and slabs as IPC handles.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::mpsc::{self, Receiver};

use streampool_pool::DevicePtr;
use streampool_pool::backend::{
    DriverResult, Extent, GateOpener, Parcel, RawPage, RawQueue, Sharing,
};

use crate::device::{HipDevice, stream};
use crate::runtime::{Runtime, call};
use crate::sys::*;

pub(crate) struct HipSharing {
    pub hip: &'static Runtime,
    pub device: c_int,
}

impl HipSharing {
    fn call<T>(&self, work: impl FnOnce(&Runtime) -> DriverResult<T>) -> DriverResult<T> {
        self.hip.on(self.device, || self.hip.relaxed(|| work(self.hip)))
    }
}

// SAFETY: these are the runtime's own exports and imports.
unsafe impl Sharing for HipSharing {
    unsafe fn export(&self, extent: Extent, _size: usize) -> DriverResult<Parcel> {
        // SAFETY: the extent is live, the outputs are valid, and a new descriptor is ours.
        self.call(|hip| unsafe {
            match extent {
                Extent::Page(page) => {
                    let (mut fd, how) = (-1, hipMemHandleTypePosixFileDescriptor);
                    call!(hip, hipMemExportToShareableHandle(&mut fd, page.0, how, 0))?;
                    Ok(Parcel::of_fd(OwnedFd::from_raw_fd(fd)))
                }
                Extent::Slab(ptr) => {
                    let mut handle = IpcMemHandle([0; 64]);
                    call!(hip, hipIpcGetMemHandle(&mut handle, ptr.addr()))?;
                    Ok(Parcel { fd: None, bytes: handle.0 })
                }
            }
        })
    }

    unsafe fn import_page(&self, parcel: Parcel<BorrowedFd>, _: usize) -> DriverResult<RawPage> {
        let (fd, mut page) = (parcel.fd_for("hipMemImportFromShareableHandle")?.as_raw_fd(), 0);
        // Before 7.1 the runtime takes the descriptor's address, and from then on its value.
        let by_address = self.hip.version < (7, 1);
        let from = if by_address { (&raw const fd).expose_provenance() } else { fd as usize };
        let how = hipMemHandleTypePosixFileDescriptor;
        // SAFETY: the descriptor is open for this call, and the output is valid.
        self.call(|hip| unsafe {
            call!(hip, hipMemImportFromShareableHandle(&mut page, from, how))
        })?;
        Ok(RawPage(page))
    }

    unsafe fn import_slab(&self, parcel: Parcel<BorrowedFd>, _: usize) -> DriverResult<DevicePtr> {
        let (mut base, handle) = (0, IpcMemHandle(parcel.bytes));
        let flags = hipIpcMemLazyEnablePeerAccess;
        // SAFETY: the output is valid.
        self.call(|hip| unsafe { call!(hip, hipIpcOpenMemHandle(&mut base, handle, flags)) })?;
        self.hip.non_null("hipIpcOpenMemHandle", base).map(DevicePtr::new)
    }

    unsafe fn close_slab(&self, ptr: DevicePtr, _size: usize) -> DriverResult<()> {
        // SAFETY: the slab came from `import_slab`, and is idle.
        self.call(|hip| unsafe { call!(hip, hipIpcCloseMemHandle(ptr.addr())) })
    }

    fn imports_from_peers(&self) -> bool {
        true
    }
}

unsafe extern "C" fn wait_for_opener(opened: *mut c_void) {
    // SAFETY: the runtime calls this once, with the box that `close_gate` gave it.
    _ = unsafe { Box::<Receiver<()>>::from_raw(opened.cast()) }.recv();
}

impl HipDevice {
    /// Holds the stream with a host function, since not every device can wait on memory.
    ///
    /// # Safety
    ///
    /// `queue` is live.
    pub unsafe fn close_gate(&self, queue: RawQueue) -> DriverResult<GateOpener> {
        let (opener, opened) = mpsc::channel::<()>();
        let opened = Box::into_raw(Box::new(opened));
        // SAFETY: the stream is live. The box is the function's, unless that was not enqueued.
        unsafe {
            self.current(|| {
                call!(self.hip, hipLaunchHostFunc(stream(queue), wait_for_opener, opened.cast()))
            })
            .inspect_err(|_| drop(Box::from_raw(opened)))?;
        }
        Ok(Box::new(move || {
            drop(opener);
            Ok(())
        }))
    }
}
