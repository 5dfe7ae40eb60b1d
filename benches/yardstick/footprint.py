#!/usr/bin/env python3
"""Footprint and driver calls on `sim`, beside PyTorch's expandable segments.

usage: footprint.py LIBUSMPOOL [NAME | TRACE.csv.xz ...]

Each trace and workload runs with plain calls, and then as a framework would run it: on one
stream, with work queued on every block and no synchronisation.
"""

import math
import sys
from dataclasses import dataclass
from pathlib import Path

import torch_model
from c_api import Failure, Handle, Pool
from workloads import WORKLOADS, Event, events


@dataclass
class Result:
    ratio: float  # Peak reserved over peak live; infinite if a request failed.
    calls: int


def on_usmpool(
    library: str, trace: list[Event], live: int, is_on_stream: bool, config: str = "1"
) -> Result:
    try:
        pool = Pool(library, config)
    except Failure:
        return Result(math.inf, 0)
    blocks: dict[int, Handle] = {}
    stream = pool.stream() if is_on_stream else None
    try:
        for name, size in trace:
            if size is None:
                pool.free(blocks.pop(name), stream)
            else:
                blocks[name] = pool.alloc(size, stream)
                if stream:
                    pool.touch(blocks[name], stream)
        return Result(pool.stats().peak_reserved / live, pool.stats().driver_calls)
    except Failure:
        return Result(math.inf, pool.stats().driver_calls)
    finally:
        pool.close()


def compare(library: str, trace: list[Event]) -> tuple[Result, Result, Result]:
    """usmpool with plain calls, usmpool on a stream, and PyTorch (a create and a map a page)."""
    model = torch_model.Expandable()
    live = torch_model.replay(trace, model)
    plain, ordered = (on_usmpool(library, trace, live, flag) for flag in (False, True))
    return plain, ordered, Result(model.reserved / live, 2 * model.pages)


def table(library: str, traces: dict[str, list[Event]]) -> dict[str, tuple[Result, Result, Result]]:
    print(f"{'reserved / live, calls':26}{'plain':>18}{'on a stream':>18}{'PyTorch':>18}")
    rows = {}
    for name, trace in traces.items():
        rows[name] = compare(library, trace)
        print(f"{name:26}" + "".join(f"{r.ratio:9.3f}{r.calls:9}" for r in rows[name]), flush=True)
    means = (
        math.prod(r.ratio for r in column) ** (1 / len(rows))
        for column in zip(*rows.values(), strict=True)
    )
    print(f"{'geometric mean':26}" + "".join(f"{mean:9.3f}{'':9}" for mean in means))
    return rows


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    library, wanted = sys.argv[1], set(sys.argv[2:])
    own = sorted((Path(__file__).resolve().parent.parent / "traces").glob("*.csv.xz"))
    given = [Path(name) for name in sorted(wanted) if name.endswith(".csv.xz")]
    wanted |= {path.name.removesuffix(".csv.xz") for path in given}
    paths = own + given
    real = {path.name.removesuffix(".csv.xz"): list(torch_model.read_trace(path)) for path in paths}
    for group in (real, {name: events(work) for name, work in WORKLOADS.items()}):
        if chosen := {name: trace for name, trace in group.items() if not wanted or name in wanted}:
            table(library, chosen)


if __name__ == "__main__":
    main()
