//! Our own variable, and the variables of others that work against us.

use streampool::internal::check_environment;

use super::Finding;

const CHECK: &str = "conflicts";

/// Variables, when one's value in lower case conflicts, what follows, and what to do.
type Conflict = (&'static [&'static str], fn(&str) -> bool, &'static str, &'static str);

const CONFLICTS: &[Conflict] = &[
    (
        &["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"],
        |value| value.split(',').any(tunes_pytorchs_allocator),
        "tunes PyTorch's own allocator, and has no effect on streampool",
        "Unset it for jobs on streampool, and use the STREAMPOOL variable.",
    ),
    (
        &["PYTORCH_NO_CUDA_MEMORY_CACHING", "PYTORCH_NO_HIP_MEMORY_CACHING"],
        is_on,
        "has no effect on streampool",
        "Set STREAMPOOL=passthrough=true to give each block a driver allocation of its own.",
    ),
    (
        &[
            "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
            "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
        ],
        is_on,
        "is ignored, as streampool moves free pages",
        "Unset it, and register a MemPool with the process group.",
    ),
    (
        &["NUMBA_CUDA_MEMORY_MANAGER"],
        |value| value != "default",
        "gives Numba another memory manager, so install() cannot take it over",
        "Unset it.",
    ),
    (
        &["XLA_PYTHON_CLIENT_ALLOCATOR"],
        |value| !["default", "cuda_async"].contains(&value),
        "gives JAX another allocator, so install() cannot take it over",
        "Unset it.",
    ),
    (
        &["XLA_PYTHON_CLIENT_PREALLOCATE"],
        is_on,
        "has JAX take most of the GPU at its start, unless install() comes first",
        "Set it to false.",
    ),
    (
        &["CUDA_LAUNCH_BLOCKING"],
        is_on,
        "makes each launch wait, which hides faults of order and slows the job",
        "Unset it, unless you are debugging.",
    ),
    (
        &["LD_PRELOAD"],
        |value| value.contains("torch_memory_saver"),
        "preloads torch_memory_saver, which streampool stands in for",
        "Take it out, unless it must pause memory that other code takes from cudaMalloc.",
    ),
    (
        &["LD_PRELOAD"],
        |value| ["libvgpu", "libnvshare", "libcuda-control"].iter().any(|it| value.contains(it)),
        "preloads a library that intercepts the driver's allocations, and may not count pages",
        "Set STREAMPOOL=limit=SIZE to your share of the GPU, and backing=slabs if mapping fails.",
    ),
    (
        &["NV_SANITIZER_INJECTION_PORT_BASE"],
        |_| true,
        "shows that compute-sanitizer is running, which cannot see the blocks inside a pool",
        "Set STREAMPOOL=passthrough=true.",
    ),
];

fn is_on(value: &str) -> bool {
    !["0", "n", "no", "f", "false", "off"].contains(&value)
}

/// The PyTorch layer keeps to a few of its options.
fn tunes_pytorchs_allocator(option: &str) -> bool {
    let kept = ["per_process_memory_fraction", "graph_capture_record_stream_reuse", "pinned_"];
    !option.trim().is_empty() && !kept.iter().any(|name| option.trim().starts_with(name))
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    Some(value).filter(|value| !value.is_empty())
}

pub(super) fn check() -> Vec<Finding> {
    let mut findings = vec![match (check_environment(), variable("STREAMPOOL")) {
        (Err(error), _) => Finding::error(
            "settings",
            error.to_string(),
            "Correct or unset STREAMPOOL; no pool can be made until then.",
        ),
        (Ok(()), Some(value)) => Finding::ok("settings", format!("STREAMPOOL={value} is valid")),
        (Ok(()), None) => Finding::ok("settings", "STREAMPOOL is not set, so the defaults apply"),
    }];
    for &(names, conflicts, effect, advice) in CONFLICTS {
        for name in names {
            if let Some(value) = variable(name).filter(|it| conflicts(&it.to_lowercase())) {
                findings.push(Finding::warning(CHECK, format!("{name}={value} {effect}"), advice));
            }
        }
    }
    if findings.len() == 1 {
        findings.push(Finding::ok(CHECK, "no variable that is known to conflict is set"));
    }
    findings
}
