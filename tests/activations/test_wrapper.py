"""A wrapped model compresses by itself, and is otherwise the model that it was."""

import copy
import gc
import inspect
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import slimtorch
import torch
from steps import forms, gradients, images, project, same, small_cnn
from torch import nn
from torch._dynamo.testing import CompileCounter


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = small_cnn()

    def forward(self, x, during=None):
        y = self.body(x)
        return y if during is None else y + during()


def grads(model, x, context=None):
    return gradients(lambda: project(model(x)), model.parameters(), context)[1]


def report(model):
    return slimtorch.context_of(model).report()


def test_it_equals_the_context_and_unwrap_undoes_it(device):
    model, x = Net().to(device), images(device)
    attributes, keys = set(vars(model)), list(model.state_dict())
    signature, text = inspect.signature(model.forward), repr(model)
    saved = slimtorch.compress_activations(0.3, exclude="body.4")
    exact, compressed = grads(model, x), grads(model, x, saved)

    assert slimtorch.wrap(model, 0.3, exclude="body.4") is model
    assert same(grads(model, x), compressed)
    assert not same(compressed, exact)
    assert report(model) == saved.report()
    assert "body.1" in report(model).by_layer()
    assert (list(model.state_dict()), repr(model)) == (keys, text)
    assert (inspect.signature(model.forward), str(type(model))) == (signature, str(Net))

    assert slimtorch.unwrap(model) is model
    assert (type(model), set(vars(model))) == (Net, attributes)
    assert same(grads(model, x), exact)


def test_wrapping_again_replaces_the_settings():
    model, x, saved = Net(), images(), slimtorch.compress_activations(0)
    exact = grads(model, x)
    slimtorch.wrap(slimtorch.wrap(model), saved)
    assert slimtorch.context_of(model) is saved
    assert same(grads(model, x), exact)
    assert type(slimtorch.unwrap(model)) is Net


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m, 0)), through_torch_save]
)
def test_a_copy_runs_its_own_weights_with_its_own_context(duplicate):
    model, x = Net(), images()
    slimtorch.wrap(model, exclude=model.body[8])
    model(x)
    before, twin = report(model), duplicate(model)
    nn.init.zeros_(twin.body[8].weight)
    assert (twin(x[:4]).view(4, 4, -1) == twin.body[8].bias[:, None]).all()
    assert report(model) == before != report(twin)
    assert "packed" in forms(report(twin))
    model(x[:4])
    assert report(twin) == report(model)  # so the twin excludes its own layer
    assert type(slimtorch.unwrap(twin)) is Net


def test_a_replica_runs_its_own_weights_and_warns():
    model, x = slimtorch.wrap(nn.Linear(4, 4, bias=False)), torch.ones(1, 4)
    replica = model._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.eye(4), None
    with pytest.warns(slimtorch.LowSavingWarning, match="DistributedDataParallel"):
        assert torch.equal(replica(x), x)


def test_a_slice_of_a_wrapped_sequential_is_not_wrapped():
    model = slimtorch.wrap(small_cnn())
    assert model[:2](images()).shape == (8, 16, 32, 32)
    assert not report(model).rows


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_the_context_closes_on_any_exception(kind):
    def fail():
        raise kind

    model, x = Net(), images()
    other = copy.deepcopy(model)
    exact, compressed = grads(other, x), grads(slimtorch.wrap(model), x)
    with pytest.raises(kind):
        model(x, fail)
    assert same(grads(other, x), exact)
    assert same(grads(model, x), compressed)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_leaves_the_context_alone(mode):
    model, x = slimtorch.wrap(Net()), images()
    model(x)
    before = report(model)
    modes = []
    with mode():
        model(x, lambda: modes.append(torch.overrides._get_current_function_mode()) or 0)
    assert (modes, report(model)) == ([None], before)


def test_a_model_that_calls_itself():
    model, x = slimtorch.wrap(Net()), images()
    model(x)
    once = report(model).bytes_before
    model(x, lambda: model(x)).sum().backward()
    assert report(model).bytes_before == 2 * once


def test_a_wrapped_part_keeps_its_own_settings():
    model, x = Net(), images()
    exact = grads(model, x)
    slimtorch.wrap(model.body, 0)
    assert same(grads(slimtorch.wrap(model), x), exact)
    assert "1" in report(model.body).by_layer()


def test_a_second_thread_runs_exactly_and_warns():
    model, x = Net().eval(), images()
    exact, compressed = grads(model, x), grads(slimtorch.wrap(model), x)
    seen = []
    with ThreadPoolExecutor(1) as pool:
        with pytest.warns(slimtorch.LowSavingWarning, match="another thread"):
            model(x, lambda: seen.append(pool.submit(grads, model, x).result()) or 0)
        assert same(seen[0], exact)
        assert same(pool.submit(grads, model, x).result(), compressed)


def test_a_deleted_model_is_freed_without_the_collector():
    slimtorch.wrap(Net())(images())  # torch's first imports keep their callers' frames
    model = Net()
    slimtorch.wrap(model, exclude=model.body[0])(images()).sum().backward()
    references = weakref.ref(model), weakref.ref(model.body[0].weight)
    gc.disable()
    try:
        del model
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore::slimtorch.LowSavingWarning")
@pytest.mark.parametrize("build", [Net, small_cnn])
@pytest.mark.parametrize("order", ["outside", "inside", "in place"])
def test_torch_compile(build, order):
    torch.compiler.reset()
    model, x, graphs = build().eval(), images(), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    exact, saved, expected = grads(model, x), slimtorch.compress_activations(0), 1
    if order == "outside":
        model = torch.compile(slimtorch.wrap(model, saved), backend=backend)
    elif order == "inside":
        model = slimtorch.wrap(torch.compile(model, backend=backend, fullgraph=True), saved)
    else:
        # Before torch 2.14, `compile()` makes no graph of a class from torch.nn, wrapped or not.
        plain, counter = build().eval(), CompileCounter()
        plain.compile(backend=counter)
        plain(x)
        expected = counter.frame_count
        assert expected == 1 or (build is small_cnn and torch.__version__ < "2.14")
        slimtorch.wrap(model, saved).compile(backend=backend, fullgraph=expected == 1)
    for _ in range(3):
        torch.testing.assert_close(grads(model, x), exact)
    assert len(graphs) == expected
    assert saved.report().bytes_before > 0


def test_a_copy_of_a_wrapped_compiled_model_is_wrapped():
    model = slimtorch.wrap(torch.compile(Net(), backend="eager"))
    assert slimtorch.context_of(copy.deepcopy(model)) is not slimtorch.context_of(model)


def test_models_of_one_class_share_compiled_code():
    assert type(slimtorch.wrap(Net())) is type(slimtorch.wrap(Net()))


def test_export_sees_the_plain_model():
    model, x = slimtorch.wrap(Net().eval()), images()
    exported = torch.export.export(model, (x,))
    assert not report(model).rows
    assert torch.equal(exported.module()(x), model(x))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda m: slimtorch.wrap(m, -1), ValueError, "threshold.*-1"),
        (lambda m: slimtorch.wrap(m, treshold=1), TypeError, "treshold"),
        (
            lambda m: slimtorch.wrap(m, slimtorch.compress_activations(), exclude="a"),
            TypeError,
            "both.*exclude",
        ),
        (lambda m: slimtorch.wrap(m.forward), TypeError, "model must be an nn.Module, got method"),
        (lambda m: slimtorch.wrap(nn.ModuleList([m])), TypeError, "forward, got a ModuleList"),
        (lambda _: slimtorch.wrap(nn.LazyLinear(4)), TypeError, "keep its class, got a LazyLinear"),
        (lambda m: slimtorch.wrap(torch.fx.symbolic_trace(m.body)), TypeError, "keep its class"),
        (slimtorch.unwrap, ValueError, "must be wrapped, got a Net"),
        (
            lambda m: slimtorch.context_of(nn.Sequential(m, slimtorch.wrap(Net()))),
            ValueError,
            r"parts of it are: \['1'\]",
        ),
    ],
)
def test_bad_input_leaves_the_model_as_it_was(call, kind, message):
    model = Net()
    attributes = set(vars(model))
    with pytest.raises(kind, match=message):
        call(model)
    assert (type(model), set(vars(model))) == (Net, attributes)


@pytest.mark.filterwarnings("ignore::slimtorch.LowSavingWarning")
@pytest.mark.parametrize("lora", [False, True])
def test_the_hugging_face_trainer_in_mixed_precision(tmp_path, lora):
    import peft
    import transformers

    config = transformers.BertConfig(
        vocab_size=64, hidden_size=64, num_hidden_layers=2, num_attention_heads=2,
        intermediate_size=128, hidden_dropout_prob=0, attention_probs_dropout_prob=0,
    )  # fmt: skip
    plain = transformers.BertForSequenceClassification(config)
    if lora:
        plain = peft.get_peft_model(plain, peft.LoraConfig(task_type="SEQ_CLS"))
    model = slimtorch.wrap(copy.deepcopy(plain))
    data = [
        {"input_ids": torch.randint(32, (32,)) + i % 2 * 32, "labels": i % 2, "unused": "text"}
        for i in range(16)
    ]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=8, learning_rate=2e-3, bf16=True, use_cpu=True, report_to=[]
    )
    exact, compressed = (
        transformers.Trainer(m, arguments, train_dataset=data).train().training_loss
        for m in (plain, model)
    )
    assert compressed != exact
    assert compressed == pytest.approx(exact, rel=0.03)
    layers = report(model).by_layer()
    assert any("layer.1." in name and "packed" in forms(own) for name, own in layers.items())
    assert type(slimtorch.unwrap(model)) is type(plain)
    assert model(data[0]["input_ids"][None]).logits.dtype == torch.float32  # accelerate's forward
