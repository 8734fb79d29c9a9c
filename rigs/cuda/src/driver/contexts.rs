//! Primary, green and other contexts, and each thread's stack of them.

use std::cell::RefCell;
use std::ffi::{c_int, c_uint};
use std::mem::ManuallyDrop;

use streampool_pool::backend::{Driver, RawEvent, RawQueue};

use super::captures::forbid_captures_on;
use super::devices::{can_reach, ordinal};
use super::events::event;
use super::state::*;
use super::streams::LEGACY;

const GREEN_DEFAULT_STREAM: c_uint = 1;
const RESOURCE_SM: c_uint = 1;
/// Turns a green context's `CUcontext` into its `CUgreenCtx`, and back.
const GREEN_BIT: usize = 8;

#[derive(Clone, Copy)]
pub struct Context {
    pub handle: usize,
    pub device: usize,
    /// Whose memory and events it uses: the primary context for a green one, and otherwise itself.
    pub family: usize,
    /// What the null stream means in it. Only a primary context's waits for other streams.
    pub default_stream: RawQueue,
}

impl Context {
    /// Its `CUgreenCtx`, if it is green.
    pub fn green(self) -> Option<usize> {
        (self.family != self.handle).then_some(self.handle ^ GREEN_BIT)
    }
}

thread_local! {
    /// Never dropped, since handlers that run at exit still call the driver.
    static STACK: ManuallyDrop<RefCell<Vec<usize>>> =
        const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

fn stack<T>(with: impl FnOnce(&mut Vec<usize>) -> T) -> T {
    STACK.with(|stack| with(&mut stack.borrow_mut()))
}

pub fn context(handle: usize) -> Outcome<Context> {
    let found = tables().contexts.get(&handle).copied();
    found.ok_or(refusal(CUDA_ERROR_INVALID_CONTEXT, "no such context"))
}

pub fn green_context(green: usize) -> Outcome<Context> {
    context(green ^ GREEN_BIT)
}

pub fn current() -> Outcome<Context> {
    let top = stack(|stack| stack.last().copied());
    context(top.ok_or(refusal(CUDA_ERROR_INVALID_CONTEXT, "no context is current"))?)
}

pub fn primary(device: usize) -> usize {
    let handle = 0xC000 + 16 * device;
    let context = Context { handle, device, family: handle, default_stream: LEGACY };
    tables().contexts.insert(handle, context);
    handle
}

fn create(device: usize, family: Option<usize>) -> usize {
    let (mut tables, default_stream) = (tables(), sim().create_stream(device));
    let handle = tables.new_handle();
    let family = family.unwrap_or(handle);
    tables.contexts.insert(handle, Context { handle, device, family, default_stream });
    handle
}

unsafe fn destroy(context: Context) -> Outcome {
    require(context.default_stream != LEGACY, "a primary context cannot be destroyed")?;
    super::allocations::free_all(context.handle)?;
    tables().contexts.remove(&context.handle);
    stack(|stack| stack.pop_if(|top| *top == context.handle));
    Ok(driver(context.device).destroy_queue(context.default_stream)?)
}

api! {
    fn cuDevicePrimaryCtxRetain(context: *mut usize, device: c_int) {
        *context = primary(ordinal(device)?);
    }

    fn cuCtxCreate_v2(context: *mut usize, _flags: c_uint, device: c_int) {
        *context = create(ordinal(device)?, None);
        stack(|stack| stack.push(*context));
    }

    fn cuCtxDestroy_v2(handle: usize) {
        destroy(context(handle)?)?
    }

    fn cuCtxGetCurrent(context: *mut usize) {
        *context = stack(|stack| stack.last().copied()).unwrap_or(0);
    }

    fn cuCtxSetCurrent(handle: usize) {
        let new = (handle != 0).then(|| context(handle)).transpose()?;
        stack(|stack| {
            stack.pop();
            stack.extend(new.map(|new| new.handle));
        });
    }

    fn cuCtxPushCurrent_v2(handle: usize) {
        context(handle)?;
        stack(|stack| stack.push(handle));
    }

    fn cuCtxPopCurrent_v2(context: *mut usize) {
        let popped =
            stack(Vec::pop).ok_or(refusal(CUDA_ERROR_INVALID_CONTEXT, "none is current"))?;
        if !context.is_null() {
            *context = popped;
        }
    }

    fn cuCtxGetDevice(device: *mut c_int) {
        *device = current()?.device as _
    }

    // This and the next cover the whole device, which is too much for all but a primary context.
    fn cuCtxSynchronize() {
        let device = current()?.device;
        forbid_captures_on(device)?;
        driver(device).synchronize()?;
    }

    fn cuCtxRecordEvent(handle: usize, which: usize) {
        let context = context(handle)?;
        let same = event(which)?.context.family == context.family;
        require_or(same, CUDA_ERROR_INVALID_HANDLE, "the event is of another context")?;
        forbid_captures_on(context.device)?;
        driver(context.device).record_device(RawEvent(which))?;
        tables().events.entry(which).and_modify(|event| event.capture = None);
    }

    // This opens slabs. Mapped pages take no notice of it.
    fn cuCtxEnablePeerAccess(owner: usize, flags: c_uint) {
        let (user, owner) = (current()?, context(owner)?);
        require(flags == 0, "flags must be 0")?;
        require_or(user.family != owner.family, CUDA_ERROR_INVALID_CONTEXT, "it is its own peer")?;
        if !can_reach(user.device, GPUS[owner.device]) {
            return Err(status(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED));
        }
        if !tables().peers.insert((user.family, owner.family)) {
            return Err(status(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED));
        }
    }

    // The rig has no multiprocessors to divide, so a resource is only its type.
    fn cuDeviceGetDevResource(device: c_int, resource: *mut c_uint, which: c_uint) {
        ordinal(device)?;
        require(which == RESOURCE_SM, "unknown resource")?;
        *resource = which;
    }

    fn cuDevResourceGenerateDesc(description: *mut usize, resource: *const c_uint, count: c_uint) {
        require(count == 1 && *resource == RESOURCE_SM, "not one resource")?;
        *description = tables().new_handle();
    }

    fn cuGreenCtxCreate(green: *mut usize, description: usize, device: c_int, flags: c_uint) {
        require(description != 0 && flags == GREEN_DEFAULT_STREAM, "bad description or flags")?;
        let device = ordinal(device)?;
        *green = create(device, Some(primary(device))) ^ GREEN_BIT;
    }

    fn cuCtxFromGreenCtx(context: *mut usize, green: usize) {
        *context = green_context(green)?.handle
    }

    fn cuGreenCtxDestroy(green: usize) {
        destroy(green_context(green)?)?
    }
}
