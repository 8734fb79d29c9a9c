//! Advice and prefetching, which apply to whole host pages of managed memory.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_uint};
use std::ops::Range;

use streampool_pool::backend::Hints;
use streampool_pool::{Destination, DevicePtr};

use super::contexts::current;
use super::pages::Location;
use super::slabs::Kind;
use super::state::*;
use super::streams::stream;

/// `CU_DEVICE_CPU` and `CU_DEVICE_INVALID`.
const HOST: c_int = -1;
const NOBODY: c_int = -2;

#[derive(Clone, Default)]
pub struct PageHints {
    read_mostly: bool,
    preferred: Option<c_int>,
    accessed_by: BTreeSet<c_int>,
    prefetched_to: Option<c_int>,
}

/// The numbers of the host pages that a range touches.
pub fn host_pages(addr: usize, len: usize) -> Range<usize> {
    // SAFETY: `sysconf` takes any name.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    addr / page..(addr + len).div_ceil(page)
}

fn managed_pages(addr: usize, len: usize) -> Outcome<Range<usize>> {
    current()?;
    let tables = tables();
    let managed = tables.slab_at(addr).filter(|(_, slab)| slab.kind == Kind::Managed);
    let inside = managed.is_some_and(|(base, slab)| (1..=slab.size - (addr - base)).contains(&len));
    require(inside, "not managed memory").map(|()| host_pages(addr, len))
}

fn change(pages: Range<usize>, change: impl Fn(&mut PageHints)) {
    let mut tables = tables();
    pages.for_each(|page| change(tables.hints.entry(page).or_default()));
}

fn processor(location: Location) -> Outcome<c_int> {
    let Some(device) = location.device()? else { return Ok(HOST) };
    require_or(!SWITCHES.no_migration, CUDA_ERROR_INVALID_DEVICE, "the device does not migrate")?;
    Ok(device as c_int)
}

api! {
    fn cuMemAdvise_v2(ptr: usize, len: usize, advice: c_uint, about: Location) {
        let pages = managed_pages(ptr, len)?;
        // In `CUmem_advise`, each advice is followed by its opposite.
        let set = advice % 2 == 1;
        match advice {
            1 | 2 => change(pages, |page| page.read_mostly = set),
            3 | 4 => {
                let preferred = set.then(|| processor(about)).transpose()?;
                change(pages, |page| page.preferred = preferred);
            }
            5 | 6 => {
                let who = processor(about)?;
                change(pages, |page| {
                    _ = if set {
                        page.accessed_by.insert(who)
                    } else {
                        page.accessed_by.remove(&who)
                    };
                });
            }
            _ => return Err(Failure::Finding("unknown advice")),
        }
    }

    fn cuMemPrefetchAsync_v2(ptr: usize, len: usize, to: Location, flags: c_uint, on: usize) {
        let (pages, stream, to) = (managed_pages(ptr, len)?, stream(on)?, processor(to)?);
        require(flags == 0, "flags must be 0")?;
        require_or(
            !SWITCHES.no_migration,
            CUDA_ERROR_INVALID_DEVICE,
            "the device does not migrate",
        )?;
        stream.admit_work()?;
        let destination = if to == HOST { Destination::Host } else { Destination::Device };
        driver(stream.device()).prefetch(stream.raw, DevicePtr::new(ptr), len, destination)?;
        change(pages, |page| page.prefetched_to = Some(to));
    }

    // Each answer is what all the pages agree on.
    fn cuMemRangeGetAttribute(
        data: *mut c_int,
        size: usize,
        attribute: c_uint,
        ptr: usize,
        len: usize,
    ) {
        let (pages, tables) = (managed_pages(ptr, len)?, tables());
        let all: Vec<_> =
            pages.map(|page| tables.hints.get(&page).cloned().unwrap_or_default()).collect();
        let common = |of: fn(&PageHints) -> Option<c_int>| {
            of(&all[0]).filter(|&first| all.iter().all(|page| of(page) == Some(first)))
        };
        let everywhere = |who: &c_int| all.iter().all(|page| page.accessed_by.contains(who));
        let answers = match (attribute, size) {
            (1, 4) => vec![all.iter().all(|page| page.read_mostly).into()],
            (2, 4) => Vec::from_iter(common(|page| page.preferred)),
            (3, 4..) if size.is_multiple_of(4) => {
                all[0].accessed_by.iter().copied().filter(everywhere).collect()
            }
            (4, 4) => Vec::from_iter(common(|page| page.prefetched_to)),
            _ => return Err(Failure::Finding("an attribute that the rig lacks, or a bad size")),
        };
        (0..size / 4).for_each(|at| *data.add(at) = *answers.get(at).unwrap_or(&NOBODY));
    }
}
