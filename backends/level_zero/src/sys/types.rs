//! Handles, constants and structures.

pub use std::ffi::c_void as void;

handles! {
    ze_driver_handle_t,
    ze_device_handle_t,
    ze_context_handle_t,
    ze_command_list_handle_t,
    ze_event_pool_handle_t,
    ze_event_handle_t,
    ze_physical_mem_handle_t,
}

constants! {
    RESULTS;
    ZE_RESULT_SUCCESS = 0,
    ZE_RESULT_NOT_READY = 1,
    ZE_RESULT_ERROR_DEVICE_LOST = 0x7000_0001,
    ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY = 0x7000_0002,
    ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY = 0x7000_0003,
    ZE_RESULT_ERROR_DEVICE_REQUIRES_RESET = 0x7000_0006,
    ZE_RESULT_ERROR_DEVICE_IN_LOW_POWER_STATE = 0x7000_0007,
    ZE_RESULT_ERROR_INSUFFICIENT_PERMISSIONS = 0x7001_0000,
    ZE_RESULT_ERROR_NOT_AVAILABLE = 0x7001_0001,
    ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE = 0x7002_0000,
    ZE_RESULT_ERROR_UNINITIALIZED = 0x7800_0001,
    ZE_RESULT_ERROR_UNSUPPORTED_VERSION = 0x7800_0002,
    ZE_RESULT_ERROR_UNSUPPORTED_FEATURE = 0x7800_0003,
    ZE_RESULT_ERROR_INVALID_ARGUMENT = 0x7800_0004,
    ZE_RESULT_ERROR_INVALID_NULL_HANDLE = 0x7800_0005,
    ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE = 0x7800_0006,
    ZE_RESULT_ERROR_INVALID_NULL_POINTER = 0x7800_0007,
    ZE_RESULT_ERROR_INVALID_SIZE = 0x7800_0008,
    ZE_RESULT_ERROR_UNSUPPORTED_SIZE = 0x7800_0009,
    ZE_RESULT_ERROR_UNSUPPORTED_ALIGNMENT = 0x7800_000a,
    ZE_RESULT_ERROR_INVALID_SYNCHRONIZATION_OBJECT = 0x7800_000b,
    ZE_RESULT_ERROR_INVALID_ENUMERATION = 0x7800_000c,
    ZE_RESULT_ERROR_UNSUPPORTED_ENUMERATION = 0x7800_000d,
    ZE_RESULT_ERROR_OVERLAPPING_REGIONS = 0x7800_001a,
    ZE_RESULT_ERROR_ADDRESS_NOT_FOUND = 0x7800_0021,
    ZE_RESULT_ERROR_UNKNOWN = 0x7fff_fffe,
}

constants! {
    CONSTANTS;
    ZE_STRUCTURE_TYPE_INIT_DRIVER_TYPE_DESC = 0x0002_0021,
    ZE_STRUCTURE_TYPE_CONTEXT_DESC = 0xd,
    ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES = 0x3,
    ZE_STRUCTURE_TYPE_DEVICE_USABLEMEM_SIZE_EXT_PROPERTIES = 0x0002_0041,
    ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES = 0x7,
    ZE_STRUCTURE_TYPE_DEVICE_MEMORY_ACCESS_PROPERTIES = 0x8,
    ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES = 0x6,
    ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC = 0xe,
    ZE_STRUCTURE_TYPE_EVENT_POOL_DESC = 0x10,
    ZE_STRUCTURE_TYPE_EVENT_DESC = 0x11,
    ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC = 0x15,
    ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC = 0x16,
    ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES = 0x17,
    ZE_STRUCTURE_TYPE_PHYSICAL_MEM_DESC = 0x20,
    ZE_STRUCTURE_TYPE_PHYSICAL_MEM_PROPERTIES = 0x0002_0040,
    ZE_STRUCTURE_TYPE_DEVICE_EXTERNAL_MEMORY_PROPERTIES = 0xc,
    ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC = 0x18,
    ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_FD = 0x19,
    ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD = 0x1a,
    ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC = 0x0002_0001,
    ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE = 1,
    ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF = 1 << 1,
    ZE_INIT_DRIVER_TYPE_FLAG_GPU = 1,
    ZE_DEVICE_TYPE_GPU = 1,
    ZE_DEVICE_TYPE_CPU = 2,
    ZE_MEMORY_ACCESS_CAP_FLAG_RW = 1,
    ZE_MEMORY_ACCESS_CAP_FLAG_CONCURRENT = 1 << 2,
    ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE = 1,
    ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY = 1 << 1,
    ZE_COMMAND_QUEUE_FLAG_IN_ORDER = 1 << 1,
    ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS = 2,
    ZE_EVENT_POOL_FLAG_HOST_VISIBLE = 1,
    ZE_EVENT_SCOPE_FLAG_HOST = 1 << 2,
    ZE_DEVICE_MEM_ALLOC_FLAG_BIAS_CACHED = 1,
    ZE_HOST_MEM_ALLOC_FLAG_BIAS_CACHED = 1,
    ZE_MEMORY_ACCESS_ATTRIBUTE_READWRITE = 1,
    ZE_MEMORY_TYPE_UNKNOWN = 0,
    ZE_MEMORY_TYPE_HOST = 1,
    ZE_MEMORY_TYPE_DEVICE = 2,
    ZE_MEMORY_TYPE_SHARED = 3,
    ZE_MEMORY_TYPE_HOST_IMPORTED = 4,
    ZE_MEMORY_ADVICE_SET_READ_MOSTLY = 0,
    ZE_MEMORY_ADVICE_CLEAR_READ_MOSTLY = 1,
    ZE_MEMORY_ADVICE_SET_PREFERRED_LOCATION = 2,
    ZE_MEMORY_ADVICE_CLEAR_PREFERRED_LOCATION = 3,
    ZE_MEMORY_ADVICE_SET_NON_ATOMIC_MOSTLY = 4,
    ZE_MEMORY_ADVICE_CLEAR_NON_ATOMIC_MOSTLY = 5,
    ZE_MEMORY_ADVICE_BIAS_CACHED = 6,
    ZE_MEMORY_ADVICE_BIAS_UNCACHED = 7,
    ZE_MEMORY_ADVICE_SET_SYSTEM_MEMORY_PREFERRED_LOCATION = 8,
    ZE_MEMORY_ADVICE_CLEAR_SYSTEM_MEMORY_PREFERRED_LOCATION = 9,
}

structures! {
    ze_init_driver_type_desc_t = ZE_STRUCTURE_TYPE_INIT_DRIVER_TYPE_DESC { flags: u32 }
    ze_context_desc_t = ZE_STRUCTURE_TYPE_CONTEXT_DESC { flags: u32 }
    ze_device_properties_t = ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES {
        r#type: u32,
        vendorId: u32,
        deviceId: u32,
        flags: u32,
        subdeviceId: u32,
        coreClockRate: u32,
        maxMemAllocSize: u64,
        maxHardwareContexts: u32,
        maxCommandQueuePriority: u32,
        numThreadsPerEU: u32,
        physicalEUSimdWidth: u32,
        numEUsPerSubslice: u32,
        numSubslicesPerSlice: u32,
        numSlices: u32,
        timerResolution: u64,
        timestampValidBits: u32,
        kernelTimestampValidBits: u32,
        uuid: [u8; 16],
        name: [u8; 256],
    }
    ze_device_usablemem_size_ext_properties_t = ZE_STRUCTURE_TYPE_DEVICE_USABLEMEM_SIZE_EXT_PROPERTIES {
        currUsableMemSize: u64,
    }
    ze_device_memory_properties_t = ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES {
        flags: u32,
        maxClockRate: u32,
        maxBusWidth: u32,
        totalSize: u64,
        name: [u8; 256],
    }
    ze_device_memory_access_properties_t = ZE_STRUCTURE_TYPE_DEVICE_MEMORY_ACCESS_PROPERTIES {
        hostAllocCapabilities: u32,
        deviceAllocCapabilities: u32,
        sharedSingleDeviceAllocCapabilities: u32,
        sharedCrossDeviceAllocCapabilities: u32,
        sharedSystemAllocCapabilities: u32,
    }
    ze_command_queue_group_properties_t = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES {
        flags: u32,
        maxMemoryFillPatternSize: usize,
        numQueues: u32,
    }
    ze_command_queue_desc_t = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC {
        ordinal: u32,
        index: u32,
        flags: u32,
        mode: u32,
        priority: u32,
    }
    ze_event_pool_desc_t = ZE_STRUCTURE_TYPE_EVENT_POOL_DESC { flags: u32, count: u32 }
    ze_event_desc_t = ZE_STRUCTURE_TYPE_EVENT_DESC { index: u32, signal: u32, wait: u32 }
    ze_device_mem_alloc_desc_t = ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC {
        flags: u32,
        ordinal: u32,
    }
    ze_host_mem_alloc_desc_t = ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC { flags: u32 }
    ze_relaxed_allocation_limits_exp_desc_t = ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC {
        flags: u32,
    }
    ze_memory_allocation_properties_t = ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES {
        r#type: u32,
        id: u64,
        pageSize: u64,
    }
    ze_physical_mem_desc_t = ZE_STRUCTURE_TYPE_PHYSICAL_MEM_DESC { flags: u32, size: usize }
    ze_physical_mem_properties_t = ZE_STRUCTURE_TYPE_PHYSICAL_MEM_PROPERTIES { id: u64, size: u64 }
    ze_device_external_memory_properties_t = ZE_STRUCTURE_TYPE_DEVICE_EXTERNAL_MEMORY_PROPERTIES {
        memoryAllocationImportTypes: u32,
        memoryAllocationExportTypes: u32,
        imageImportTypes: u32,
        imageExportTypes: u32,
    }
    ze_external_memory_export_desc_t = ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC { flags: u32 }
    ze_external_memory_import_fd_t = ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_FD {
        flags: u32,
        fd: i32,
    }
    ze_external_memory_export_fd_t = ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD {
        flags: u32,
        fd: i32,
    }
}
