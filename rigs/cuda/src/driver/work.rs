//! Fills, copies and waits on memory, and who may reach what.

use std::ffi::c_uint;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use cudarc::driver::sys::CUgraphNodeType::{self, *};
use streampool_pool::DevicePtr;
use streampool_pool::backend::Driver;

use super::contexts::{context, current};
use super::pages::{READ, READ_WRITE};
use super::slabs::Kind;
use super::state::*;
use super::streams::{Stream, stream};
use super::worker;

/// No real address is this high, and every simulated one is.
const SIMULATED: usize = 1 << 56;

/// How work gets at memory.
#[derive(Clone, Copy, PartialEq)]
enum Route {
    /// As a kernel would, so another device's slabs need peer access.
    Direct,
    /// By a copy, which goes through the host for another device's slabs, but not for its pages.
    Copy,
    /// By a copy that names both contexts, and so needs no access at all.
    PeerCopy,
}

/// Memory that the driver knows.
#[derive(Clone, Copy)]
struct Reached {
    simulated: DevicePtr,
    /// Whether it is pinned or registered.
    on_host: bool,
}

impl Stream {
    /// Checks that its work may touch a range. Gives none for pageable memory.
    fn reach(self, addr: usize, len: usize, by: Route, needs: c_uint) -> Outcome<Option<Reached>> {
        let tables = tables();
        if let Some((base, slab)) = tables.slab_at(addr) {
            require(
                len <= slab.size - (addr - base),
                "the range passes the end of its allocation",
            )?;
            let direct = match slab.kind {
                Kind::Device | Kind::Opened => {
                    let pair = (self.context.family, slab.context.family);
                    slab.context.device == self.device() || tables.peers.contains(&pair)
                }
                Kind::Registered => !SWITCHES.no_host_pointer,
                Kind::Pinned | Kind::Managed => true,
            };
            require(direct || by != Route::Direct, "the device cannot use that address")?;
            let on_host = matches!(slab.kind, Kind::Pinned | Kind::Registered);
            return Ok(Some(Reached { simulated: slab.simulated.offset(addr - base), on_host }));
        }
        if addr < SIMULATED {
            return Ok(None);
        }
        let mut next = addr;
        while next - addr < len {
            let (base, mapping) = tables.mapping_at(next).ok_or(Failure::Finding("not mapped"))?;
            let has = mapping.access.get(&self.device()).unwrap_or(&0);
            require(
                by == Route::PeerCopy || has & needs == needs,
                "the page is closed to the device",
            )?;
            next = base + mapping.size;
        }
        Ok(Some(Reached { simulated: DevicePtr::new(addr), on_host: false }))
    }

    /// Checks that it can take work, and says whether that will be captured.
    pub fn admit(self, node: CUgraphNodeType) -> Outcome<bool> {
        let Some(capture) = self.admit_work()? else { return Ok(false) };
        tables().captures.entry(capture).and_modify(|capture| capture.nodes.push(node));
        Ok(true)
    }

    unsafe fn copy(self, dst: usize, src: usize, len: usize, by: Route) -> Outcome {
        current()?;
        if len == 0 {
            return Ok(());
        }
        let (to, from) = (self.reach(dst, len, by, READ_WRITE)?, self.reach(src, len, by, READ)?);
        let (driver, captured) = (driver(self.device()), self.admit(CU_GRAPH_NODE_TYPE_MEMCPY)?);
        let (dst, src) = (dst as *mut u8, src as *const u8);
        match (to, from) {
            (Some(to), Some(from)) => driver.copy(self.raw, to.simulated, from.simulated, len)?,
            (None, Some(from)) => driver.download(self.raw, dst, from.simulated, len)?,
            (Some(to), None) if captured || to.on_host => {
                driver.upload(self.raw, to.simulated, src, len)?;
            }
            (Some(to), None) => {
                self.upload_staged(to.simulated, std::slice::from_raw_parts(src, len).into())?
            }
            (None, None) => {
                require(!captured, "the rig cannot capture a copy within pageable memory")?;
                self.finish(true)?;
                dst.copy_from(src, len);
            }
        }
        // A copy to pageable memory, or within the host's, returns only when it is done.
        let blocks = to.is_none_or(|to| to.on_host && from.is_none_or(|from| from.on_host));
        if blocks && !captured {
            self.finish(true)?;
        }
        Ok(())
    }

    /// The caller may change pageable memory as soon as a copy from it returns.
    unsafe fn upload_staged(self, to: DevicePtr, bytes: Vec<u8>) -> Outcome {
        let device = self.device();
        driver(device).upload(self.raw, to, bytes.as_ptr(), bytes.len())?;
        let end = self.mark()?;
        let done = move || driver(device).is_complete(end).expect("the event is the rig's");
        worker::when(done, move || {
            driver(device).destroy_event(end).expect("the event is the rig's");
            drop(bytes);
        });
        Ok(())
    }
}

api! {
    fn cuMemsetD8Async(dst: usize, byte: u8, len: usize, on: usize) {
        let stream = current().and(stream(on))?;
        if len == 0 {
            return Ok(());
        }
        let to = stream.reach(dst, len, Route::Direct, READ_WRITE)?;
        let to = to.ok_or(Failure::Finding("the memory is pageable"))?;
        stream.admit(CU_GRAPH_NODE_TYPE_MEMSET)?;
        driver(stream.device()).fill(stream.raw, to.simulated, byte, len)?;
    }

    fn cuMemcpyAsync(dst: usize, src: usize, len: usize, on: usize) {
        stream(on)?.copy(dst, src, len, Route::Copy)?;
    }

    fn cuMemcpyPeerAsync(dst: usize, to: usize, src: usize, from: usize, len: usize, on: usize) {
        context(to).and(context(from))?;
        stream(on)?.copy(dst, src, len, Route::PeerCopy)?;
    }

    fn cuMemcpyDtoH_v2(dst: usize, src: usize, len: usize) {
        let stream = stream(0)?;
        stream.copy(dst, src, len, Route::Copy)?;
        stream.finish(true)?;
    }

    fn cuStreamWaitValue32_v2(on: usize, addr: usize, value: u32, flags: c_uint) {
        let stream = stream(on)?;
        require(
            flags == 0 && addr.is_multiple_of(4),
            "the rig waits only for a word to reach a value",
        )?;
        let word = stream.reach(addr, 4, Route::Direct, READ)?;
        require(word.is_some_and(|word| word.on_host), "the rig waits only on pinned memory")?;
        stream.admit_work()?;
        let open = driver(stream.device()).gate(stream.raw)?;
        let reached =
            move || AtomicU32::from_ptr(addr as _).load(SeqCst).wrapping_sub(value) as i32 >= 0;
        worker::when(reached, || {
            open().expect("the simulator's gates open");
            // This finds the graphs whose last launch was behind the gate.
            sim().tick();
        });
    }

    fn cuModuleLoadData(_module: *mut usize, _image: usize) {
        current().and(Err::<(), _>(status(CUDA_ERROR_NOT_SUPPORTED)))?;
    }
}
