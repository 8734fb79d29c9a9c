//! What C passes and gets back: sizes, enums, structs of any version, handles and statuses.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null_mut};

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use streampool_capi::status::*;

pub type Status = streampool_status_t;

/// Says whether a call succeeded. It must have, unless it failed in one of the `allowed` ways.
#[track_caller]
pub fn succeeds(status: Status, allowed: &[Status]) -> bool {
    // SAFETY: the text is this thread's, and ends with a zero.
    let message = unsafe { CStr::from_ptr(streampool_last_error()) }.to_str().unwrap();
    let success = status == STREAMPOOL_SUCCESS;
    assert!(success || allowed.contains(&status) && !message.is_empty(), "{status:?}: {message}");
    success
}

#[track_caller]
pub fn ok(status: Status) {
    succeeds(status, &[]);
}

/// As [`succeeds`], but a call with `mistakes` must fail for one of them.
#[track_caller]
pub fn judge(status: Status, mistakes: &[Option<Status>], allowed: &[Status]) -> bool {
    let mistakes: Vec<_> = mistakes.iter().flatten().copied().collect();
    let success = succeeds(status, &[&mistakes, allowed].concat());
    assert!(!success || mistakes.is_empty(), "it succeeded in spite of {mistakes:?}");
    success
}

pub fn invalid_unless(valid: bool) -> Option<Status> {
    (!valid).then_some(STREAMPOOL_INVALID_ARGUMENT)
}

/// A handle, which is live for as long as this is.
pub struct Handle<T>(NonNull<T>, Option<Destroy<T>>);

type Destroy<T> = unsafe extern "C" fn(*mut T) -> Status;

impl<T> Handle<T> {
    /// Runs a call that gives a handle, or null if it says that it failed.
    pub fn try_new(
        destroy: Option<Destroy<T>>,
        call: impl FnOnce(Option<&mut *mut T>) -> bool,
    ) -> Option<Self> {
        let mut handle = std::ptr::dangling_mut();
        assert_eq!(call(Some(&mut handle)), !handle.is_null());
        NonNull::new(handle).map(|handle| Self(handle, destroy))
    }

    pub fn new(destroy: Destroy<T>, call: impl FnOnce(Option<&mut *mut T>) -> Status) -> Self {
        Self::try_new(Some(destroy), |handle| succeeds(call(handle), &[])).unwrap()
    }

    pub fn get(&self) -> Option<&T> {
        // SAFETY: only the drop destroys it.
        Some(unsafe { self.0.as_ref() })
    }

    pub fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: it is this handle's function, and the handle is not used again.
        self.1.inspect(|destroy| ok(unsafe { destroy(self.raw()) }));
    }
}

/// What a call that cannot fail writes to its output.
pub fn pointer_from<T>(call: impl FnOnce(Option<&mut *mut T>) -> Status) -> *mut T {
    let mut pointer = null_mut();
    ok(call(Some(&mut pointer)));
    pointer
}

/// A C enum with any number in it.
pub fn any_enum<T>(number: i8) -> MaybeUninit<T> {
    const { assert!(size_of::<T>() == size_of::<i32>()) };
    // SAFETY: the sizes are equal, and `MaybeUninit` takes any bytes.
    unsafe { std::mem::transmute_copy(&i32::from(number)) }
}

/// Real memory is touched, so a size is small or else more than any machine has.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Size {
    Bytes(u16),
    Mib(u8),
    Huge(u8, u8),
}

impl Size {
    pub fn get(self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.into(),
            Self::Mib(mib) => (mib as usize % 8) << 20,
            Self::Huge(shift, less) => (usize::MAX >> (shift % 14)) - less as usize,
        }
    }
}

/// The `struct_size` that a caller sets, and what it has past our fields.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Version {
    Ours,
    /// It lacks this many words.
    Older(u8),
    Newer {
        words: u8,
        set: bool,
    },
    Unset(u16),
}

/// A caller's struct, in an allocation of just the size that it claims.
pub struct Struct<T> {
    words: Vec<MaybeUninit<usize>>,
    /// Why a call that writes it must fail.
    pub bad_size: Option<Status>,
    /// Why a call that reads it must fail.
    pub bad_input: Option<Status>,
    _type: std::marker::PhantomData<T>,
}

impl<T> Struct<T> {
    const WORDS: usize = size_of::<T>() / size_of::<usize>();

    pub fn input(version: Version, value: T) -> Self {
        let mut this = Self::output(version);
        let known = this.words.len().min(Self::WORDS) - 1;
        let fields = (&raw const value).cast::<MaybeUninit<usize>>();
        // SAFETY: both have that many words after the size.
        unsafe { this.words.as_mut_ptr().add(1).copy_from(fields.add(1), known) };
        this
    }

    pub fn output(version: Version) -> Self {
        let (words, filler) = match version {
            Version::Ours | Version::Unset(_) => (Self::WORDS, 0),
            Version::Older(lacking) => (Self::WORDS - lacking as usize % Self::WORDS, 0),
            Version::Newer { words, set } => (Self::WORDS + 1 + words as usize, set.into()),
        };
        let mut words = vec![MaybeUninit::new(filler); words];
        let size = match version {
            Version::Unset(0) => 0,
            Version::Unset(size @ ..4097) => size as usize | 1,
            Version::Unset(size) => size.into(),
            _ => size_of_val(&*words),
        };
        words[0].write(size);
        let bad_size = invalid_unless(size == size_of_val(&*words));
        let bad_input = bad_size.or((filler != 0).then_some(STREAMPOOL_UNSUPPORTED));
        Self { words, bad_size, bad_input, _type: Default::default() }
    }

    pub fn ptr(&mut self) -> *mut T {
        self.words.as_mut_ptr().cast()
    }

    pub fn has_fields(&self) -> bool {
        self.words.len() > 1
    }

    pub fn is_whole(&self) -> bool {
        self.words.len() >= Self::WORDS
    }

    /// Its fields, with zeros for those that it lacks.
    pub fn get(&self) -> T {
        let mut whole = self.words.clone();
        whole.resize(Self::WORDS, MaybeUninit::new(0));
        // SAFETY: it is large enough, and zeros are valid in each of the interface's structs.
        unsafe { whole.as_ptr().cast::<T>().read() }
    }
}
