"""Trains a small model on one allocator, and prints its losses, step time and peak reserved bytes.

usage: train.py torch|cupy own|usmpool BACKEND DEVICE
"""

import importlib
import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

# Batches of varying size, so that the allocator has holes to fill.
BATCHES = [256 + 389 * step % 3840 for step in range(60)]
WIDTH = 1024

# A step, which takes a batch size and returns the loss; and the framework's own reserved bytes.
Model = tuple[Callable[[int], float], Callable[[], int]]


def torch_model(torch: Any, device: int) -> Model:
    torch.cuda.set_device(device)
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
    model = nn.Sequential(*layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters())

    def step(batch: int) -> float:
        inputs = torch.randn(batch, WIDTH, device="cuda")
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), inputs.sin())
        loss.backward()
        optimizer.step()
        return loss.item()

    return step, torch.cuda.max_memory_reserved


def cupy_model(cupy: Any, device: int) -> Model:
    cupy.cuda.Device(device).use()
    random = cupy.random.RandomState(0)

    def normal(*shape: int) -> Any:
        return random.standard_normal(shape, dtype=cupy.float32)

    weights = [normal(WIDTH, 4 * WIDTH) / WIDTH**0.5, normal(4 * WIDTH, WIDTH) / WIDTH]

    def step(batch: int) -> float:
        inputs = normal(batch, WIDTH)
        hidden = cupy.tanh(inputs @ weights[0])
        error = hidden @ weights[1] - cupy.sin(inputs)
        weights[0] -= inputs.T @ (error @ weights[1].T * (1 - hidden**2)) * (0.01 / batch)
        weights[1] -= hidden.T @ error * (0.01 / batch)
        return float((error**2).mean())

    return step, cupy.get_default_memory_pool().total_bytes


def train(name: str, allocator: str, backend: str, device: int) -> dict[str, Any]:
    if backend not in ("cuda", "hip"):
        return {"skipped": "the hooks are for cuda and hip"}
    try:
        framework = importlib.import_module(name)
    except ImportError as error:
        return {"skipped": str(error)}
    if not framework.cuda.is_available():
        return {"skipped": f"{name} finds no GPU"}

    pool = None
    if allocator == "usmpool":
        if sys.hexversion < 0x030B0000:
            return {"skipped": "usmpool needs Python 3.11"}
        import usmpool

        pool = usmpool.Pool(backend, "1", devices=[device])
        getattr(usmpool, f"install_{name}_allocator")(pool)
    step, own_reserved = (torch_model if name == "torch" else cupy_model)(framework, device)
    losses, seconds = [], []
    for batch in BATCHES:
        start = time.perf_counter()
        loss = step(batch)
        seconds.append(time.perf_counter() - start)
        losses.append(loss if math.isfinite(loss) else None)
    return {
        "version": framework.__version__,
        "losses": losses,
        "step_ms": 1000 * statistics.median(seconds),
        "peak_reserved_bytes": pool.stats("device").peak_reserved if pool else own_reserved(),
    }


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    print(json.dumps(train(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]))))
