"""Works Python's heap from several threads and across a fork, with `heap.c` preloaded."""

import ctypes
import json
import os
import zlib
from concurrent.futures import ThreadPoolExecutor


def round_trip(count: int) -> bool:
    """Builds, packs and unpacks an object, and says if it is whole and lies in the pool."""
    value = {str(key): list(range(key % 50)) for key in range(count)}
    copy = json.loads(zlib.decompress(zlib.compress(json.dumps(value).encode())))
    return copy == value and bool(ctypes.CDLL(None).is_pooled(ctypes.c_void_p(id(copy))))


with ThreadPoolExecutor(4) as threads:
    print(f"round trips={sum(threads.map(round_trip, range(0, 1200, 100)))}", flush=True)
if os.fork() == 0:
    os._exit(0 if round_trip(500) else 1)
print(f"child={os.wait()[1]}")
