"""Seeds for the dither that follow `torch.manual_seed` and draw nothing from torch's generator."""

import hashlib
import itertools
import threading

import torch

_local = threading.local()


def _seeding() -> object:
    """An object that each `torch.manual_seed` replaces.

    Seeding again with the same seed can leave the generator's state as it was. It does queue a new
    callback for each accelerator that is not initialised, and no process initialises both of these.
    """
    return [m._lazy_seed_tracker.manual_seed_all_cb for m in (torch.cuda, torch.xpu)]


def fresh_seed() -> int:
    """A hash of the generator's state and of how many seeds that state has given this thread."""
    state = torch.get_rng_state().numpy().tobytes()
    origin = (state, _seeding())
    if getattr(_local, "origin", None) != origin:
        _local.origin, _local.counter = origin, itertools.count()
    digest = hashlib.sha256(state + next(_local.counter).to_bytes(8, "little")).digest()
    return int.from_bytes(digest[:8], "little") >> 2
