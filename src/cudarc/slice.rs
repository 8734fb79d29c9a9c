//! Typed memory that cudarc accepts.
//!
//! Each type wraps cudarc's own, so that cudarc orders its uses as usual, and tells the [`Block`]
//! about them. None gives out `&mut CudaSlice`, through which the driver's free could be reached.

use std::mem::ManuallyDrop;
use std::ops::RangeBounds;
use std::sync::Arc;

use ::cudarc::driver::sys::CUdeviceptr;
use ::cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs,
    PushKernelArg, SyncOnDrop,
};

use super::PooledStream;
use super::block::Block;
use crate::Result;

/// Elements in a pool's memory, freed in stream order when dropped.
#[derive(Debug)]
pub struct PooledSlice<T> {
    inner: ManuallyDrop<CudaSlice<T>>,
    block: Block,
}

/// Part of a [`PooledSlice`], to be read.
#[derive(Debug)]
pub struct PooledView<'a, T> {
    inner: CudaView<'a, T>,
    block: &'a Block,
}

/// Part of a [`PooledSlice`], to be written.
#[derive(Debug)]
pub struct PooledViewMut<'a, T> {
    inner: CudaViewMut<'a, T>,
    block: &'a Block,
}

impl<T> PooledSlice<T> {
    /// # Safety
    ///
    /// The block has room for `len` elements, which are written before they are read.
    pub(super) unsafe fn new(block: Block, len: usize) -> Self {
        let ptr = block.ptr.addr() as CUdeviceptr;
        // SAFETY: as the caller promises, and cudarc never gets to drop it.
        let mut inner = ManuallyDrop::new(unsafe { block.stream.upgrade_device_ptr(ptr, len) });
        // The allocation counts as a write, so that other streams wait for it.
        drop(inner.device_ptr_mut(&block.stream));
        Self { inner, block }
    }

    /// Its address, which is null if it is empty.
    pub fn ptr(&self) -> crate::DevicePtr {
        self.block.ptr
    }

    /// The elements in `bounds`.
    ///
    /// # Panics
    ///
    /// If they are not all inside the slice.
    pub fn slice(&self, bounds: impl RangeBounds<usize>) -> PooledView<'_, T> {
        PooledView { inner: self.inner.slice(bounds), block: &self.block }
    }

    /// As [`slice`](Self::slice), to be written.
    pub fn slice_mut(&mut self, bounds: impl RangeBounds<usize>) -> PooledViewMut<'_, T> {
        PooledViewMut { inner: self.inner.slice_mut(bounds), block: &self.block }
    }

    /// Declares that `stream` uses the slice, so that its free also waits for the work put there
    /// until then. The per-thread default stream cannot be declared.
    pub fn record_use(&self, stream: &PooledStream) -> Result<()> {
        self.block.declare(stream)
    }

    /// cudarc's own type, for code that takes nothing else.
    ///
    /// # Safety
    ///
    /// The free cannot see what is done with it. All such work is on this thread, and on the
    /// slice's stream, or on a [declared](Self::record_use) one that is ordered after the
    /// allocation.
    pub unsafe fn as_cuda_slice(&self) -> &CudaSlice<T> {
        self.block.note_launch();
        &self.inner
    }

    /// As [`as_cuda_slice`](Self::as_cuda_slice), to be written.
    ///
    /// # Safety
    ///
    /// As for `as_cuda_slice`.
    pub unsafe fn as_cuda_view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.block.note_launch();
        self.inner.as_view_mut()
    }
}

impl<T> Drop for PooledSlice<T> {
    fn drop(&mut self) {
        // cudarc skips its waits while it holds an error, so that is set aside.
        let context = self.block.stream.context();
        let earlier = context.check_err();
        // SAFETY: it is not used again. `leak` makes its stream wait for its events.
        unsafe { ManuallyDrop::take(&mut self.inner) }.leak();
        let waited = context.check_err();
        if waited.is_err() {
            self.block.stray();
        }
        context.record_err(earlier.and(waited));
    }
}

/// Lets cudarc read `$type`, whose `inner` is passed to kernels as a `$cudarc`.
macro_rules! readable {
    ($type:ty $(, $cudarc:ty)?) => {
        impl<T> $type {
            /// The number of elements.
            pub fn len(&self) -> usize {
                self.inner.len()
            }

            /// Whether there are none.
            pub fn is_empty(&self) -> bool {
                self.inner.is_empty()
            }
        }

        impl<T> DeviceSlice<T> for $type {
            fn len(&self) -> usize {
                self.inner.len()
            }

            fn stream(&self) -> &Arc<CudaStream> {
                &self.block.stream
            }
        }

        impl<T> DevicePtr<T> for $type {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
                let (ptr, guard) = self.inner.device_ptr(stream);
                (ptr, self.block.note(stream, guard))
            }
        }

        $(
            // SAFETY: cudarc's own type pushes the argument.
            unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b $type> for LaunchArgs<'a> {
                #[inline]
                fn arg(&mut self, arg: &'b $type) -> &mut Self {
                    arg.block.note_launch();
                    let inner: &'b $cudarc = &arg.inner;
                    self.arg(inner)
                }
            }
        )?
    };
}

/// Lets cudarc write `$type`, whose `inner` is passed to kernels as a `$cudarc`.
macro_rules! writable {
    ($type:ty, $cudarc:ty) => {
        impl<T> DevicePtrMut<T> for $type {
            fn device_ptr_mut<'a>(
                &'a mut self,
                stream: &'a CudaStream,
            ) -> (CUdeviceptr, SyncOnDrop<'a>) {
                let (ptr, guard) = self.inner.device_ptr_mut(stream);
                (ptr, self.block.note(stream, guard))
            }
        }

        // SAFETY: cudarc's own type pushes the argument.
        unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut $type> for LaunchArgs<'a> {
            #[inline]
            fn arg(&mut self, arg: &'b mut $type) -> &mut Self {
                arg.block.note_launch();
                let inner: &'b mut $cudarc = &mut arg.inner;
                self.arg(inner)
            }
        }
    };
}

readable!(PooledSlice<T>, CudaSlice<T>);
readable!(PooledView<'_, T>, CudaView<'_, T>);
readable!(PooledViewMut<'_, T>);
writable!(PooledSlice<T>, CudaSlice<T>);
writable!(PooledViewMut<'_, T>, CudaViewMut<'_, T>);
