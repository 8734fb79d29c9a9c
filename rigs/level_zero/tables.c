// The library that the loader opens as a driver. It only fills the loader's tables, with functions
// from the test process, so that a test and the driver share one simulator.

#include <ze_ddi.h>

static void *(*find)(const char *name);

// Called before the loader starts.
void connect_test_driver(void *(*find_function)(const char *name)) { find = find_function; }

#define TABLE(Name, name, entries)                                                             \
    ze_result_t zeGet##Name##ProcAddrTable(ze_api_version_t version, ze_##name##_dditable_t *t) { \
        entries return ZE_RESULT_SUCCESS;                                                      \
    }
#define F(Table, Name) t->pfn##Name = find("ze" #Table #Name);

TABLE(Global, global, F(, InitDrivers))
TABLE(Driver, driver, F(Driver, GetExtensionProperties) F(Driver, GetProperties)
      F(Driver, GetApiVersion))
TABLE(Device, device, F(Device, Get) F(Device, GetProperties) F(Device, GetMemoryProperties)
      F(Device, GetMemoryAccessProperties) F(Device, GetCommandQueueGroupProperties)
      F(Device, CanAccessPeer) F(Device, Synchronize))
TABLE(Context, context, F(Context, Create) F(Context, Destroy) F(Context, MakeMemoryResident)
      F(Context, EvictMemory))
TABLE(CommandList, command_list, F(CommandList, CreateImmediate) F(CommandList, Destroy)
      F(CommandList, GetContextHandle) F(CommandList, GetDeviceHandle) F(CommandList, IsImmediate)
      F(CommandList, ImmediateGetFlags) F(CommandList, AppendBarrier)
      F(CommandList, AppendMemoryFill) F(CommandList, AppendMemoryCopy)
      F(CommandList, AppendMemAdvise) F(CommandList, AppendMemoryPrefetch))
TABLE(EventPool, event_pool, F(EventPool, Create) F(EventPool, Destroy))
TABLE(Event, event, F(Event, Create) F(Event, Destroy) F(Event, QueryStatus)
      F(Event, HostSynchronize) F(Event, HostReset) F(Event, HostSignal))
TABLE(Mem, mem, F(Mem, AllocDevice) F(Mem, AllocHost) F(Mem, AllocShared) F(Mem, Free)
      F(Mem, GetAllocProperties) F(Mem, GetAddressRange))
TABLE(PhysicalMem, physical_mem, F(PhysicalMem, Create) F(PhysicalMem, Destroy))
TABLE(VirtualMem, virtual_mem, F(VirtualMem, QueryPageSize) F(VirtualMem, Reserve)
      F(VirtualMem, Free) F(VirtualMem, Map) F(VirtualMem, Unmap))
