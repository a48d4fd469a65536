"""The first values of new layers, from the trained layers that they replace."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slimtorch.graph.copying import in_order
from slimtorch.nn import SeparableBlock
from slimtorch.nn.binary import Binary
from slimtorch.partition.survey import Site

LATENT_SIZE = 0.1  # of the floats behind binary weights: a few steps of Adam can turn a sign
# Of its trained scale, for a binary convolution beside a shortcut. It starts out as mostly noise.
QUIET = 0.1


def factors(weight: Tensor, groups: int, rank: int) -> tuple[Tensor, Tensor]:
    """The depthwise and pointwise weights of this rank whose product is nearest to `weight`.

    Depthwise filters have length 1, and a sum that is not negative, so that they agree with a
    shortcut. Past the rank of `weight` they repeat, with nothing to take from them.
    """
    filters, inputs, *kernel = weight.shape
    exact = weight.detach().cpu().to(torch.promote_types(weight.dtype, torch.float32))
    matrices = exact.reshape(groups, filters // groups, inputs, -1).transpose(1, 2)
    basis = torch.linalg.svd(matrices, full_matrices=False).Vh[..., :rank, :]
    basis = torch.where(basis.sum(-1, keepdim=True) < 0, -basis, basis)
    mixing = F.pad(matrices @ basis.mT, (0, rank - basis.size(2)))
    basis = basis[:, :, torch.arange(rank) % basis.size(2)]
    return basis.reshape(-1, 1, *kernel), mixing.transpose(1, 2).reshape(filters, -1, 1, 1)


def _separable(block: SeparableBlock, site: Site) -> None:
    old, rank = site.module, block.depthwise.out_channels // block.in_channels
    depthwise, pointwise = factors(old.weight, old.groups, rank)
    block.depthwise.weight.copy_(depthwise)
    block.pointwise.weight.copy_(pointwise)
    if block.norm is not None:
        state = {name: getattr(site.norm, name) for name in block.norm.state_dict()}
        if old.bias is not None:
            state["running_mean"] = state["running_mean"] - old.bias
        block.norm.load_state_dict(state)
    elif old.bias is not None:
        block.pointwise.bias.copy_(old.bias)


def _binary(block: Binary, site: Site) -> None:
    old, seen, halves = site.module, site.seen, block.halves()
    weights: tuple[Tensor, ...] = (old.weight,)
    if len(halves) > 1:
        weights = factors(old.weight, old.groups, halves[0][1].out_channels // old.in_channels)
    for (threshold, conv, norm), weight in zip(halves, weights, strict=True):
        rows = weight.flatten(1).float()
        size = LATENT_SIZE * rows.size(1) ** 0.5
        conv.weight.copy_(
            (F.normalize(rows, eps=1e-30) * size).clamp(-1, 1).view(conv.weight.shape)
        )
        norm.reset_parameters()
        assert norm.running_var is not None
        norm.running_var.fill_(min(rows.size(1), torch.finfo(norm.running_var.dtype).max))
        norm.weight.fill_(seen.input_size)
        if threshold is not None:
            threshold.reset_parameters()
            threshold.running_spread.fill_(seen.input_size)
    last = halves[-1][2]
    if site.norm is not None:
        last.weight.copy_(site.norm.weight)
        last.bias.copy_(site.norm.bias)
    else:
        last.weight.fill_(seen.output_size)
        last.bias.fill_(seen.output_mean)
    for _, _, norm in halves if block.shortcut else ():
        norm.weight.mul_(QUIET)


@torch.no_grad()
def filled(layer: nn.Module, site: Site) -> nn.Module:
    """The new `layer`, which was on the meta device, with its values."""
    like = site.module.weight
    layer.to_empty(device=like.device)
    for module in layer.modules():
        if isinstance(module, SeparableBlock):
            _separable(module, site)
        elif isinstance(module, Binary):
            _binary(module, site)
    for module in layer.modules():
        if isinstance(module, nn.Conv2d) and like.ndim == 4:
            module.weight.data = in_order(module.weight, like.dim_order())
    if isinstance(site.norm, nn.SyncBatchNorm):
        return nn.SyncBatchNorm.convert_sync_batchnorm(layer, site.norm.process_group)
    return layer
