//! CuPy's thread state and memory objects, reached as its own compiled code reaches them.
//!
//! Calling them through Python takes longer than all of an allocation from CuPy's own pool.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{NonNull, null_mut};

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple, PyType};

/// CuPy's `BaseMemory`.
#[repr(C)]
pub struct BaseMemory {
    head: PyObject,
    pub ptr: usize,
    pub size: usize,
    pub device: c_int,
}

#[repr(C)]
struct MemoryPointer {
    head: PyObject,
    methods: *const c_void,
    ptr: usize,
    device: c_int,
    memory: *mut PyObject,
}

/// How Cython passes an argument that has a default.
#[repr(C)]
struct Optional {
    count: c_int,
    device: c_int,
}

// The first argument of each function tells Cython to look for no override.
type Query = unsafe extern "C" fn(c_int) -> c_int;
type CurrentStream = unsafe extern "C" fn(c_int, *const Optional) -> *mut PyObject;

const QUERY: &CStr = c"int (int __pyx_skip_dispatch)";
const CURRENT_STREAM: &CStr = c"PyObject *(int __pyx_skip_dispatch, struct \
    __pyx_opt_args_4cupy_4cuda_6stream_get_current_stream *__pyx_optional_args)";

pub struct Cython {
    has_hooks: Query,
    current_device: Query,
    current_stream: CurrentStream,
    pub base_memory: Py<PyType>,
    pointer: Py<PyType>,
    new_pointer: ffi::newfunc,
    no_arguments: Py<PyTuple>,
}

/// The C function that a module exports under this name and signature.
fn exported(module: Bound<'_, PyAny>, name: &str, signature: &CStr) -> PyResult<NonNull<c_void>> {
    let capsule = module.getattr("__pyx_capi__")?.get_item(name)?;
    capsule.cast::<PyCapsule>()?.pointer_checked(Some(signature))
}

/// The fields of `object`, if its class is as large as `T`.
fn fields<'a, T>(object: &'a Bound<'_, PyAny>) -> PyResult<Option<&'a T>> {
    let size: usize = object.get_type().getattr("__basicsize__")?.extract()?;
    // SAFETY: the object has that many bytes, and each `T` here is valid with any bits.
    Ok((size == size_of::<T>()).then(|| unsafe { &*object.as_ptr().cast() }))
}

impl Cython {
    /// Fails or gives `None` unless `cupy.cuda` has these functions and lays its objects out so.
    pub fn find(cuda: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let [base_memory, pointer] = ["BaseMemory", "MemoryPointer"]
            .map(|name| PyResult::Ok(cuda.getattr(name)?.cast_into::<PyType>()?));
        let (base_memory, pointer, memory) =
            (base_memory?, pointer?, cuda.call_method0("BaseMemory")?);
        for (field, value) in [("ptr", 11), ("size", 22), ("device_id", 33)] {
            memory.setattr(field, value)?;
        }
        let sample = pointer.call1((&memory, 4))?;
        let found = fields::<BaseMemory>(&memory)?.zip(fields::<MemoryPointer>(&sample)?);
        if found.is_none_or(|(base, it)| {
            (base.ptr, base.size, base.device, it.ptr, it.device) != (11, 22, 33, 15, 33)
                || it.memory != memory.as_ptr()
        }) {
            return Ok(None);
        }
        let has_hooks = exported(cuda.getattr("memory_hook")?, "_has_memory_hooks", QUERY)?;
        let device = exported(cuda.getattr("device")?, "get_device_id", QUERY)?;
        let stream = exported(cuda.getattr("stream")?, "get_current_stream", CURRENT_STREAM)?;
        // SAFETY: the signatures have been compared, and a class that was called has that slot.
        unsafe {
            let new = ffi::PyType_GetSlot(pointer.as_type_ptr(), ffi::Py_tp_new);
            Ok(Some(Self {
                has_hooks: std::mem::transmute::<NonNull<c_void>, Query>(has_hooks),
                current_device: std::mem::transmute::<NonNull<c_void>, Query>(device),
                current_stream: std::mem::transmute::<NonNull<c_void>, CurrentStream>(stream),
                new_pointer: std::mem::transmute::<*mut c_void, ffi::newfunc>(new),
                base_memory: base_memory.unbind(),
                pointer: pointer.unbind(),
                no_arguments: PyTuple::empty(cuda.py()).unbind(),
            }))
        }
    }

    #[inline]
    fn ask(py: Python<'_>, query: Query) -> PyResult<c_int> {
        // SAFETY: we have the GIL.
        let answer = unsafe { query(0) };
        if answer < 0 { Err(PyErr::fetch(py)) } else { Ok(answer) }
    }

    #[inline]
    pub fn has_hooks(&self, py: Python<'_>) -> PyResult<bool> {
        Self::ask(py, self.has_hooks).map(|answer| answer != 0)
    }

    #[inline]
    pub fn current_device(&self, py: Python<'_>) -> PyResult<c_int> {
        Self::ask(py, self.current_device)
    }

    #[inline]
    pub fn current_stream<'py>(
        &self,
        py: Python<'py>,
        device: c_int,
    ) -> PyResult<Bound<'py, PyAny>> {
        // SAFETY: we have the GIL, and it returns a new reference.
        unsafe {
            Bound::from_owned_ptr_or_err(
                py,
                (self.current_stream)(0, &Optional { count: 1, device }),
            )
        }
    }

    /// A `MemoryPointer` to the start of `memory`.
    ///
    /// # Safety
    ///
    /// `memory` is a `BaseMemory`.
    #[inline]
    pub unsafe fn pointer_to<'py>(&self, memory: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, class) = (memory.py(), self.pointer.as_ptr().cast());
        // SAFETY: the layouts have been checked, and nobody else has the new object.
        unsafe {
            let pointer = (self.new_pointer)(class, self.no_arguments.as_ptr(), null_mut());
            let pointer = Bound::from_owned_ptr_or_err(py, pointer)?;
            let (fields, base) =
                (pointer.as_ptr().cast::<MemoryPointer>(), memory.as_ptr().cast::<BaseMemory>());
            ((*fields).ptr, (*fields).device) = ((*base).ptr, (*base).device);
            ffi::Py_XDECREF(std::mem::replace(&mut (*fields).memory, memory.into_ptr()));
            Ok(pointer)
        }
    }
}
