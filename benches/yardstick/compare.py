#!/usr/bin/env python3
"""Runs yardstick.c on several libraries in turn, and prints each workload's best times.

usage: compare.py [--rounds N] NAME=LIB NAME=LIB ...
The first library is the subject; each ratio is the other library's time over the subject's.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

Timings = dict[str, float]


def build(folder: str) -> str:
    binary = f"{folder}/yardstick"
    source = Path(__file__).with_name("yardstick.c")
    subprocess.run(["cc", "-O2", "-o", binary, source, "-lpthread", "-ldl"], check=True)
    return binary


def measure(libraries: dict[str, str], rounds: int) -> dict[str, Timings]:
    best: dict[str, Timings] = {name: {} for name in libraries}
    with tempfile.TemporaryDirectory() as folder:
        binary = build(folder)
        for _ in range(rounds):
            for name, library in libraries.items():
                output = subprocess.check_output([binary, library, "speed"], text=True)
                for workload, ns in map(str.split, output.splitlines()):
                    best[name][workload] = min(float(ns), best[name].get(workload, float("inf")))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("libraries", nargs="+", metavar="NAME=LIB")
    args = parser.parse_args()
    best = measure(dict(pair.split("=", 1) for pair in args.libraries), args.rounds)
    subject, *others = best
    print(f"{'ns per pair':22}{subject:>10}" + "".join(f"{name:>20}" for name in others))
    for workload, ns in best[subject].items():
        cells = (
            f"{best[name][workload]:.1f} ({best[name][workload] / ns:.1f}x)" for name in others
        )
        print(f"{workload:22}{ns:10.1f}" + "".join(f"{cell:>20}" for cell in cells))


if __name__ == "__main__":
    main()
