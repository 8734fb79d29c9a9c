//! Lending memory through DLPack, as one dimension of bytes.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use streampool::backend::RawQueue;
use streampool::{MemoryKind, On};

use crate::gil::{call, on_python_thread};
use crate::memory::Memory;
use crate::storage::Storage;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const ROCM: i32 = 10;
const ROCM_HOST: i32 = 11;
const CUDA_MANAGED: i32 = 13;

/// The consumer's arguments to `__dlpack__`.
pub struct Wanted {
    pub stream: Option<isize>,
    pub versioned: bool,
    pub device: Option<(i32, i32)>,
    pub copy: Option<bool>,
}

pub fn device(memory: &Memory) -> PyResult<(i32, i32)> {
    let ordinal = memory.device.ordinal() as i32;
    match (memory.device.platform().name(), memory.kind) {
        ("host", _) => Ok((CPU, 0)),
        ("cuda", MemoryKind::Host) => Ok((CUDA_HOST, 0)),
        ("cuda", MemoryKind::Shared) => Ok((CUDA_MANAGED, ordinal)),
        ("cuda", _) => Ok((CUDA, ordinal)),
        ("hip", MemoryKind::Host) => Ok((ROCM_HOST, 0)),
        ("hip", _) => Ok((ROCM, ordinal)),
        (other, _) => Err(PyBufferError::new_err(format!("DLPack cannot name {other}'s memory"))),
    }
}

/// Who must wait for the work that is already on the memory's queue.
enum Waiter {
    Nobody,
    Host,
    Stream(RawQueue),
}

fn waiter(device_type: i32, stream: Option<isize>) -> PyResult<Waiter> {
    match (device_type, stream) {
        (CPU | CUDA_HOST | CUDA_MANAGED | ROCM_HOST, None) => Ok(Waiter::Host),
        (CPU, Some(_)) => Err(PyValueError::new_err("the host has no streams: pass stream=None")),
        (_, Some(-1)) => Ok(Waiter::Nobody),
        (_, None) | (ROCM | ROCM_HOST, Some(0)) => Ok(Waiter::Stream(RawQueue(0))),
        // CUDA's handles for its default streams are DLPack's numbers for them.
        (CUDA | CUDA_HOST | CUDA_MANAGED, Some(raw @ 1..)) | (_, Some(raw @ 3..)) => {
            Ok(Waiter::Stream(RawQueue(raw as usize)))
        }
        (_, Some(raw)) => Err(PyValueError::new_err(format!("DLPack forbids stream={raw} here"))),
    }
}

pub fn export<'py>(
    py: Python<'py>,
    memory: &Memory,
    wanted: Wanted,
) -> PyResult<Bound<'py, PyAny>> {
    let own = device(memory)?;
    let device = wanted.device.unwrap_or(own);
    let on_host = device == (CPU, 0) && memory.kind != MemoryKind::Device;
    if wanted.copy == Some(true) || (device != own && !on_host) {
        return Err(PyBufferError::new_err("it is lent only where it is, with no copy"));
    }
    let waiter = waiter(device.0, wanted.stream)?;
    let storage = memory.storage(py)?;
    let (storage, size) = call(py, move || {
        let mut state = storage.lock()?;
        let (queue, size) = (state.lend()?, state.note_array(memory.size()));
        drop(state);
        match (queue, waiter) {
            (None, _) | (_, Waiter::Nobody) => {}
            (Some(kept), Waiter::Host) => kept.queue.record()?.synchronize()?,
            (Some(kept), Waiter::Stream(raw)) if raw == kept.queue.raw() => {}
            (Some(kept), Waiter::Stream(raw)) => {
                // SAFETY: by the protocol, this is the consumer's live stream on that device.
                unsafe { On::bare(&memory.device, raw) }.wait(&kept.queue.record()?)?;
            }
        }
        Ok((storage, size))
    })?;
    let tensor = Tensor {
        data: if *size == 0 { null_mut() } else { memory.ptr.as_ptr() },
        device: [device.0, device.1],
        dimensions: 1,
        data_type: UNSIGNED_BYTE,
        shape: null_mut(),
        strides: null_mut(),
        byte_offset: 0,
    };
    match wanted.versioned {
        true => capsule::<Versioned>(py, tensor, size, storage),
        false => capsule::<Unversioned>(py, tensor, size, storage),
    }
}

#[repr(C)]
struct DataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

const UNSIGNED_BYTE: DataType = DataType { code: 1, bits: 8, lanes: 1 };

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    dimensions: i32,
    data_type: DataType,
    shape: *mut i64,
    strides: *mut i64,
    byte_offset: u64,
}

/// `DLManagedTensor`.
#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
    flags: u64,
    tensor: Tensor,
}

trait Managed: Sized {
    /// The capsule's name, until a consumer takes the tensor.
    const NAME: &CStr;
    fn new(tensor: Tensor) -> Self;
    fn tensor(&mut self) -> &mut Tensor;
}

impl Managed for Unversioned {
    const NAME: &CStr = c"dltensor";

    fn new(tensor: Tensor) -> Self {
        Self { tensor, context: null_mut(), deleter: delete }
    }

    fn tensor(&mut self) -> &mut Tensor {
        &mut self.tensor
    }
}

impl Managed for Versioned {
    const NAME: &CStr = c"dltensor_versioned";

    fn new(tensor: Tensor) -> Self {
        Self { version: [1, 0], context: null_mut(), deleter: delete, flags: 0, tensor }
    }

    fn tensor(&mut self) -> &mut Tensor {
        &mut self.tensor
    }
}

#[repr(C)]
struct Loan<M> {
    managed: M,
    shape: i64,
    stride: i64,
    storage: Arc<Storage>,
    _size: Arc<usize>,
}

/// Runs on any thread, with the GIL or without, and even after the interpreter has gone.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: it is the first field of a box from `capsule`, and has one owner, who calls this once.
    let loan = unsafe { Box::from_raw(managed.cast::<Loan<M>>()) };
    if let Some(last) = Arc::into_inner(loan.storage) {
        // If the closure does not run, it is dropped here, and the storage with it.
        on_python_thread(move |py| py.detach(move || drop(last)));
    }
}

unsafe extern "C" fn delete_unless_taken<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python calls this with the GIL, and a capsule that keeps its name owns its loan.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) == 1 {
            delete::<M>(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast());
        }
    }
}

fn capsule<M: Managed>(
    py: Python<'_>,
    tensor: Tensor,
    size: Arc<usize>,
    storage: Arc<Storage>,
) -> PyResult<Bound<'_, PyAny>> {
    let loan =
        Loan { managed: M::new(tensor), shape: *size as i64, stride: 1, storage, _size: size };
    let loan = Box::into_raw(Box::new(loan));
    // SAFETY: the box is ours until the capsule has it, and does not move.
    unsafe {
        let tensor = (*loan).managed.tensor();
        (tensor.shape, tensor.strides) = (&raw mut (*loan).shape, &raw mut (*loan).stride);
        let made =
            ffi::PyCapsule_New(loan.cast(), M::NAME.as_ptr(), Some(delete_unless_taken::<M>));
        Bound::from_owned_ptr_or_err(py, made).inspect_err(|_| delete::<M>(loan.cast()))
    }
}
