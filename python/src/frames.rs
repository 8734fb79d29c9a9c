//! Reads the calling thread's Python frames with no need for the GIL.
//!
//! PyTorch allocates with the GIL released, and perhaps with locks of its own held, so taking the
//! GIL could deadlock, and would wait for every other Python thread. But only its own thread changes
//! a stack of frames, and they keep their code objects alive, whose names and tables never change.
//! `faulthandler` relies on the same. No API gives them, so this goes by each release's layout.

use std::ffi::c_int;
use std::slice;

use pyo3::ffi;

/// Offsets in bytes, from CPython's headers for 64-bit builds.
#[derive(Clone, Copy)]
pub struct Layout {
    /// The one or two pointers that lead from a thread's state to its innermost frame.
    innermost: (usize, Option<usize>),
    // In a frame.
    caller: usize,
    code: usize,
    instruction: usize,
    owner: Option<usize>,
    // In a code object. With no `bytecode`, a frame has its instruction's index and not its address.
    bytecode: Option<usize>,
    file: usize,
    line_table: usize,
    first_line: usize,
    /// Where the characters start in a string of ASCII, and in another.
    characters: (usize, usize),
}

const V3_10: Layout = Layout {
    innermost: (24, None),
    caller: 24,
    code: 32,
    instruction: 96,
    owner: None,
    bytecode: None,
    file: 104,
    line_table: 120,
    first_line: 40,
    characters: (48, 72),
};
const V3_11: Layout = Layout {
    innermost: (56, Some(8)),
    caller: 48,
    instruction: 56,
    bytecode: Some(184),
    file: 112,
    line_table: 136,
    first_line: 72,
    ..V3_10
};
const V3_12: Layout = Layout {
    innermost: (56, Some(0)),
    caller: 8,
    code: 0,
    owner: Some(70),
    bytecode: Some(192),
    first_line: 68,
    characters: (40, 56),
    ..V3_11
};
const V3_13: Layout = Layout { innermost: (72, None), bytecode: Some(200), ..V3_12 };
const V3_14: Layout = Layout { owner: Some(74), bytecode: Some(208), ..V3_13 };

/// From this owner on, a frame is the interpreter's own, and runs no code of the program's.
const OWNED_BY_INTERPRETER: u8 = 3;
/// The low bits of a frame's reference to its code are flags.
const REFERENCE_FLAGS: usize = 3;
// The same in every release: the length of a `str` or of `bytes`, the flags of one, and the
// contents of the other.
const LENGTH: usize = 16;
const STRING_FLAGS: usize = 32;
const BYTES: usize = 32;
const COMPACT: u32 = 1 << 5;
const ASCII: u32 = 1 << 6;

type Addr2Line = unsafe extern "C" fn(usize, c_int) -> c_int;

pub struct Reader {
    layout: Layout,
    line_at: Addr2Line,
}

unsafe fn read<T: Copy>(address: usize) -> T {
    // SAFETY: the caller names a field of a live object.
    unsafe { std::ptr::with_exposed_provenance::<T>(address).read() }
}

impl Reader {
    /// The reader for Python 3.`minor`, if its layout is known.
    ///
    /// # Safety
    ///
    /// That is the running interpreter, and it is an ordinary build of CPython.
    pub unsafe fn new(minor: u8) -> Option<Self> {
        let layout = match minor {
            10 => V3_10,
            11 => V3_11,
            12 => V3_12,
            13 => V3_13,
            14 | 15 => V3_14,
            _ => return None,
        };
        // SAFETY: those releases have it with this type. It is not in the stable ABI, so it is not linked.
        let line_at = unsafe {
            let found = libc::dlsym(libc::RTLD_DEFAULT, c"PyCode_Addr2Line".as_ptr());
            std::mem::transmute::<*mut libc::c_void, Option<Addr2Line>>(found)
        };
        Some(Self { layout, line_at: line_at? })
    }

    /// The calling thread's frames, innermost first.
    ///
    /// # Safety
    ///
    /// While they are in use, the interpreter does not end and this thread runs no Python.
    #[inline]
    pub unsafe fn frames(&self) -> impl Iterator<Item = Frame<'_>> {
        let Layout { innermost: (first, second), caller, code, owner, .. } = self.layout;
        // SAFETY: it is a field of this thread's state, or of one of its frames.
        let follow = |from, offset| if from == 0 { 0 } else { unsafe { read(from + offset) } };
        // SAFETY: the call needs no GIL.
        let thread = unsafe { ffi::PyGILState_GetThisThreadState() }.expose_provenance();
        let mut next = follow(thread, first);
        next = second.map_or(next, |offset| follow(next, offset));
        std::iter::from_fn(move || {
            while next != 0 {
                let address = next;
                next = follow(address, caller);
                // SAFETY: as above.
                let owner = owner.map_or(0, |offset| unsafe { read::<u8>(address + offset) });
                let code = if owner < OWNED_BY_INTERPRETER { follow(address, code) } else { 0 };
                if code != 0 {
                    return Some(Frame { reader: self, address, code: code & !REFERENCE_FLAGS });
                }
            }
            None
        })
    }
}

#[derive(Clone, Copy)]
pub struct Frame<'a> {
    reader: &'a Reader,
    address: usize,
    code: usize,
}

/// A string as Python stores it.
#[derive(Clone, Copy)]
pub struct Text<'a> {
    pub bytes: &'a [u8],
    /// The bytes in each character.
    width: usize,
}

impl Text<'_> {
    pub fn decode(self) -> String {
        let point = |bytes: &[u8]| bytes.iter().rfold(0, |high, &byte| high << 8 | u32::from(byte));
        let characters = self.bytes.chunks(self.width).map(|bytes| char::from_u32(point(bytes)));
        characters.map(|it| it.unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
    }
}

impl<'a> Frame<'a> {
    /// The address of its file's name, which the functions of one module share.
    #[inline]
    pub fn file_id(self) -> usize {
        // SAFETY: the frame keeps its code alive.
        unsafe { read(self.code + self.reader.layout.file) }
    }

    /// The name of its file, unless that is of a subclass of `str`.
    #[inline]
    pub fn file(self) -> Option<Text<'a>> {
        let (string, (ascii, other)) = (self.file_id(), self.reader.layout.characters);
        // SAFETY: the frame keeps its code alive, and that its file's name.
        unsafe {
            let (flags, len) = (read::<u32>(string + STRING_FLAGS), read::<usize>(string + LENGTH));
            let start = string + if flags & ASCII == 0 { other } else { ascii };
            let (start, width) =
                (std::ptr::with_exposed_provenance(start), flags as usize >> 2 & 7);
            (flags & COMPACT != 0)
                .then(|| Text { bytes: slice::from_raw_parts(start, len * width), width })
        }
    }

    /// All that its line depends on: its code's table and first line, and its instruction's offset.
    #[inline]
    pub fn position(self) -> (&'a [u8], c_int, c_int) {
        let Layout { instruction, bytecode, line_table, first_line, .. } = self.reader.layout;
        // SAFETY: the frame keeps its code alive, and that its table.
        unsafe {
            let table = read::<usize>(self.code + line_table);
            let start = std::ptr::with_exposed_provenance(table + BYTES);
            let offset = match bytecode {
                Some(at) => {
                    read::<usize>(self.address + instruction).wrapping_sub(self.code + at) as c_int
                }
                None => read::<c_int>(self.address + instruction) * 2,
            };
            (
                slice::from_raw_parts(start, read(table + LENGTH)),
                read(self.code + first_line),
                offset,
            )
        }
    }

    /// Its line's number. That takes a search of the table.
    pub fn line(self) -> c_int {
        // SAFETY: the code is alive, and the call only reads it.
        unsafe { (self.reader.line_at)(self.code, self.position().2) }
    }
}
