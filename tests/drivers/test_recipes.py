import pytest
import torch

import qfx
from qfx import passes as P
from tests.models import images, residual


def test_the_passes_that_edit_returns_are_the_ones_that_run():
    model, batches, seen = residual(), images(2), []

    def edit(steps):
        recovery = (P.SmoothQuant, P.ClipRanges, P.RoundWeights, P.CorrectBias)
        return [seen.append, *(step for step in steps if not isinstance(step, recovery))]

    edited = qfx.quantize(model, batches, passes=edit)(batches[0])
    assert len(seen) == 1
    assert torch.equal(edited, qfx.quantize(model, batches, effort=0)(batches[0]))
    assert not torch.equal(edited, qfx.quantize(model, batches)(batches[0]))


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ([P.Equalize()], "is a function"),
        (P.Equalize(), "is a function"),
        (lambda steps: steps.reverse(), "must return"),
        (lambda steps: [P.Equalize, *steps], "not classes"),
        (lambda steps: steps[1:], "Run Canonicalize first"),
    ],
)
def test_a_wrong_edit_is_an_error(passes, message):
    with pytest.raises(qfx.Error, match=message):
        qfx.quantize(torch.nn.Linear(4, 2), torch.randn(4, 4), passes=passes)


def test_a_pass_that_needs_a_canonical_graph_can_go_first():
    class Mine(qfx.passes.Pass):
        needs = ("canonical",)

        def run(self, graph):
            seen.append(graph)
            return False

    seen = []
    qfx.quantize(torch.nn.Linear(4, 4), torch.randn(8, 4), passes=lambda steps: [Mine(), *steps])
    assert len(seen) == 1
