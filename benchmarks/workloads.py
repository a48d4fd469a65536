"""A pretrained model with one batch of real inputs, and its loss."""

import argparse
import pydoc_data.topics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from benchmarks import images, models

VIT = "google/vit-base-patch16-224"
BERT = "google-bert/bert-base-uncased"
GPT = "distilbert/distilgpt2"
LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 128


class Workload(NamedTuple):
    model: Any
    loss: Callable[[], Tensor]


def text_rows(name: str) -> Tensor:
    """Python's language reference, which comes with the interpreter, in rows of tokens."""
    import transformers

    text = " ".join(" ".join(dict.fromkeys(pydoc_data.topics.topics.values())).split())
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    return torch.tensor(ids[: len(ids) // TOKENS * TOKENS]).view(-1, TOKENS)


def _photos(args: argparse.Namespace) -> tuple[Tensor, Tensor]:
    x, y = images.photo_batch(args.data, args.batch)
    return (x.contiguous() if args.contiguous else x).to(args.device), y.to(args.device)


def _timm(args: argparse.Namespace) -> Workload:
    model, (x, y) = models.from_arguments(args), _photos(args)
    if args.contiguous:
        model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    return Workload(model, lambda: F.cross_entropy(model(x), y))


def _with_lora(base: nn.Module) -> Any:
    """As after a little training: at first B is 0, and A has no gradient."""
    import peft

    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))  # type: ignore[arg-type]
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.005)
    return model


def _hugging_face(args: argparse.Namespace) -> Workload:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    kind = {VIT: "ImageClassification", BERT: "SequenceClassification"}.get(args.model, "CausalLM")
    dtype = torch.bfloat16 if args.model == LLAMA else torch.float32
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(args.model, dtype=dtype)
    model.to(args.device).train()
    if args.model == VIT:
        x, y = _photos(args)
        return Workload(model, lambda: F.cross_entropy(model(x).logits, y))
    rows = text_rows(args.model)
    ids = rows[torch.randperm(len(rows))[: args.batch]].to(args.device)
    if args.model == BERT:
        classes = torch.arange(args.batch, device=args.device) % 2
        return Workload(model, lambda: model(ids, labels=classes).loss)
    if args.model != LLAMA:
        return Workload(model, lambda: model(ids, labels=ids, use_cache=False).loss)

    def head(hidden: Tensor) -> Tensor:
        logits = model.lm_head(hidden[:, :-1]).float()
        return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())

    def loss() -> Tensor:
        """The head is checkpointed for every method, which sets the loss's own memory aside."""
        return checkpoint(head, model.model(ids, use_cache=False)[0], use_reentrant=False)

    return Workload(_with_lora(model), loss)


def from_arguments(args: argparse.Namespace) -> Workload:
    return _hugging_face(args) if "/" in args.model else _timm(args)
