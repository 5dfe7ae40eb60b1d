#!/usr/bin/env python3
"""A model of the placement policy of PyTorch's CUDA caching allocator.

    torch_model.py TRACE.csv.xz [...]

One stream, default settings, unlimited device memory, so nothing is ever released and the
peak reserved is the final reserved. "Live" is the sum of the sizes requested, before rounding.
"""

import bisect
import lzma
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from workloads import Event

MIB = 1 << 20
Block = tuple[bool, int, int]  # Whether it is in the small pool, its start and its size.


def round_up(n: int, unit: int) -> int:
    return -(-n // unit) * unit


def read_trace(path: Path) -> Iterator[Event]:
    """Yields (id, size) for an allocation and (id, None) for a free."""
    with lzma.open(path, "rt") if path.suffix == ".xz" else path.open() as f:
        if f.readline().strip() != "op,id,size":
            raise ValueError(f"{path}: the header is not op,id,size")
        for line in f:
            op, ident, size = line.strip().split(",")
            yield int(ident), (int(size) if op == "a" else None)


class Holes:
    """The free ranges of one pool. Ranges that touch are merged when added."""

    def __init__(self) -> None:
        self.by_size: list[tuple[int, int]] = []
        self.size_at: dict[int, int] = {}
        self.start_before: dict[int, int] = {}

    def remove(self, start: int) -> int:
        size = self.size_at.pop(start)
        del self.start_before[start + size]
        del self.by_size[bisect.bisect_left(self.by_size, (size, start))]
        return size

    def add(self, start: int, size: int) -> int:
        if start + size in self.size_at:
            size += self.remove(start + size)
        if start in self.start_before:
            start = self.start_before[start]
            size += self.remove(start)
        self.size_at[start], self.start_before[start + size] = size, start
        bisect.insort(self.by_size, (size, start))
        return start

    def fitting(self, size: int) -> list[int]:
        """Starts of the two smallest holes that fit; of equal holes, the lowest comes first."""
        i = bisect.bisect_left(self.by_size, (size, -1))
        return [start for _, start in self.by_size[i : i + 2]]


class Default:
    """Every miss is one cudaMalloc of a separate segment.

    Ties between equal holes go to the lower address, and the driver picks the addresses, so
    `order` says where new segments land: "up", "down", or a function giving each address.
    """

    def __init__(self, order: str | Callable[[int], int] = "up") -> None:
        self.pools, self.order = {True: Holes(), False: Holes()}, order
        self.reserved = self.driver_calls = 0

    def choose(self, small: bool, size: int) -> int:
        fits = self.pools[small].fitting(size)
        if fits:
            return fits[0]
        grow = 2 * MIB if small else 20 * MIB if size < 10 * MIB else round_up(size, 2 * MIB)
        self.reserved += grow
        self.driver_calls += 1
        if callable(self.order):
            slot = self.order(self.driver_calls)
        else:
            slot = self.driver_calls if self.order == "up" else (1 << 30) - self.driver_calls
        return self.pools[small].add(slot << 44, grow)  # far apart, so segments never merge

    def worth_splitting(self, small: bool, rest: int) -> bool:
        return rest >= 512 if small else rest > MIB

    def allocate(self, request: int) -> Block:
        size = round_up(request, 512)
        small = size <= MIB
        start = self.choose(small, size)
        have = self.pools[small].remove(start)
        if self.worth_splitting(small, have - size):
            self.pools[small].add(start + size, have - size)
            have = size
        return small, start, have

    def free(self, block: Block) -> None:
        small, start, size = block
        self.pools[small].add(start, size)


class Expandable(Default):
    """expandable_segments:True. Each pool is one address range that grows at its end, in
    2 MiB (small) or 20 MiB (large) pages. The hole at the end is used only if no other fits."""

    def __init__(self) -> None:
        super().__init__()
        self.end, self.pages = {True: 0, False: 0}, 0

    def choose(self, small: bool, size: int) -> int:
        pool, end = self.pools[small], self.end[small]
        tail = pool.start_before.get(end, end)
        fits = pool.fitting(size)
        if fits:
            return fits[-1] if fits[0] == tail else fits[0]
        page = 2 * MIB if small else 20 * MIB
        grow = round_up(size - pool.size_at.get(tail, 0), page)
        self.end[small] += grow
        self.reserved += grow
        self.driver_calls += 1  # one growth step; it creates and maps each page separately
        self.pages += grow // page
        return pool.add(end, grow)

    def worth_splitting(self, small: bool, rest: int) -> bool:
        return rest >= 512


def replay(events: Iterable[Event], model: Default) -> int:
    """Runs the events through the model and returns the peak of live bytes."""
    blocks: dict[int, tuple[int, Block]] = {}
    live = peak = 0
    for ident, size in events:
        if size is None:
            size, block = blocks.pop(ident)
            model.free(block)
            live -= size
        else:
            blocks[ident] = size, model.allocate(size)
            live += size
            peak = max(peak, live)
    return peak


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for path in sys.argv[1:]:
        events = list(read_trace(Path(path)))
        for mode, model in (("default", Default()), ("expandable", Expandable())):
            peak = replay(events, model)
            print(
                f"{path} mode={mode} peak_reserved={model.reserved} peak_live={peak} "
                f"ratio={model.reserved / max(peak, 1):.4f} driver_allocs={model.driver_calls}"
                + (f" pages={model.pages}" if isinstance(model, Expandable) else "")
            )


if __name__ == "__main__":
    main()
