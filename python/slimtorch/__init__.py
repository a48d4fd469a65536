"""slimtorch: train PyTorch models in a fraction of their activation memory."""

from slimtorch.activations.checkpointing import checkpoint
from slimtorch.activations.context import LowSavingWarning, compress_activations
from slimtorch.activations.declaring import tolerates
from slimtorch.activations.report import Report
from slimtorch.activations.trial import CheckResult, check
from slimtorch.ops.packed import PackedTensor
from slimtorch.ops.packing import pack, unpack
from slimtorch.ops.stats import group_stats

__version__ = "0.1.0"

__all__ = [
    "CheckResult",
    "LowSavingWarning",
    "PackedTensor",
    "Report",
    "check",
    "checkpoint",
    "compress_activations",
    "group_stats",
    "pack",
    "tolerates",
    "unpack",
]
