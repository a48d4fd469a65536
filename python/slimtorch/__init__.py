"""slimtorch: activation compression, filter pruning and binary layers for PyTorch."""

from slimtorch import nn
from slimtorch.activations.checkpointing import checkpoint
from slimtorch.activations.context import LowSavingWarning, compress_activations
from slimtorch.activations.declaring import tolerates
from slimtorch.activations.report import Report
from slimtorch.activations.trial import CheckResult, check
from slimtorch.activations.tuning import TuneResult, tune_threshold
from slimtorch.activations.wrapper import context_of, unwrap, wrap
from slimtorch.graph.tracing import TraceError
from slimtorch.nn.freezing import freeze
from slimtorch.ops.binary_conv import binary_conv2d
from slimtorch.ops.packed import PackedTensor
from slimtorch.ops.packing import pack, unpack
from slimtorch.ops.scores import filter_scores
from slimtorch.ops.stats import group_stats
from slimtorch.pruning.pruner import FilterPruner
from slimtorch.pruning.report import PruningReport, StepResult
from slimtorch.serialization.files import load, save

__version__ = "0.3.0"

__all__ = [
    "CheckResult",
    "FilterPruner",
    "LowSavingWarning",
    "PackedTensor",
    "PruningReport",
    "Report",
    "StepResult",
    "TraceError",
    "TuneResult",
    "binary_conv2d",
    "check",
    "checkpoint",
    "compress_activations",
    "context_of",
    "filter_scores",
    "freeze",
    "group_stats",
    "load",
    "nn",
    "pack",
    "save",
    "tolerates",
    "tune_threshold",
    "unpack",
    "unwrap",
    "wrap",
]
