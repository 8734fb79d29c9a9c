//! A subclass of CuPy's `BaseMemory` that owns a block of the pool.

use std::ffi::{c_int, c_void};

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::PyType;
use streampool::DevicePtr;

use super::cython::BaseMemory;
use super::{Gpu, Stream};
use crate::plugin::Block;

pub enum Owner {
    /// The block's stream is CuPy's own, and any thread can name it. Most are such.
    Stream(&'static Gpu, DevicePtr, Stream),
    Block(Block),
}

/// As with a [`Block`], the garbage collector does not look inside it.
#[repr(C)]
struct Memory {
    base: BaseMemory,
    owner: Owner,
}

pub struct MemoryClass(Py<PyType>);

impl MemoryClass {
    /// # Safety
    ///
    /// `base` is laid out as [`BaseMemory`].
    pub unsafe fn new(py: Python<'_>, base: &Py<PyType>) -> PyResult<Self> {
        let dealloc = ffi::PyType_Slot { slot: ffi::Py_tp_dealloc, pfunc: dealloc as *mut c_void };
        let copy = ffi::PyMethodDef {
            ml_name: c"__copy__".as_ptr(),
            ml_meth: ffi::PyMethodDefPointer { PyCFunction: itself },
            ml_flags: ffi::METH_NOARGS,
            ml_doc: std::ptr::null(),
        };
        let methods = Box::into_raw(Box::new([copy, ffi::PyMethodDef::zeroed()]));
        let methods = ffi::PyType_Slot { slot: ffi::Py_tp_methods, pfunc: methods.cast() };
        let mut slots = [dealloc, methods, ffi::PyType_Slot::default()];
        let mut spec = ffi::PyType_Spec {
            name: c"streampool._native.CuPyMemory".as_ptr(),
            basicsize: size_of::<Memory>() as c_int,
            itemsize: 0,
            flags: ffi::Py_TPFLAGS_DISALLOW_INSTANTIATION as _,
            slots: slots.as_mut_ptr(),
        };
        // SAFETY: the name and the methods are never freed, and the rest is copied.
        let class = unsafe {
            Bound::from_owned_ptr_or_err(
                py,
                ffi::PyType_FromSpecWithBases(&mut spec, base.as_ptr()),
            )
        };
        Ok(Self(class?.cast_into::<PyType>()?.unbind()))
    }

    #[inline]
    pub fn make<'py>(
        &self,
        py: Python<'py>,
        owner: Owner,
        size: usize,
        device: c_int,
    ) -> PyResult<Bound<'py, PyAny>> {
        let ptr = match &owner {
            Owner::Stream(_, ptr, _) => ptr.addr(),
            Owner::Block(block) => block.ptr(),
        };
        // SAFETY: the class is ours, and nobody else has the object yet.
        unsafe {
            let memory = ffi::PyType_GenericAlloc(self.0.as_ptr().cast(), 0).cast::<Memory>();
            if memory.is_null() {
                owner.free(py);
            } else {
                ((*memory).base.ptr, (*memory).base.size, (*memory).base.device) =
                    (ptr, size, device);
                (&raw mut (*memory).owner).write(owner);
            }
            Bound::from_owned_ptr_or_err(py, memory.cast())
        }
    }
}

impl Owner {
    #[inline]
    fn free(self, py: Python<'_>) {
        match self {
            Self::Stream(gpu, ptr, stream) if gpu.try_free(py, ptr, &stream) => {
                stream.1.drop_ref(py)
            }
            // PyO3 must be told of the GIL before a block gives up its references.
            Self::Stream(gpu, ptr, stream) => {
                _ = Python::try_attach(|py| drop(gpu.block_at(py, ptr, stream)))
            }
            Self::Block(block) => _ = Python::try_attach(|_| drop(block)),
        }
    }
}

/// A copy shows the same memory, and must keep it too.
unsafe extern "C" fn itself(object: *mut PyObject, _: *mut PyObject) -> *mut PyObject {
    // SAFETY: Python calls it with the GIL, on a live object.
    unsafe { ffi::Py_NewRef(object) }
}

unsafe extern "C" fn dealloc(object: *mut PyObject) {
    // SAFETY: Python has the GIL, and is done with the object, which only `make` can have made. The
    // base class has nothing to release.
    unsafe {
        let (class, owner) =
            (ffi::Py_TYPE(object), (&raw const (*object.cast::<Memory>()).owner).read());
        ffi::PyObject_Free(object.cast());
        ffi::Py_DECREF(class.cast());
        owner.free(Python::assume_attached());
    }
}
