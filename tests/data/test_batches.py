import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import qfx
from qfx.data.batches import Batches


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)

    def forward(self, x, mask=None, *, gain=1.0):
        y = self.fc(x) * gain
        return {"y": y if mask is None else y * mask, "x": x}


@pytest.mark.parametrize(
    "source",
    [
        lambda x, y: x,
        lambda x, y: x.numpy(),
        lambda x, y: {"input": x, "label": y},
        lambda x, y: (batch for batch in [x]),
        lambda x, y: [(x.numpy(), y.numpy())],
        lambda x, y: DataLoader(TensorDataset(x, y), batch_size=len(x)),
    ],
)
def test_every_form_of_data_gives_the_same_model(source):
    model, x = nn.Linear(4, 3), torch.randn(8, 4)
    expected = qfx.quantize(model, [x])(x)
    assert torch.equal(qfx.quantize(model, source(x, torch.arange(8)))(x), expected)


def test_labels_that_would_land_on_an_optional_parameter_ask_for_inputs():
    model, data = Masked(), [(torch.randn(8, 4), torch.arange(8))]
    with pytest.raises(qfx.Error, match=r"labels.*'mask'.*inputs="):
        qfx.quantize(model, data)
    q = qfx.quantize(model, data, inputs=lambda batch: batch[0])
    torch.testing.assert_close(q(data[0][0]), model(data[0][0]), atol=0.05, rtol=0)


def test_the_graph_takes_the_models_arguments_by_position_or_name():
    model, x, mask = Masked(), torch.randn(8, 4), torch.rand(8, 3)
    q = qfx.quantize(model, [{"mask": mask, "x": x}])
    torch.testing.assert_close(q(x, mask), model(x, mask), atol=0.05, rtol=0)
    assert torch.equal(q(x, mask)["y"], q(mask=mask, x=x, gain=1.0)["y"])
    with pytest.raises(qfx.Error, match=r"captured with gain=1\.0"):
        q(x, mask, gain=2.0)
    with pytest.raises(qfx.Error, match="the argument 'mask'"):
        q(x)


def test_a_generator_is_replayed_from_disk_and_not_from_memory():
    alive = []

    def generate():
        for i in range(4):
            alive.append(weakref.ref(x := torch.full((2, 4), float(i))))
            yield x

    batches = Batches(generate(), nn.Linear(4, 3))
    next(iter(batches))
    for _ in range(2):
        assert [int(call.args[0][0, 0]) for call in batches] == [0, 1, 2, 3]
    gc.collect()
    assert [ref() for ref in alive] == [None] * 4
