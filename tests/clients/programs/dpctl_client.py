"""A dpctl program that knows nothing of usmpool."""

import dpctl
from dpctl.memory import MemoryUSMDevice, MemoryUSMHost, MemoryUSMShared, USMAllocationError

queue = dpctl.SyclQueue("level_zero:gpu")
round_trips = 0
for step, size in enumerate([1, 100, 4096, 70_000, 1 << 20, 5 << 20] * 3):
    data = bytes([step]) * size
    blocks = [kind(size, queue=queue) for kind in (MemoryUSMHost, MemoryUSMDevice, MemoryUSMShared)]
    host, device, shared = blocks
    host.copy_from_host(data)
    device.copy_from_device(host)
    shared.copy_from_device(device)
    kinds = [block.get_usm_type() for block in blocks]
    round_trips += bytes(shared.copy_to_host()) == data and kinds == ["host", "device", "shared"]
print(f"round trips={round_trips}")

try:
    MemoryUSMDevice(2 << 30, queue=queue)
    print("too large=served")
except USMAllocationError:
    print("too large=refused")
