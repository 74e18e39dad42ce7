"""What `forward` writes into its arguments is written, or the model is refused."""

import collections
import copy
import dataclasses
import functools
import types
import warnings

import pytest
import torch
import transformers
from torch import nn

import qfx
from qfx.ir.calls.tree import tensors_in
from tests.models import sqnr

Pair = collections.namedtuple("Pair", "keys values")


class Writer(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.fc, self.write = nn.Linear(8, 8), write

    def forward(self, x, memory):
        y = self.fc(x)
        self.write(memory, y)
        return y.tanh()


@dataclasses.dataclass(slots=True)
class Slots:
    last: object = None


def ones(rows=4):
    return torch.ones(rows, 8)


REPLACED = {
    "dict": (lambda: {"a": ones(), "b": ones()}, lambda m, y: m.update(b=m["b"] + y)),
    "swap": (lambda: [ones(), -ones()], lambda m, y: m.reverse()),
    "tuples": (
        lambda: [Pair(ones(), ones())],
        lambda m, y: m.__setitem__(0, Pair(m[0].values, m[0].keys * y)),
    ),
    "object": (
        lambda: types.SimpleNamespace(layers=[Slots(ones())]),
        lambda m, y: setattr(m.layers[0], "last", m.layers[0].last - y),
    ),
    "window": (lambda: collections.deque([ones(), -ones()], 2), lambda m, y: m.append(y)),
    "in place": (lambda: Slots(ones()), lambda m, y: m.last.add_(y)),
}

REFUSED = {
    "append": (list, lambda m, y: m.append(y)),
    "new key": (dict, lambda m, y: m.update(y=y)),
    "delete": (lambda: {"a": ones()}, lambda m, y: m.pop("a")),
    "counter": (lambda: {"inner": {"n": 0}}, lambda m, y: m["inner"].update(n=m["inner"]["n"] + 1)),
    "first attribute": (types.SimpleNamespace, lambda m, y: setattr(m, "y", y)),
    "slot": (Slots, lambda m, y: setattr(m, "last", y)),
    "list in an object": (lambda: Slots([]), lambda m, y: m.last.append(y)),
    "deque": (collections.deque, lambda m, y: m.append(y)),
    "set": (set, lambda m, y: m.add("seen")),
    "defaultdict": (lambda: collections.defaultdict(list), lambda m, y: m["y"].append(y)),
    "Counter": (collections.Counter, lambda m, y: m.update(["calls"])),
}


@pytest.mark.parametrize("name", REPLACED)
@torch.no_grad()
def test_a_tensor_that_forward_replaces_is_replaced_call_after_call(name, tmp_path):
    make, write = REPLACED[name]
    model, batches = Writer(write), [(torch.randn(4, 8), make()) for _ in range(8)]
    quantized = qfx.quantize(model, batches)
    qfx.compare(model, quantized, batches)
    for _, memory in batches:
        torch.testing.assert_close(tensors_in(memory), tensors_in(make()))
    qfx.save(quantized, tmp_path / "a.qfx")
    with warnings.catch_warnings(action="ignore"):  # PyTorch does a write in place.
        lowered = qfx.lower(quantized)
    again = qfx.capture(quantized, batches[0])
    for graph in (quantized, qfx.load(tmp_path / "a.qfx"), again, lowered):
        expected, actual = make(), make()
        for x, _ in batches[:3]:
            assert sqnr(model(x, expected), graph(x, memory=actual)) > 30
        for a, b in zip(tensors_in(expected), tensors_in(actual), strict=True):
            assert sqnr(a, b) > 30


@pytest.mark.parametrize("name", REFUSED)
@torch.no_grad()
def test_any_other_write_is_refused_and_left_to_python_by_partial(name):
    make, write = REFUSED[name]
    model, batches = Writer(write), [(torch.randn(4, 8), make()) for _ in range(3)]
    with pytest.raises(qfx.Error, match=r"(?s)`memory.*Return the new value.*partial=True"):
        qfx.quantize(model, batches)
    quantized = qfx.quantize(model, batches, partial=True)
    assert list(quantized.parts) == ["fc"]
    assert [repr(memory) for _, memory in batches] == [repr(make())] * 3
    quantized(batches[0][0], memory := make())
    assert repr(memory) != repr(make())


def test_a_write_to_a_container_that_is_given_twice_is_an_error():
    model, part = Writer(lambda m, y: m[0].update(a=y)), {"a": ones()}
    graph = qfx.capture(model, (ones(), [part, dict(part)]))
    with pytest.raises(qfx.Error, match="given twice"):
        graph(ones(), [part, part])


def test_a_callback_that_keeps_a_tensor_is_refused():
    kept = []
    for callback in (kept.append, lambda y: kept.append(y), functools.partial(list.append, kept)):
        with pytest.raises(qfx.Error, match="its argument `memory"):
            qfx.capture(Writer(lambda m, y: m(y)), (ones(), callback))
    assert kept == []


def test_an_object_that_is_only_read_keeps_its_identity():
    class Options:
        @functools.cached_property
        def gain(self):
            return 2.0

    def read(memory, y):
        y *= memory.gain if memory is options else 0

    options = Options()
    model = Writer(read)
    graph = qfx.capture(model, (ones(), options))
    torch.testing.assert_close(graph(ones(), options), model(ones(), options))


@torch.no_grad()
def test_a_language_models_cache_grows_in_the_callers_own_object():
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(50, (2, 5))
    prompt = qfx.capture(model, {"input_ids": ids, "use_cache": True})
    cache = prompt(input_ids=ids, use_cache=True).past_key_values
    step = {"input_ids": ids[:, :1], "use_cache": True}
    graph = qfx.capture(model, step | {"past_key_values": cache})
    assert cache.get_seq_length() == 5
    expected = model(**step, past_key_values=copy.deepcopy(cache))
    torch.testing.assert_close(graph(**step, past_key_values=cache).logits, expected.logits)
    torch.testing.assert_close(tensors_in(cache), tensors_in(expected.past_key_values))
    empty = transformers.DynamicCache(config=config)
    with pytest.raises(qfx.Error, match="past_key_values"):
        qfx.capture(model, step | {"past_key_values": empty})
    assert tensors_in(empty) == []
