//! Checked access to what C passes: pointers, strings, enums and structs that can grow.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;

use crate::status::{Failure, Outcome, STREAMPOOL_UNSUPPORTED};

/// Unwraps arguments that must not be null, in place.
macro_rules! need {
    ($($name:ident),+) => {
        $(let Some($name) = $name else {
            return Err($crate::status::Failure::null(stringify!($name)));
        };)+
    };
}
pub(crate) use need;

/// Clears an output, so that it is null if the call fails.
#[inline]
pub(crate) fn cleared<T>(output: Option<&mut *mut T>) -> Option<&mut *mut T> {
    output.map(|output| {
        *output = std::ptr::null_mut();
        output
    })
}

/// A handle that the caller destroys.
pub(crate) fn give<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// A handle that lasts as long as the process.
pub(crate) fn lend<T>(value: &T) -> *mut T {
    std::ptr::from_ref(value).cast_mut()
}

/// Takes back a handle that came from [`give`].
pub(crate) unsafe fn take<T>(handle: *mut T, name: &str) -> Outcome<Box<T>> {
    // SAFETY: the caller's promise.
    (!handle.is_null()).then(|| unsafe { Box::from_raw(handle) }).ok_or_else(|| Failure::null(name))
}

pub(crate) unsafe fn text<'a>(string: *const c_char, name: &str) -> Outcome<Cow<'a, str>> {
    if string.is_null() {
        return Err(Failure::null(name));
    }
    // SAFETY: the caller passes a C string.
    Ok(unsafe { CStr::from_ptr(string) }.to_string_lossy())
}

/// The number in a C enum, which may be none of its names.
pub(crate) fn code<T>(value: &MaybeUninit<T>) -> c_int {
    const { assert!(size_of::<T>() == size_of::<c_int>()) };
    // SAFETY: C passed an integer of this size.
    unsafe { value.as_ptr().cast::<c_int>().read() }
}

/// What a C enum means, given the meanings of its numbers from 0 up.
pub(crate) fn choose<T, U: Copy>(value: &MaybeUninit<T>, all: &[U], name: &str) -> Outcome<U> {
    let code = code(value);
    let found = usize::try_from(code).ok().and_then(|index| all.get(index));
    found.copied().ok_or_else(|| Failure::invalid(format_args!("{code} is no value of `{name}`")))
}

/// No struct will grow past this, so a larger `struct_size` was never set.
const LARGEST_STRUCT: usize = 4096;

/// The `struct_size` at the start of a caller's struct.
pub(crate) unsafe fn size_at<T>(theirs: *const T, name: &str) -> Outcome<usize> {
    // SAFETY: the caller's struct starts with its size.
    let size = *unsafe { theirs.cast::<usize>().as_ref() }.ok_or_else(|| Failure::null(name))?;
    if size == 0 || size > LARGEST_STRUCT || !size.is_multiple_of(size_of::<usize>()) {
        let message = format_args!("`{name}->struct_size` is {size}; set it to the struct's size");
        return Err(Failure::invalid(message));
    }
    Ok(size)
}

/// Reads a struct of any version; new fields start past the old size, never in its padding.
/// `T` starts with `struct_size`, and all zeros is its default.
pub(crate) unsafe fn read_struct<T>(theirs: *const T, name: &str) -> Outcome<T> {
    // SAFETY: the caller's struct has as many bytes as it says, and zeros are a valid `T`.
    unsafe {
        let size = size_at(theirs, name)?;
        let known = size.min(size_of::<T>());
        let newer = std::slice::from_raw_parts(theirs.cast::<u8>().add(known), size - known);
        if newer.iter().any(|&byte| byte != 0) {
            let message = format_args!("`{name}` sets a field that this version does not have");
            return Err(Failure::new(STREAMPOOL_UNSUPPORTED, message));
        }
        let mut ours = MaybeUninit::<T>::zeroed();
        ours.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(theirs.cast(), known);
        Ok(ours.assume_init())
    }
}

/// As [`read_struct`], where null means the defaults.
pub(crate) unsafe fn read_options<T>(theirs: *const T) -> Outcome<T> {
    // SAFETY: the caller's promises, by which zeros are a valid `T`.
    unsafe {
        if theirs.is_null() { Ok(std::mem::zeroed()) } else { read_struct(theirs, "options") }
    }
}

/// Fills a struct of any version, but for the `struct_size` that `T` starts with.
pub(crate) unsafe fn write_struct<T>(theirs: *mut T, name: &str, ours: T) -> Outcome {
    // SAFETY: the caller's struct has as many bytes as it says.
    unsafe {
        let size = size_at(theirs, name)?;
        let bytes = theirs.cast::<u8>();
        bytes.write_bytes(0, size);
        bytes.copy_from_nonoverlapping((&raw const ours).cast(), size.min(size_of::<T>()));
        theirs.cast::<usize>().write(size);
    }
    Ok(())
}
