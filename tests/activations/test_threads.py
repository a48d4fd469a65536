"""What one thread does, in a context or in the compiler, leaves the others alone."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from slimtorch import compress_activations, context_of, wrap
from steps import images, leaf, project, same, small_cnn
from torch import nn
from torch.utils.checkpoint import checkpoint


@contextlib.contextmanager
def a_context_in_another_thread():
    saved = compress_activations()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(saved.__enter__).result()
        try:
            yield
        finally:
            pool.submit(saved.__exit__, None, None, None).result()


@pytest.mark.filterwarnings("ignore::slimtorch.LowSavingWarning")
@pytest.mark.parametrize("settings", [{"threshold": 0.3}, {"ratio": 8}])
def test_threads_that_share_a_model_get_what_each_gets_alone(settings):
    model = small_cnn().eval()
    jobs = [(images(count=8), ()), (images(count=12), "8")]

    def work(x, exclude, meet=lambda: None):
        saved, results = compress_activations(**settings, exclude=exclude), []
        for _ in range(10):
            with saved:
                meet()
                loss = project(model(x))
                meet()
            results.append((torch.autograd.grad(loss, list(model.parameters())), saved.report()))
        return results

    def alone(job):
        with ThreadPoolExecutor(1) as pool:  # a new thread counts its seeds from the start
            return pool.submit(work, *job).result()

    barrier = threading.Barrier(2, timeout=60)
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda job: work(*job, barrier.wait), jobs))
    for found, wanted in zip(together, map(alone, jobs), strict=True):
        assert all(same(a[0], b[0]) and a[1] == b[1] for a, b in zip(found, wanted, strict=True))


def test_a_thread_that_compiles_does_not_stop_compression():
    model, x = wrap(small_cnn(), exclude="8"), images()
    reports = []

    def work():
        model(x)
        reports.append(context_of(model).report())

    def backend(graph, _):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(work).result()
        return graph

    work()
    torch.compiler.reset()
    torch.compile(lambda x: x + 1, backend=backend)(x)
    alone, beside = reports
    assert beside == alone


class Square(nn.Module):
    """Its input and its weights have one shape, so a checkpoint cannot tell if they are swapped."""

    def __init__(self, hooked):
        super().__init__()
        self.first, self.last = nn.Linear(64, 64), nn.Linear(64, 64)
        if hooked:
            self.last.register_forward_hook(lambda module, args, result: result * 2)

    def forward(self, x):
        return self.last(self.first(x).tanh())


@pytest.mark.parametrize(("own", "hooked"), [(False, False), (True, False), (True, True)])
def test_a_checkpoint_around_compiled_code_beside_another_context(own, hooked):
    torch.compiler.reset()
    model, x = Square(hooked), leaf(64, 64)
    leaves, run = (
        [x, *model.parameters()],
        torch.compile(model, backend="aot_eager", fullgraph=True),
    )
    exact = torch.autograd.grad(project(model(x)), leaves)
    with (
        a_context_in_another_thread(),
        compress_activations(0) if own else contextlib.nullcontext(),
    ):
        loss = project(checkpoint(run, x, use_reentrant=False))
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), exact)


def test_a_checkpoint_around_code_that_a_context_has_compiled():
    torch.compiler.reset()
    model, x = Square(hooked=False), leaf(64, 64)
    leaves, run = [x, *model.parameters()], torch.compile(model, backend="aot_eager")
    exact = torch.autograd.grad(project(model(x)), leaves)
    with compress_activations(0):
        run(x)
        loss = project(checkpoint(run, x, use_reentrant=False))
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), exact)
