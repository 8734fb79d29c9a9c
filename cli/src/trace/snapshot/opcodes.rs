//! Measures a pickle before it is loaded. The library builds all values before it applies a limit,
//! and a value of one byte takes over a hundred in memory.

/// An entry of a history has about six values of its own.
const MAX_VALUES: usize = 20_000_000;

pub(super) struct Census {
    pub dicts: usize,
    /// Whether the outermost value is a list.
    pub is_list: bool,
    /// Up to the end of the first pickle, which is all that Python reads.
    pub bytes: usize,
}

/// The opcodes and their arguments are those of Python's `pickletools`.
pub(super) fn census(pickle: &[u8]) -> Result<Census, String> {
    let (mut rest, mut values, mut dicts, mut first) = (pickle, 0, 0, None);
    let cut_short =
        || "the pickle is cut short, as when a job is killed while it writes".to_owned();
    loop {
        let at = pickle.len() - rest.len();
        let opcode = *rest.split_off_first().ok_or_else(cut_short)?;
        let line = || rest.iter().position(|&byte| byte == b'\n').map(|end| end + 1);
        let counted = |width: usize| {
            let bytes = rest.get(..width)?.iter().rev();
            bytes.fold(0, |count, &byte| count << 8 | usize::from(byte)).checked_add(width)
        };
        let (argument, is_value) = match opcode {
            b'.' => {
                return Ok(Census {
                    dicts,
                    is_list: matches!(first, Some(b']' | b'l')),
                    bytes: at + 1,
                });
            }
            // Frames, marks, the memo, and adding to containers.
            b'(' | b'0' | b'1' | b'a' | b'e' | b's' | b'u' | 0x90 | 0x94 => (Some(0), false),
            b'h' | b'q' | 0x80 => (Some(1), false),
            b'j' | b'r' => (Some(4), false),
            0x95 => (Some(8), false),
            b'g' | b'p' => (line(), false),
            // Containers, constants, numbers and strings.
            b'}' | b'd' | b']' | b'l' | b')' | b't' | 0x85..=0x87 | 0x8f | 0x91 => (Some(0), true),
            b'2' | b'N' | 0x88 | 0x89 => (Some(0), true),
            b'K' => (Some(1), true),
            b'M' => (Some(2), true),
            b'J' => (Some(4), true),
            b'G' => (Some(8), true),
            b'F' | b'I' | b'L' | b'S' | b'V' => (line(), true),
            b'C' | b'U' | 0x8a | 0x8c => (counted(1), true),
            b'B' | b'T' | b'X' => (counted(4), true),
            0x8d | 0x8e => (counted(8), true),
            b'c' | b'i' | b'P' | b'Q' | 0x82..=0x84 | 0x93 => {
                return Err(format!(
                    "the pickle names a Python class or function at byte {at}, which a memory \
                     snapshot never does; nothing was run"
                ));
            }
            _ => return Err(format!("the pickle is damaged, or is no snapshot, at byte {at}")),
        };
        rest = argument.and_then(|bytes| rest.get(bytes..)).ok_or_else(cut_short)?;
        first = first.or(is_value.then_some(opcode));
        dicts += usize::from(matches!(opcode, b'}' | b'd'));
        values += usize::from(is_value);
        if values > MAX_VALUES {
            return Err(format!("the pickle has more values than the limit of {MAX_VALUES}"));
        }
    }
}
