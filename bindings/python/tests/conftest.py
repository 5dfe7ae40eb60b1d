"""Runs each test that is marked `simulated` in a process that has that driver and no real one."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import SONAMES

IS_CHILD = "USMPOOL_TEST_IS_CHILD"

for name in ("USMPOOL_CONFIG", "UR_L0_USM_ALLOCATOR", "SYCL_PI_LEVEL_ZERO_USM_ALLOCATOR"):
    os.environ.pop(name, None)


def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    marker = pyfuncitem.get_closest_marker("simulated")
    if marker is None or IS_CHILD in os.environ:
        return None
    backend, *commands = marker.args
    built = Path(os.environ["SIMULATED_DRIVERS"], f"libsimdrv_{backend}.so").resolve(strict=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, SONAMES[backend]).symlink_to(built)
        violations = Path(folder, "violations")
        environment = os.environ | {
            IS_CHILD: "1",
            "LD_LIBRARY_PATH": folder,
            "SIMDRV_VIOLATIONS": str(violations),
            # Work runs only when it is waited for, so that a missing wait shows every time.
            f"SIMDRV_{backend.upper()}": ";".join(["set latency-ms 3600000", *commands]),
        }
        child = subprocess.run(
            [sys.executable, "-m", "pytest", "-qs", "-pno:cacheprovider", pyfuncitem.nodeid],
            cwd=pyfuncitem.config.rootpath,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert child.returncode == 0, child.stdout + child.stderr
        assert not violations.exists(), violations.read_text()
    return True
