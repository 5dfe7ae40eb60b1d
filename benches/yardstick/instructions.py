#!/usr/bin/env python3
"""Counts the instructions of a warm allocation and its free with callgrind.

usage: instructions.py FOLDER RUST_PAIRS     `make -C benches instructions` builds both.

Each program calls `counted_pairs` twice. A count is all that the second call runs, less its own
loop in C. The profiles stay in FOLDER, for `callgrind_annotate`. A count above its ceiling fails.
"""

import os
import subprocess
import sys
from pathlib import Path

PAIRS = 10_000
SMALL, LARGE = 512, 1 << 20
DROP_IN_CEILING, C_CEILING, RUST_ALLOWANCE = 90, 140, 10
LOOP = "counted_pairs"


def called_by_loop(profile: Path) -> int:
    """In a profile, the line after `calls=` has the inclusive cost of that call."""
    total, is_in_loop = 0, False
    lines = iter(profile.read_text().splitlines())
    for line in lines:
        if line.startswith("fn="):
            is_in_loop = LOOP in line
        elif line.startswith("calls=") and is_in_loop:
            total += int(next(lines).split()[-1])
    if total == 0:
        sys.exit(f"{profile} shows no call from {LOOP}")
    return total


def count(profile: Path, *command: str | int | Path) -> float:
    options = ["--dump-instr=yes", "--compress-strings=no", f"--callgrind-out-file={profile}"]
    # With wildcards, callgrind keeps only one of two options for a function.
    for name in (LOOP, f"rust_pairs::{LOOP}"):
        options += [f"--toggle-collect={name}", f"--zero-before={name}"]
    # A user's settings would change the pools.
    environment = {"PATH": os.environ["PATH"]}
    subprocess.run(
        ["valgrind", "--quiet", "--tool=callgrind", *options, *map(str, command), str(PAIRS)],
        env=environment,
        check=True,
    )
    return called_by_loop(profile) / PAIRS


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    folder, rust = map(Path, sys.argv[1:])
    too_many = []

    def row(name: str, ceiling: float | None, *command: str | int | Path) -> float:
        # Work that comes once in many pairs, such as reading the clock, adds a fraction.
        found = round(count(folder / f"{name}.callgrind", *command), 1)
        print(f"| `{name}` | {found:.1f} | {'-' if ceiling is None else f'{ceiling:g}'} |")
        if ceiling is not None and found > ceiling:
            too_many.append(name)
        return found

    print("| Pair | Instructions | Ceiling |\n|---|--:|--:|")
    umf = folder / "yardstick", folder / "libumf.so.1"
    drop_in = row("drop_in_512", DROP_IN_CEILING, *umf, "pairs")
    row("drop_in_512_by_pointer", DROP_IN_CEILING, *umf, "pairs-by-pointer")
    row("c_512", C_CEILING, folder / "c_pairs", SMALL)
    row("rust_512", round(drop_in + RUST_ALLOWANCE, 1), rust, "plain", SMALL)
    row("rust_owner_512", None, rust, "owner", SMALL)
    row("rust_stream_512", None, rust, "stream", SMALL)
    row("rust_1m", None, rust, "plain", LARGE)
    row("rust_owner_1m", None, rust, "owner", LARGE)
    row("rust_stream_1m", None, rust, "stream", LARGE)
    if too_many:
        sys.exit(f"Above the ceiling: {', '.join(too_many)}. The profiles are in {folder}.")


if __name__ == "__main__":
    main()
