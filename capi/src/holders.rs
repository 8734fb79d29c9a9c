//! Who holds the memory.

use std::ffi::{CString, c_char};

use streampool::Holders;
use streampool::internal::holder_rows;

use crate::args::{cleared, give, need, take, write_struct};
use crate::pool::streampool_pool_t;
use crate::status::{Failure, boundary, streampool_status_t};

/// Who held the memory at one moment. The caller destroys it.
pub struct streampool_holders_t {
    holders: Holders,
    text: CString,
    rows: Vec<(CString, CString, usize)>,
}

fn answer(holders: Holders) -> *mut streampool_holders_t {
    let c_string = |text: &str| CString::new(text.replace('\0', "\\0")).expect("it has no zero");
    let rows = holder_rows(&holders).into_iter();
    let rows = rows.map(|(group, name, size)| (c_string(group), c_string(name), size)).collect();
    give(streampool_holders_t { text: c_string(&holders.to_string()), rows, holders })
}

/// Finds who holds a pool's memory: by source line, library, tag and graph pool, and on the rest of
/// the device. Native callers have lines only with the setting `stacks=true`.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_pool_holders(
    pool: Option<&streampool_pool_t>,
    holders: Option<&mut *mut streampool_holders_t>,
) -> streampool_status_t {
    boundary(|| {
        let holders = cleared(holders);
        need!(pool, holders);
        *holders = answer(pool.pool.holders());
        Ok(())
    })
}

/// The same for all this process's pools, on all devices. Host memory is left out.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_process_holders(
    holders: Option<&mut *mut streampool_holders_t>,
) -> streampool_status_t {
    boundary(|| {
        need!(holders);
        *holders = answer(streampool::holders());
        Ok(())
    })
}

/// Finds what has grown between two answers, and by how much.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_holders_since(
    holders: Option<&streampool_holders_t>,
    earlier: Option<&streampool_holders_t>,
    growth: Option<&mut *mut streampool_holders_t>,
) -> streampool_status_t {
    boundary(|| {
        let growth = cleared(growth);
        need!(holders, earlier, growth);
        *growth = answer(holders.holders.since(&earlier.holders));
        Ok(())
    })
}

/// Gets an answer as text for people, which is valid until the answer is destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_holders_text(
    holders: Option<&streampool_holders_t>,
    text: Option<&mut *const c_char>,
) -> streampool_status_t {
    boundary(|| {
        need!(holders, text);
        *text = holders.text.as_ptr();
        Ok(())
    })
}

/// One figure of an answer. Its strings are valid until the answer is destroyed.
#[repr(C)]
pub struct streampool_holder_t {
    /// The size of this struct, which the caller sets.
    pub struct_size: usize,
    /// "line", "library", "tag" or "graph_pool", each with its largest holder first. Then come the
    /// totals: "used", "unattributed" and "other_pools", and where the driver can tell,
    /// "elsewhere", "outside_pools" and "other_processes". Later versions may add groups.
    pub group: *const c_char,
    /// Such as "train.py:12". It is empty for a total.
    pub name: *const c_char,
    /// In bytes.
    pub size: usize,
}

/// Counts an answer's figures.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_holders_count(
    holders: Option<&streampool_holders_t>,
    count: Option<&mut usize>,
) -> streampool_status_t {
    boundary(|| {
        need!(holders, count);
        *count = holders.rows.len();
        Ok(())
    })
}

/// Gets one of an answer's figures.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_holders_get(
    holders: Option<&streampool_holders_t>,
    index: usize,
    holder: *mut streampool_holder_t,
) -> streampool_status_t {
    boundary(|| {
        need!(holders);
        // SAFETY: the caller passes such a struct.
        unsafe { crate::args::size_at(holder, "holder") }?;
        let past = || Failure::invalid(format_args!("{index} is past the answer's last figure"));
        let (group, name, size) = holders.rows.get(index).ok_or_else(past)?;
        let (group, name, size) = (group.as_ptr(), name.as_ptr(), *size);
        // SAFETY: as above.
        unsafe {
            write_struct(
                holder,
                "holder",
                streampool_holder_t { struct_size: 0, group, name, size },
            )
        }
    })
}

/// Destroys an answer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_holders_destroy(
    holders: *mut streampool_holders_t,
) -> streampool_status_t {
    // SAFETY: the caller has it from one of the calls above.
    boundary(|| unsafe { take(holders, "holders") }.map(drop))
}
