"""A few of ONNX's own node tests. `bench/coverage/onnx_nodes.py` runs them all."""

import importlib
import random
import re
import warnings

import pytest
from onnx.backend.test.case import node

from bench.coverage import onnx_models
from bench.coverage.onnx_nodes import judge

READ = [
    "convtranspose", "gathernd", "gemm", "logsoftmax", "lrn", "lstm", "pad", "reduce_log_sum_exp",
    "resize", "rmsnormalization", "scatternd", "slice",
]  # fmt: skip
REFUSED = re.compile("lstm_(batchwise|with_peepholes|reverse)|tf_crop|downsample_scales.*corners")


def cases_in(name):
    """Importing one of ONNX's modules generates its tests. All of them would take 10 seconds."""
    with warnings.catch_warnings(action="ignore"):
        start = len(node._NodeTestCases)
        importlib.import_module(f"{node.__name__}.{name}")
    return node._NodeTestCases[start:]


@pytest.mark.parametrize("name", READ)
def test_an_op_is_right_or_refused_and_stays_so_when_captured(name, tmp_path):
    cases = cases_in(name)
    cases = random.Random(0).sample(cases, min(len(cases), 12))
    verdicts = {case.name: judge(case, tmp_path) for case in cases}
    assert {k: v for k, v in verdicts.items() if v[0] in ("wrong", "crashed")} == {}
    right = [case for case in cases if verdicts[case.name][0].startswith("right")]
    assert {k for k, v in verdicts.items() if v[0].startswith("refused")} <= set(
        filter(REFUSED.search, verdicts)
    )
    drawn = right[0]
    assert judge(drawn, tmp_path, capture=True) == verdicts[drawn.name]


@pytest.mark.filterwarnings("ignore:.*batch:qfx.Warning")
def test_an_exported_text_model_equals_onnx_runtime_at_another_length(tmp_path):
    data = onnx_models.exported("BertModel", tmp_path / "model.onnx", dynamo=False)
    assert onnx_models.agreement(tmp_path / "model.onnx", data) > 100
