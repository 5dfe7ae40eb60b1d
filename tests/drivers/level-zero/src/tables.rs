//! The tables through which the real loader finds the entry points. It answers "unsupported" itself
//! for a slot that stays null.

use crate::status::spec;
use crate::{DRIVER, commands, devices, events, memory, sharing};

/// Each entry is a slot of `ze_ddi.h`, with the version that added it if that came after 1.4.
macro_rules! tables {
    ($($table:ident { $($slot:literal $(since $minor:literal)?: $function:path),* $(,)? })*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $table(loader_version: u32, table: *mut *const ()) -> u32 {
            let version = spec(&DRIVER.lock()).min((loader_version & 0xffff).into());
            $(if version >= [0 $(, $minor)?].into_iter().sum() {
                // SAFETY: a loader of that version has the slot in its table.
                unsafe { table.add($slot).write($function as *const ()) };
            })*
            0
        }
    )*};
}

tables! {
    zeGetGlobalProcAddrTable { 0: devices::zeInit, 1 since 10: devices::zeInitDrivers }
    zeGetDriverProcAddrTable {
        0: devices::zeDriverGet,
        1: devices::zeDriverGetApiVersion,
        2: devices::zeDriverGetProperties,
        4: devices::zeDriverGetExtensionProperties,
    }
    zeGetDeviceProcAddrTable {
        0: devices::zeDeviceGet,
        1: devices::zeDeviceGetSubDevices,
        2: devices::zeDeviceGetProperties,
        5: devices::zeDeviceGetCommandQueueGroupProperties,
        6: devices::zeDeviceGetMemoryProperties,
        7: devices::zeDeviceGetMemoryAccessProperties,
        10: sharing::zeDeviceGetExternalMemoryProperties,
    }
    zeGetContextProcAddrTable {
        0: devices::zeContextCreate,
        1: devices::zeContextDestroy,
        2: devices::zeContextGetStatus,
        4: memory::zeContextMakeMemoryResident,
    }
    zeGetCommandListProcAddrTable {
        1: commands::zeCommandListCreateImmediate,
        2: commands::zeCommandListDestroy,
        6: commands::zeCommandListAppendBarrier,
        8: commands::zeCommandListAppendMemoryCopy,
        9: commands::zeCommandListAppendMemoryFill,
        16: commands::zeCommandListAppendMemoryPrefetch,
        17: commands::zeCommandListAppendMemAdvise,
        18: commands::zeCommandListAppendSignalEvent,
        19: commands::zeCommandListAppendWaitOnEvents,
        28 since 6: commands::zeCommandListHostSynchronize,
    }
    zeGetEventPoolProcAddrTable { 0: events::zeEventPoolCreate, 1: events::zeEventPoolDestroy }
    zeGetEventProcAddrTable {
        0: events::zeEventCreate,
        1: events::zeEventDestroy,
        2: events::zeEventHostSignal,
        3: events::zeEventHostSynchronize,
        4: events::zeEventQueryStatus,
        5: events::zeEventHostReset,
    }
    zeGetMemProcAddrTable {
        0: memory::zeMemAllocShared,
        1: memory::zeMemAllocDevice,
        2: memory::zeMemAllocHost,
        3: memory::zeMemFree,
        4: memory::zeMemGetAllocProperties,
        6: sharing::zeMemGetIpcHandle,
        7: sharing::zeMemOpenIpcHandle,
        8: sharing::zeMemCloseIpcHandle,
        9: memory::zeMemFreeExt,
        10 since 6: sharing::zeMemPutIpcHandle,
    }
    zeGetPhysicalMemProcAddrTable { 0: memory::zePhysicalMemCreate, 1: memory::zePhysicalMemDestroy }
    zeGetVirtualMemProcAddrTable {
        0: memory::zeVirtualMemReserve,
        1: memory::zeVirtualMemFree,
        2: memory::zeVirtualMemQueryPageSize,
        3: memory::zeVirtualMemMap,
        4: memory::zeVirtualMemUnmap,
    }
}

/// The loader refuses a driver that lacks a table, even one with nothing in it.
macro_rules! empty_tables {
    ($prefix:literal: $($name:ident)*) => {$(
        const _: () = {
            #[unsafe(export_name = concat!($prefix, "Get", stringify!($name), "ProcAddrTable"))]
            extern "C" fn leave_empty(_loader_version: u32, _table: *mut ()) -> u32 {
                0
            }
        };
    )*};
}

empty_tables!("ze":
    CommandListExp CommandQueue DeviceExp DriverExp EventExp ExecutableGraph FabricEdgeExp
    FabricVertexExp Fence Graph Image ImageExp Kernel KernelExp MemExp Module ModuleBuildLog
    RTASBuilder RTASBuilderExp RTASParallelOperation RTASParallelOperationExp Sampler
);
empty_tables!("zer": Global);
empty_tables!("zes":
    Device DeviceExp Diagnostics Driver DriverExp Engine FabricPort Fan Firmware FirmwareExp
    Frequency Global Led Memory Overclock PerformanceFactor Power Psu Ras RasExp Scheduler Standby
    Temperature VFManagementExp
);
empty_tables!("zet":
    CommandList CommandListExp Context Debug Device DeviceExp Kernel Metric MetricDecoderExp
    MetricExp MetricGroup MetricGroupExp MetricProgrammableExp MetricQuery MetricQueryPool
    MetricStreamer MetricTracerExp Module TracerExp
);
