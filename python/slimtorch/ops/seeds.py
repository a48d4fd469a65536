"""Seeds for the dither that follow `torch.manual_seed` and draw nothing from torch's generator."""

import hashlib
import itertools
import threading
from collections.abc import Iterator

import torch
from torch import distributed

SEEDS = 2**63  # as many as an op's integer holds

_local = threading.local()


def _seeding() -> object:
    """An object that each `torch.manual_seed` replaces.

    Seeding again with the same seed can leave the generator's state as it was. It does queue a new
    callback for each accelerator that is not initialised, and no process initialises both of these.
    """
    return [m._lazy_seed_tracker.manual_seed_all_cb for m in (torch.cuda, torch.xpu)]


def fresh_seed() -> int:
    """A hash of the generator's state, the seeds that it has given this thread, and the rank."""
    state = torch.get_rng_state().numpy().tobytes()
    origin = (state, _seeding())
    if getattr(_local, "origin", None) != origin:
        _local.origin, _local.counter = origin, itertools.count()
    rank = (
        distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
    )
    digest = hashlib.sha256(state + f"{next(_local.counter)} {rank}".encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 2


def seeds_from(seed: int) -> Iterator[int]:
    return (number % SEEDS for number in itertools.count(seed, 0x9E3779B97F4A7C15))
