//! The drivers, and whether their devices can map pages.

use streampool::backend::{DriverResult, MemorySpec, Pages};
use streampool::internal::DeviceInternals;
use streampool::{Backend, Device, Error, MemoryKind};

use super::Finding;
use crate::size;

pub(super) fn check() -> Vec<Finding> {
    let (mut findings, mut reasons, mut gpus) = (Vec::new(), Vec::new(), Vec::new());
    let vendors = Backend::ALL.iter().filter(|it| ![Backend::Host, Backend::Sim].contains(it));
    for &backend in vendors {
        match backend.platform() {
            Ok(platform) => {
                let before = gpus.len();
                gpus.extend(platform.devices().into_iter().filter(|it| it.info().accelerator));
                reasons.extend((gpus.len() == before).then(|| format!("{backend}: no GPU")));
                findings.extend((backend == Backend::Cuda).then(cuda_version));
            }
            Err(Error::Unavailable { reason, .. }) => reasons.push(format!("{backend}: {reason}")),
            Err(error) => reasons.push(format!("{backend}: {error}")),
        }
    }
    // OpenCL often shows the same GPUs again, and nothing takes it while a vendor's driver works.
    let is_native = |gpu: &Device| gpu.platform().name() != Backend::OpenCl.name();
    if gpus.iter().any(is_native) {
        gpus.retain(is_native);
    } else if !gpus.is_empty() {
        let message = format!("only OpenCL finds a GPU; {}", reasons.join("; "));
        let advice = "For PyTorch and CuPy, install or update the vendor's own driver.";
        findings.push(Finding::warning("driver", message, advice));
    }
    for gpu in &gpus {
        let info = gpu.info();
        let message = format!("{} is {}, with {}", name(gpu), info.name, size(info.total_memory));
        findings.extend([Finding::ok("driver", message), pages(gpu)]);
    }
    if gpus.is_empty() {
        findings.push(Finding::warning(
            "driver",
            format!("no GPU can be used; {}", reasons.join("; ")),
            "Install the GPU's driver (for NVIDIA, one of CUDA 12.2 or later), give a container \
             the GPU as with `docker run --gpus all`, and check CUDA_VISIBLE_DEVICES. \
             `streampool replay` needs no GPU.",
        ));
        findings.extend(Backend::Host.platform().and_then(|it| it.device(0)).map(|it| pages(&it)));
    }
    findings
}

fn name(device: &Device) -> String {
    format!("{}:{}", device.platform().name(), device.ordinal())
}

fn cuda_version() -> Finding {
    let mut version = 0;
    // SAFETY: the back end has loaded the driver and made this call, which writes only `version`.
    _ = unsafe { cudarc::driver::sys::cuDriverGetVersion(&mut version) };
    let message = format!("NVIDIA's driver has CUDA {}.{}", version / 1000, version % 1000 / 10);
    if version >= 12050 {
        return Finding::ok("driver", message);
    }
    Finding::warning(
        "driver",
        message + ", which has no event over a whole device, so a thread waits in its place",
        "Update to a driver of CUDA 12.5 or later.",
    )
}

fn pages(device: &Device) -> Finding {
    const SLABS: &str = "Pools are on slabs here, so free memory can fragment, and sleep, spill \
                         and growable buffers do not work. Use a GPU and a driver with virtual \
                         memory management if you need those.";
    let name = name(device);
    let tried = device.dyn_driver().provider(MemorySpec::new(MemoryKind::Device)).and_then(|it| {
        it.pages().map(|pages| Ok((try_a_page(pages)?, pages.by_default()))).transpose()
    });
    match tried {
        Ok(Some((page, true))) => {
            Finding::ok("pages", format!("{name} maps pages of {}", size(page)))
        }
        Ok(Some((_, false))) => Finding::warning(
            "pages",
            format!("{name} maps pages, but its pools are on slabs by default"),
            "Set STREAMPOOL=backing=pages to use them.",
        ),
        Ok(None) => Finding::warning("pages", format!("{name} cannot map pages"), SLABS),
        Err(error) => Finding::error(
            "pages",
            format!("{name} failed to map a page: {error}"),
            "If the device is full, or another process has it to itself, try again when it is \
             free. Otherwise set STREAMPOOL=backing=slabs.",
        ),
    }
}

/// Maps the smallest page, undoes that, and returns its size.
fn try_a_page(pages: &dyn Pages) -> DriverResult<usize> {
    let size = pages.granularity();
    let at = pages.reserve(size)?;
    // SAFETY: the page and the addresses are ours alone, no work uses them, and each step that
    // succeeds is undone in the reverse order.
    unsafe {
        let tried = pages.create(size).and_then(|page| {
            let mapped = pages.map(at, page, size);
            let granted =
                mapped.and_then(|()| pages.grant(at, size, &[]).and(pages.unmap(at, size)));
            granted.and(pages.release(page, size))
        });
        tried.and(pages.unreserve(at, size)).map(|()| size)
    }
}
