// The library that the loader opens as a driver. It only fills the loader's tables, with functions
// from the test process, so that a test and the driver share one simulator.
//
// A table is an array of functions that only grows at its end, so this needs no header. A test
// compiles it again with CHECK_SLOTS, which compares each function's slot with `ze_ddi.h`.

#ifdef CHECK_SLOTS

#define TABLE(Name, name, entries) \
    void check_##name(ze_##name##_dditable_t *t) { entries }
#define F(Table, Name, slot) \
    _Static_assert(offsetof(__typeof__(*t), pfn##Name) == slot * sizeof(void *), #Table #Name);

#else

static void *(*find)(const char *name);

// Called before the loader starts.
void connect_test_driver(void *(*find_function)(const char *name)) { find = find_function; }

#define TABLE(Name, name, entries) \
    int zeGet##Name##ProcAddrTable(int version, void **t) { entries return 0; }
#define F(Table, Name, slot) t[slot] = find("ze" #Table #Name);

#endif

TABLE(Global, global, F(, InitDrivers, 1))
TABLE(Driver, driver, F(Driver, GetExtensionProperties, 4) F(Driver, GetProperties, 2)
      F(Driver, GetApiVersion, 1))
TABLE(Device, device, F(Device, Get, 0) F(Device, GetProperties, 2)
      F(Device, GetMemoryProperties, 6) F(Device, GetMemoryAccessProperties, 7)
      F(Device, GetCommandQueueGroupProperties, 5) F(Device, CanAccessPeer, 12)
      F(Device, Synchronize, 22) F(Device, GetExternalMemoryProperties, 10))
TABLE(Context, context, F(Context, Create, 0) F(Context, Destroy, 1)
      F(Context, MakeMemoryResident, 4) F(Context, EvictMemory, 5))
TABLE(CommandList, command_list, F(CommandList, CreateImmediate, 1) F(CommandList, Destroy, 2)
      F(CommandList, GetContextHandle, 30) F(CommandList, GetDeviceHandle, 29)
      F(CommandList, IsImmediate, 33) F(CommandList, ImmediateGetFlags, 42)
      F(CommandList, AppendBarrier, 6) F(CommandList, AppendMemoryFill, 9)
      F(CommandList, AppendMemoryCopy, 8) F(CommandList, AppendMemAdvise, 17)
      F(CommandList, AppendMemoryPrefetch, 16))
TABLE(EventPool, event_pool, F(EventPool, Create, 0) F(EventPool, Destroy, 1))
TABLE(Event, event, F(Event, Create, 0) F(Event, Destroy, 1) F(Event, QueryStatus, 4)
      F(Event, HostSynchronize, 3) F(Event, HostReset, 5) F(Event, HostSignal, 2))
TABLE(Mem, mem, F(Mem, AllocDevice, 1) F(Mem, AllocHost, 2) F(Mem, AllocShared, 0) F(Mem, Free, 3)
      F(Mem, GetAllocProperties, 4) F(Mem, GetAddressRange, 5))
TABLE(PhysicalMem, physical_mem, F(PhysicalMem, Create, 0) F(PhysicalMem, Destroy, 1)
      F(PhysicalMem, GetProperties, 2))
TABLE(VirtualMem, virtual_mem, F(VirtualMem, QueryPageSize, 2) F(VirtualMem, Reserve, 0)
      F(VirtualMem, Free, 1) F(VirtualMem, Map, 3) F(VirtualMem, Unmap, 4))
