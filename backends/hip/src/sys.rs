//! The part of `hip_runtime_api.h` that we use, which HIP 6 and 7 lay out alike.
//!
//! Handles and device addresses are `usize`, which is passed as a pointer is.

#![allow(non_snake_case, non_upper_case_globals)]

use std::ffi::{c_char, c_int, c_uint, c_void};

pub type Status = c_uint;

pub const NULL_STREAM: usize = 0;
pub const LEGACY_STREAM: usize = 1;
pub const PER_THREAD_STREAM: usize = 2;
pub const CPU_DEVICE: c_int = -1;

/// Declares constants under the names of their enumerations, and a test of their values.
macro_rules! constants {
    ($($($prefix:ident)? { $($name:ident = $value:literal,)* })*) => {
        $($(pub const $name: c_uint = $value;)*)*

        #[test]
        fn constants_agree_with_amds() {
            $(constants!(@check [$($prefix)?] $($name)*);)*
        }
    };
    (@check $prefix:tt $($name:ident)*) => {
        $(assert_eq!($name, constants!(@theirs $prefix $name), stringify!($name));)*
    };
    (@theirs [] $name:ident) => { cubecl_hip_sys::$name };
    (@theirs [$prefix:ident] $name:ident) => {
        pastey::paste!(cubecl_hip_sys::[<$prefix _ $name>])
    };
}

constants! {
    hipError_t {
        hipSuccess = 0,
        hipErrorInvalidValue = 1,
        hipErrorOutOfMemory = 2,
        hipErrorDeinitialized = 4,
        hipErrorNoDevice = 100,
        hipErrorECCNotCorrectable = 214,
        hipErrorPeerAccessUnsupported = 217,
        hipErrorInvalidHandle = 400,
        hipErrorNotFound = 500,
        hipErrorNotReady = 600,
        hipErrorIllegalAddress = 700,
        hipErrorLaunchTimeOut = 702,
        hipErrorPeerAccessAlreadyEnabled = 704,
        hipErrorContextIsDestroyed = 709,
        hipErrorAssert = 710,
        hipErrorLaunchFailure = 719,
        hipErrorNotSupported = 801,
        hipErrorStreamCaptureUnsupported = 900,
        hipErrorStreamCaptureInvalidated = 901,
        hipErrorStreamCaptureIsolation = 905,
        hipErrorStreamCaptureImplicit = 906,
    }
    {
        hipStreamNonBlocking = 1,
        hipEventDisableTiming = 2,
        hipHostMallocPortable = 1,
        hipHostMallocMapped = 2,
        hipHostMallocCoherent = 0x4000_0000,
        hipStreamWaitValueGte = 0,
        hipMemAttachGlobal = 1,
        hipIpcMemLazyEnablePeerAccess = 1,
    }
    hipMemcpyKind { hipMemcpyDefault = 4, }
    hipMemoryType {
        hipMemoryTypeHost = 1,
        hipMemoryTypeDevice = 2,
    }
    hipDeviceAttribute_t {
        hipDeviceAttributeCanUseStreamWaitValue = 10013,
        hipDeviceAttributeConcurrentManagedAccess = 9,
        hipDeviceAttributeVirtualMemoryManagementSupported = 89,
    }
    hipMemoryAdvise {
        hipMemAdviseSetReadMostly = 1,
        hipMemAdviseUnsetReadMostly = 2,
        hipMemAdviseSetPreferredLocation = 3,
        hipMemAdviseUnsetPreferredLocation = 4,
        hipMemAdviseSetAccessedBy = 5,
        hipMemAdviseUnsetAccessedBy = 6,
        hipMemAdviseSetCoarseGrain = 100,
        hipMemAdviseUnsetCoarseGrain = 101,
    }
    hipMemLocationType { hipMemLocationTypeDevice = 1, }
    hipMemAllocationType { hipMemAllocationTypePinned = 1, }
    hipMemAllocationHandleType { hipMemHandleTypeNone = 0, hipMemHandleTypePosixFileDescriptor = 1, }
    hipMemAccessFlags { hipMemAccessFlagsProtReadWrite = 3, }
    hipMemAllocationGranularity_flags { hipMemAllocationGranularityRecommended = 1, }
    hipStreamCaptureMode { hipStreamCaptureModeRelaxed = 2, }
    hipStreamCaptureStatus {
        hipStreamCaptureStatusNone = 0,
        hipStreamCaptureStatusActive = 1,
    }
    hipUserObjectFlags { hipUserObjectNoDestructorSync = 1, }
    hipUserObjectRetainFlags { hipGraphUserObjectMove = 1, }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct MemLocation {
    pub type_: c_uint,
    pub id: c_int,
}

#[repr(C)]
pub struct MemAllocationProp {
    pub type_: c_uint,
    pub requestedHandleType: c_uint,
    pub location: MemLocation,
    pub win32HandleMetaData: usize,
    pub allocFlags: [u16; 2],
}

#[repr(C)]
pub struct MemAccessDesc {
    pub location: MemLocation,
    pub flags: c_uint,
}

#[repr(C)]
pub struct IpcMemHandle(pub [u8; 64]);

#[derive(Default)]
#[repr(C)]
pub struct PointerAttribute {
    pub type_: c_uint,
    pub device: c_int,
    pub devicePointer: usize,
    pub hostPointer: usize,
    pub isManaged: c_int,
    pub allocationFlags: c_uint,
}

/// # Safety
///
/// `F` is the type of a pointer to the function at `address`, unless that is null.
unsafe fn function<F>(address: *const c_void) -> Option<F> {
    // SAFETY: the caller's promise.
    (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
}

/// Declares the table of functions, and a test of the sizes of their arguments.
macro_rules! functions {
    ($($name:ident($($arg:ident: $ty:ty),*);)*) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($arg: $ty),*) -> Status,)*
            pub hipGetErrorName: unsafe extern "C" fn(Status) -> *const c_char,
            /// From HIP 7.1.
            pub hipStreamGetId: Option<unsafe extern "C" fn(usize, *mut u64) -> Status>,
        }

        impl Functions {
            /// # Safety
            ///
            /// `find` gives the address of HIP's function of that name, or null.
            pub unsafe fn find(find: &dyn Fn(&str) -> *const c_void) -> Result<Self, String> {
                let need = |name| format!("the runtime lacks {name}; HIP 6 or 7 is needed");
                // SAFETY: these are the header's signatures.
                unsafe {
                    Ok(Self {
                        $($name: function(find(stringify!($name)))
                            .ok_or_else(|| need(stringify!($name)))?,)*
                        hipGetErrorName: function(find("hipGetErrorName"))
                            .ok_or_else(|| need("hipGetErrorName"))?,
                        hipStreamGetId: function(find("hipStreamGetId")),
                    })
                }
            }
        }

        #[test]
        #[allow(non_camel_case_types)]
        fn arguments_agree_with_amds() {
            $({
                fn sizes<$($arg),*>(_: unsafe extern "C" fn($($arg),*) -> Status) -> Vec<usize> {
                    vec![$(size_of::<$arg>()),*]
                }
                let ours: &[usize] = &[$(size_of::<$ty>()),*];
                assert_eq!(ours, sizes(cubecl_hip_sys::$name), stringify!($name));
            })*
        }
    };
}

functions! {
    hipRuntimeGetVersion(version: *mut c_int);
    hipGetLastError();
    hipGetDeviceCount(count: *mut c_int);
    hipGetDevice(device: *mut c_int);
    hipSetDevice(device: c_int);
    hipDeviceGetName(name: *mut c_char, len: c_int, device: c_int);
    hipDeviceTotalMem(bytes: *mut usize, device: c_int);
    hipDeviceGetUuid(uuid: *mut [u8; 16], device: c_int);
    hipDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: c_int);
    hipDevicePrimaryCtxRetain(context: *mut usize, device: c_int);
    hipDeviceSynchronize();
    hipDeviceCanAccessPeer(can: *mut c_int, device: c_int, peer: c_int);
    hipDeviceEnablePeerAccess(peer: c_int, flags: c_uint);

    hipStreamCreateWithFlags(stream: *mut usize, flags: c_uint);
    hipStreamDestroy(stream: usize);
    hipStreamGetDevice(stream: usize, device: *mut c_int);
    hipStreamQuery(stream: usize);
    hipStreamWaitEvent(stream: usize, event: usize, flags: c_uint);
    hipEventCreateWithFlags(event: *mut usize, flags: c_uint);
    hipEventDestroy(event: usize);
    hipEventRecord(event: usize, stream: usize);
    hipEventQuery(event: usize);
    hipStreamWriteValue64(stream: usize, word: *mut u64, value: u64, flags: c_uint);
    hipStreamWaitValue64(stream: usize, word: *mut u64, value: u64, flags: c_uint, mask: u64);
    hipMemsetAsync(dst: usize, value: c_int, len: usize, stream: usize);
    hipMemcpyAsync(dst: usize, src: usize, len: usize, kind: c_uint, stream: usize);

    hipMalloc(ptr: *mut usize, size: usize);
    hipHostMalloc(ptr: *mut usize, size: usize, flags: c_uint);
    hipMallocManaged(ptr: *mut usize, size: usize, flags: c_uint);
    hipFree(ptr: usize);
    hipHostFree(ptr: usize);
    hipMemGetInfo(free: *mut usize, total: *mut usize);
    hipPointerGetAttributes(attributes: *mut PointerAttribute, ptr: usize);
    hipMemGetAddressRange(base: *mut usize, size: *mut usize, ptr: usize);
    hipMemAdvise(ptr: usize, len: usize, advice: c_uint, device: c_int);
    hipMemPrefetchAsync(ptr: usize, len: usize, device: c_int, stream: usize);

    hipMemGetAllocationGranularity(size: *mut usize, prop: *const MemAllocationProp, which: c_uint);
    hipMemAddressReserve(ptr: *mut usize, size: usize, align: usize, at: usize, flags: u64);
    hipMemAddressFree(ptr: usize, size: usize);
    hipMemCreate(page: *mut usize, size: usize, prop: *const MemAllocationProp, flags: u64);
    hipMemRelease(page: usize);
    hipMemMap(ptr: usize, size: usize, offset: usize, page: usize, flags: u64);
    hipMemSetAccess(ptr: usize, size: usize, access: *const MemAccessDesc, count: usize);
    hipMemUnmap(ptr: usize, size: usize);

    hipMemExportToShareableHandle(fd: *mut c_int, page: usize, how: c_uint, flags: u64);
    hipMemImportFromShareableHandle(page: *mut usize, from: usize, how: c_uint);
    hipIpcGetMemHandle(handle: *mut IpcMemHandle, ptr: usize);
    hipIpcOpenMemHandle(ptr: *mut usize, handle: IpcMemHandle, flags: c_uint);
    hipIpcCloseMemHandle(ptr: usize);
    hipLaunchHostFunc(stream: usize, function: unsafe extern "C" fn(*mut c_void), data: *mut c_void);

    hipThreadExchangeStreamCaptureMode(mode: *mut c_uint);
    hipStreamGetCaptureInfo_v2(
        stream: usize, status: *mut c_uint, id: *mut u64, graph: *mut usize,
        nodes: *mut usize, count: *mut usize
    );
    hipUserObjectCreate(
        object: *mut usize, data: *mut c_void, destroy: unsafe extern "C" fn(*mut c_void),
        references: c_uint, flags: c_uint
    );
    hipUserObjectRelease(object: usize, count: c_uint);
    hipGraphRetainUserObject(graph: usize, object: usize, count: c_uint, flags: c_uint);
}

#[test]
fn layouts_agree_with_amds() {
    use std::alloc::Layout;
    use std::mem::offset_of;

    macro_rules! same {
        ($ours:ty, $theirs:ident: $($field:ident),*) => {
            assert_eq!(Layout::new::<$ours>(), Layout::new::<cubecl_hip_sys::$theirs>());
            $(assert_eq!(offset_of!($ours, $field), offset_of!(cubecl_hip_sys::$theirs, $field));)*
        };
    }
    same!([u8; 16], hipUUID:);
    same!(MemLocation, hipMemLocation: type_, id);
    same!(MemAccessDesc, hipMemAccessDesc: location, flags);
    // HIP 7 wraps `requestedHandleType` in a union; its neighbours pin it down.
    same!(MemAllocationProp, hipMemAllocationProp: type_, location, win32HandleMetaData, allocFlags);
    same!(PointerAttribute, hipPointerAttribute_t:
        type_, device, devicePointer, hostPointer, isManaged, allocationFlags);
}
