import collections
import contextlib
import functools
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import onnx
import onnx.parser
import onnxruntime
import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn

import qfx
from qfx.formats import checksum
from qfx.formats import qfx_file as saved
from qfx.formats.pt2 import read_pt2
from qfx.ir.numbers.annotations import reason_of
from qfx.ir.numbers.reasons import Cause
from qfx.ir.state import State
from tests.converters import harness
from tests.models import Function, images, residual, sqnr

FORMATS = Path(__file__).with_name("saved")
Pair = collections.namedtuple("Pair", "scores features")


@pytest.fixture(scope="module")
def graph():
    torch.manual_seed(0)
    return qfx.quantize(residual(), images(), exclude="fc")


@pytest.fixture
def file(graph, tmp_path):
    qfx.save(graph, tmp_path / "model.qfx")
    return tmp_path / "model.qfx"


def rewrite(path, change, version="2"):
    """Edit a file's graph, and give it a right checksum."""
    with safetensors.safe_open(path, "pt") as file:
        document = json.loads(file.metadata()["qfx.graph"])
    tensors = safetensors.torch.load(path.read_bytes())
    change(document)
    text = json.dumps(document)
    metadata = {"qfx.version": version, "qfx.graph": text, checksum.KEY: checksum.BLANK}
    safetensors.torch.save_file(tensors, path, metadata)
    checksum.seal(path)


def first_call(document):
    return next(node for node in document["nodes"] if node["kind"] == "call_function")


def test_a_loaded_graph_is_the_same_in_results_and_reports(graph, file):
    loaded, x = qfx.load(file), torch.randn(7, 3, 12, 12)
    assert torch.equal(loaded(x=x), graph(x))
    assert torch.equal(qfx.lower(loaded)(x), qfx.lower(graph)(x))
    assert qfx.inspect(loaded) == qfx.inspect(graph)


@pytest.mark.parametrize(
    "name", ["fills", "ranges", "splits", "writes", "where", "peaks", "lookups"]
)
def test_float_graphs_keep_their_ops(name, tmp_path):
    qfx.save(harness.captured(name), tmp_path / "a.qfx")
    x = harness.sample(name, 3)
    expected = harness.captured(name)(x)
    torch.testing.assert_close(qfx.load(tmp_path / "a.qfx")(x), expected, rtol=0, atol=0)


def test_results_keep_their_structure_without_their_classes(tmp_path):
    model = Function(lambda x, fc: {"pair": Pair(fc(x), x), 3: [None, x]}, nn.Linear(4, 2))
    x = torch.randn(5, 4)
    q = qfx.quantize(model, x)
    qfx.save(q, tmp_path / "a.qfx")
    result = qfx.load(tmp_path / "a.qfx")(x)
    assert torch.equal(result["pair"].scores, q(x)["pair"][0])
    assert result[3][0] is None


def test_a_file_is_a_quarter_of_the_float_size_and_needs_no_source(tmp_path):
    model = Function(lambda x, fc: fc(x), nn.Linear(1024, 1024))
    qfx.save(qfx.quantize(model, torch.randn(4, 1024), effort=0), tmp_path / "a.qfx")
    assert (tmp_path / "a.qfx").stat().st_size < 0.255 * model.part0.weight.nbytes
    code = "import qfx, torch; print(*qfx.load('a.qfx')(torch.ones(3, 1024)).shape)"
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert run.stdout == "3 1024\n"


@pytest.mark.parametrize("version", range(1, saved.VERSION + 1))
def test_every_format_version_opens(version):
    graph = qfx.load(FORMATS / f"v{version}.qfx")
    known = json.loads((FORMATS / f"v{version}.json").read_text())
    x = torch.linspace(-2, 2, 2 * 3 * 12 * 12).reshape(2, 3, 12, 12).mul(37).sin()
    assert sqnr(torch.tensor(known["outputs"]), graph(x)) > 60
    report = qfx.inspect(graph)
    assert [report.target, *(layer.reason for layer in report.in_float)] == known["report"]


def test_a_version_2_file_in_4_bits_and_fp8_gives_what_it_gave():
    graph = qfx.load(FORMATS / "v2-formats.qfx")
    expected = torch.tensor(json.loads((FORMATS / "v2-formats.json").read_text()))
    torch.testing.assert_close(graph(torch.tensor([[3, 1, 4]])), expected)
    assert qfx.inspect(graph).shares.keys() == {"int4 weights", "float8"}
    assert State(graph).target.weight.block_size == 64


def test_a_version_2_file_keeps_the_cause_of_each_reason():
    reasons = filter(None, map(reason_of, qfx.load(FORMATS / "v2.qfx").graph.nodes))
    assert {reason.cause for reason in reasons} == {Cause.EXCLUDED, Cause.TARGET}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-10], "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: b"", "not a qfx file"),
        (lambda data: b"PK\x03\x04" + data, "not a qfx file"),
        (lambda data: safetensors.torch.save({"w": torch.ones(1)}), "not a qfx file"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: (1 << 40).to_bytes(8, "little") + data[8:], "past the limits"),
    ],
)
def test_a_damaged_or_foreign_file_is_named(file, damage, message):
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(qfx.Error, match=message):
        qfx.load(file)


def test_a_huge_a_missing_and_a_newer_file_are_named(file):
    rewrite(file, lambda document: None, version="99")
    with pytest.raises(qfx.Error, match=r"version 99.*Upgrade"):
        qfx.load(file)
    os.truncate(file, 2 * saved.MAX_FILE_BYTES)
    with pytest.raises(qfx.Error, match="past the limits"):
        qfx.load(file)
    file.unlink()
    with pytest.raises(qfx.Error, match="no file"):
        qfx.load(file)


@pytest.mark.parametrize(
    "op",
    [
        "os.system",
        "aten.from_file.default",
        "aten.save.default",
        "aten.__class__.mro",
        "aten.relu_.default",
    ],
)
def test_only_known_ops_load(file, op):
    rewrite(file, lambda document: first_call(document).update(op=op))
    with pytest.raises(qfx.Error, match="not an op that qfx loads"):
        qfx.load(file)


def test_names_in_a_file_never_reach_the_code(file):
    def rename(document):
        text = json.dumps(document).replace('"x"', '"MARK); x = ("').replace('"fc"', '"MARK\\n"')
        document.update(json.loads(text))

    rewrite(file, rename)
    loaded = qfx.load(file)
    assert "MARK" in loaded.signature.inputs[0].name
    assert "MARK" not in loaded.code
    rewrite(file, lambda d: first_call(d)["args"][1].update(dict=[["a=print()", 1]]))
    with pytest.raises(qfx.Error, match="damaged"):
        qfx.load(file)


def test_a_change_to_any_byte_is_noticed(tmp_path):
    qfx.save(qfx.quantize(nn.Linear(2, 3), torch.randn(4, 2)), path := tmp_path / "a.qfx")
    data = path.read_bytes()
    flipped = (data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :] for i in range(len(data)))
    edits = [(b'"F32"', b'"I32"'), (b"[3,2]", b"[2,3]"), (b'version":"3"', b'version":"1"')]
    for changed in (*flipped, *(data.replace(old, new, 1) for old, new in edits), data + b" "):
        path.write_bytes(changed)
        with pytest.raises(qfx.Error):
            qfx.load(path)


def test_a_changed_dtype_shape_name_or_offset_in_a_version_1_header_is_noticed(tmp_path):
    data = (FORMATS / "v1.qfx").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    others = {"F32": "I32", "I32": "F32", "I64": "F64", "F64": "I64", "I8": "U8"}

    def opens(header):
        text = json.dumps(header).encode()
        (tmp_path / "a.qfx").write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
        with contextlib.suppress(qfx.Error):
            return qfx.load(tmp_path / "a.qfx")

    assert opens(header)
    tensors = {key: entry for key, entry in header.items() if key != "__metadata__"}
    for key, entry in tensors.items():
        assert not opens(header | {key: entry | {"dtype": others[entry["dtype"]]}}), key
        assert not opens(header | {key: entry | {"shape": [*entry["shape"], 1]}}), key
        assert not opens({f"{k}0" if k == key else k: v for k, v in header.items()}), key
    assert not opens(header | {"0": header["1"], "1": header["0"]})


def call(op, *args):
    arguments = [list(args), {"dict": []}]
    return {
        "kind": "call_function",
        "op": op,
        "modules": [],
        "float_reason": None,
        "args": arguments,
    }


def nested(depth, inner, wrap):
    return functools.reduce(lambda item, _: wrap(item), range(depth), inner)


MANY, LAST = 10**7, {"node": -1}
LONG = call("aten.zeros.default", [MANY])


@pytest.mark.parametrize(
    "calls",
    [
        [LONG, call("aten.unbind.int", LAST)],
        [LONG, call("aten.split.Tensor", LAST, 1)],
        [LONG, call("aten.split_copy.Tensor", LAST, 2, -1)],
        [LONG, call("aten.chunk.default", LAST, MANY)],
        [LONG, call("aten.diff.default", LAST, MANY - 1)],
        [call("aten.zeros.default", [1]), call("aten.tensor_split.sections", LAST, MANY)],
        [call("aten.zeros.default", [MANY, 0]), call("aten.unbind_copy.int", LAST)],
        [call("aten.zeros.default", [MANY, MANY])],
        [call("aten.zeros.default", [1] * 100)],
        [call("aten.zeros.default", [1] * 10**5)],
        [call("aten.zeros.default", nested(300, [1], lambda x: [x]))],
        [call("operator.add", 1, 2), *[call("operator.mul", LAST, LAST)] * 60],
        [call("aten.sym_size.int", {"node": 0}, 0), *[call("operator.pow", LAST, 64)] * 9],
        [{}] * 300_000,
    ],
)
def test_a_graph_that_asks_for_too_much_is_refused(file, calls):
    def add(document):
        document["nodes"][-1:-1] = calls

    rewrite(file, add)
    with pytest.raises(qfx.Error, match="is past the limits"):
        qfx.load(file)


def test_conditions_that_would_take_for_ever_are_refused(file):
    def assume(condition):
        rewrite(file, lambda d: d["facts"][0]["Signature"].update(conditions=[condition]))

    assume(["Add", *[1] * 20_000])
    with pytest.raises(qfx.Error, match="past the limits"):
        qfx.load(file)
    assume(nested(12, ["size", 0, 0], lambda x: ["Pow", x, 64]))
    with pytest.raises(qfx.Error, match="power past"):
        qfx.load(file)(images(1)[0])


def test_an_exported_program_is_held_to_the_same_limits(tmp_path):
    program = torch.export.export(Function(lambda x: x.tensor_split(7)[0]), (torch.ones(3),))
    torch.export.save(program, tmp_path / "a.pt2")
    assert read_pt2(tmp_path / "a.pt2")(torch.ones(3)).shape == (1,)
    with (
        zipfile.ZipFile(tmp_path / "a.pt2") as old,
        zipfile.ZipFile(tmp_path / "b.pt2", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'"as_int": 7', b'"as_int": 10000000'))
    with pytest.raises(qfx.Error, match="past the limits"):
        read_pt2(tmp_path / "b.pt2")


def doubling(levels):
    calls = [
        f"m.f{i} (x) => (y) {{ t = m.f{i + 1}(x)\n y = m.f{i + 1}(t) }}" for i in range(levels)
    ]
    bodies = [*calls, f"m.f{levels} (x) => (y) {{ y = Relu(x) }}"]
    return "".join(f'<domain: "m", opset_import: ["": 18, "m": 1]> {f[2:]}' for f in bodies)


@pytest.mark.parametrize(
    ("shape", "body", "functions"),
    [
        ("1", "y = m.f0(x)", doubling(30)),
        ("10000000, 10000000", "y = Relu(x)", ""),
        ("1", "r = Range(zero, huge, one)\n y = Add(x, r)", ""),
        ("1", "c = ConstantOfShape(sizes)\n y = Add(x, c)", ""),
        ("1", "e = Expand(x, sizes)\n y = Relu(e)", ""),
    ],
    ids=["functions", "input", "range", "fill", "expand"],
)
def test_an_onnx_file_is_held_to_the_same_limits(shape, body, functions, tmp_path):
    constants = "int64 zero = {0}, int64 one = {1}, int64 huge = {3000000000}"
    constants += ", int64[2] sizes = {10000000, 10000000}"
    text = f"""<ir_version: 9, opset_import: ["": 18, "m": 1]>
        g (float[{shape}] x) => (float[N] y) <{constants}> {{ {body} }} {functions}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "a.onnx")
    with pytest.raises(qfx.Error, match="past the limits"):
        qfx.capture(tmp_path / "a.onnx", torch.ones(1))


def test_an_exported_onnx_file_is_valid_and_takes_any_batch_size(graph, tmp_path):
    qfx.export(graph, tmp_path / "a.onnx")
    onnx.checker.check_model(tmp_path / "a.onnx", full_check=True)
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    for x in (torch.randn(n, 3, 12, 12) for n in (1, 9)):
        assert sqnr(graph(x), torch.from_numpy(session.run(None, {"x": x.numpy()})[0])) > 50


def test_export_names_what_it_cannot_write(graph, tmp_path):
    gamma = qfx.capture(Function(torch.lgamma), torch.randn(2, 4))
    for what, name, message in [
        (graph, "a.tflite", r"\.onnx"),
        (graph, "missing/a.onnx", "no folder"),
        (gamma, "a.onnx", "no converter for aten.lgamma"),
    ]:
        with pytest.raises(qfx.Error, match=message):
            qfx.export(what, tmp_path / name)
    assert list(tmp_path.iterdir()) == []
