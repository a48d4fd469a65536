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
from slimtorch.partition.conversion import convert
from slimtorch.partition.finetuning import clip_weights, fine_tune, parameter_groups
from slimtorch.partition.planning import plan
from slimtorch.partition.report import Plan
from slimtorch.partition.selection import SplitResult, select_split
from slimtorch.pruning.pruner import FilterPruner
from slimtorch.pruning.report import PruningReport, StepResult
from slimtorch.serialization.files import load, save

__version__ = "0.4.0"

__all__ = [
    "CheckResult",
    "FilterPruner",
    "LowSavingWarning",
    "PackedTensor",
    "Plan",
    "PruningReport",
    "Report",
    "SplitResult",
    "StepResult",
    "TraceError",
    "TuneResult",
    "binary_conv2d",
    "check",
    "checkpoint",
    "clip_weights",
    "compress_activations",
    "context_of",
    "convert",
    "filter_scores",
    "fine_tune",
    "freeze",
    "group_stats",
    "load",
    "nn",
    "pack",
    "parameter_groups",
    "plan",
    "save",
    "select_split",
    "tolerates",
    "tune_threshold",
    "unpack",
    "unwrap",
    "wrap",
]
