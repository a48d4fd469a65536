"""Small models and checks for the conversion tests."""

import slimtorch
import torch
import torch.nn.functional as F
from prunable import block, chain, conv, net, perturbed
from slimtorch.graph.copying import stored_tensors
from torch import nn

X = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def residual_block(before, after):
    """As torchvision's: one ReLU serves twice, and the projection runs last."""

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x if self.project is None else self.project(x)
        return self.relu(out)

    stride = after // before
    project = nn.Sequential(conv(before, after, stride=stride), nn.BatchNorm2d(after))
    return net(
        forward,
        project=project if stride > 1 else None,
        conv1=conv(before, after, 3, stride=stride, bias=False),
        bn1=nn.BatchNorm2d(after),
        relu=nn.ReLU(inplace=True),
        conv2=conv(after, after, 3, bias=False),
        bn2=nn.BatchNorm2d(after),
    )


def residual(*widths):
    blocks = [residual_block(*pair) for pair in zip(widths, widths[1:], strict=False)]  # noqa: RUF007
    return nn.Sequential(block(3, widths[0]), *blocks, *chain(widths[-1])[1:])


def dense():
    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = torch.cat([x, layer(x)], 1)
        return self.head(x.mean((2, 3)))

    layers = [nn.Sequential(nn.BatchNorm2d(w), nn.ReLU(), conv(w, 8, 3)) for w in (8, 16, 24)]
    return net(forward, stem=conv(3, 8, 3), layers=nn.ModuleList(layers), head=nn.Linear(32, 4))


def mobile():
    pairs = [(block(16, 16, groups=16), block(16, 16, 1, nn.ReLU6)) for _ in range(2)]
    return nn.Sequential(block(3, 16), *pairs[0], *pairs[1], *chain(16)[1:])


def large_head():
    """No norms, as in the first VGG."""
    return nn.Sequential(
        conv(3, 8, 3), nn.ReLU(), conv(8, 16, 3), nn.ReLU(), nn.MaxPool2d(2), conv(16, 16, 3),
        nn.ReLU(), nn.Flatten(), nn.Linear(256, 128), nn.ReLU(), nn.Dropout(), nn.Linear(128, 16),
        nn.ReLU(), nn.Linear(16, 4),
    )  # fmt: skip


MODELS = {
    "plain": lambda: chain(8, 16, 16, 16, 16),
    "residual": lambda: residual(8, 8, 16, 16),
    "dense": dense,
    "mobile": mobile,
    "large head": large_head,
}


def sample_original():
    return nn.Sequential(
        *chain(4, 4, 8, 8)[:4], *MODELS["large head"]()[7:8], nn.Linear(512, 8), nn.Linear(8, 2)
    )


def trained(name):
    return perturbed(MODELS[name]())


def forms(model, x=X, **options):
    return {row.layer: row.form for row in slimtorch.plan(model, (x,), **options).rows}


def nbytes(model):
    return sum(tensor.nbytes for tensor in stored_tensors(model).values())


def take_a_step(light, x):
    """Every new weight must get a gradient."""
    light.train()
    outputs = torch.utils._pytree.tree_leaves(light(x))
    sum(F.mse_loss(out, torch.randn_like(out)) for out in outputs).backward()
    for module in light.modules():
        if isinstance(module, slimtorch.nn.BinaryConv2d | slimtorch.nn.SeparableBlock):
            grad = next(module.parameters()).grad
            assert grad.isfinite().all()
            assert grad.any()
    torch.optim.Adam(light.parameters(), 1e-3).step()


@torch.no_grad()
def assert_round_trip(model, original, path, x=X):
    slimtorch.save(model.eval(), path)
    loaded = slimtorch.load(original, path).eval()
    assert [type(m).__name__ for m in loaded.modules()] == [
        type(m).__name__ for m in model.modules()
    ]
    assert nbytes(loaded) == nbytes(model)
    torch.testing.assert_close(loaded(x), model(x), rtol=0, atol=0)
    return loaded
