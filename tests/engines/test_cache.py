import copy
import multiprocessing

import pytest
import torch
from torch import nn

import qfx
from qfx.engines.cache import cached, fingerprint
from tests.models import Function

CONTENTS = bytes(range(256)) * 4096


def key(model, batch=2, *context):
    [part] = qfx.lower(qfx.capture(model, torch.ones(batch, 4))).plan.parts
    return fingerprint(part.graph, *context)


def test_a_key_follows_the_ops_literals_weights_shapes_and_context_and_nothing_else():
    layer = nn.Linear(4, 4)
    model = Function(lambda x, layer: layer(x) * 2, layer)
    nudged = copy.deepcopy(model)
    nudged.part0.weight.data[3, 3] += 1e-6
    keys = [
        key(model),
        key(nudged),
        key(model, 3),
        key(model, 2, "another device"),
        key(Function(lambda x, layer: layer(x) * 2.0000001, layer)),
        key(Function(lambda x, layer: layer(x) / 2, layer)),
    ]
    assert len(set(keys)) == len(keys)
    assert key(copy.deepcopy(model)) == keys[0]


def _fetch(folder, key="key", load=lambda contents: ("loaded", contents == CONTENTS)):
    return cached(folder, key, lambda: ("built", CONTENTS), load)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:99] + b"!" + data[100:]]
)
def test_a_damaged_entry_is_rebuilt(damage, tmp_path):
    assert _fetch(tmp_path / "new") == "built"
    [entry] = (tmp_path / "new").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [_fetch(tmp_path / "new") for _ in range(2)] == ["built", ("loaded", True)]


def test_an_entry_that_the_engine_refuses_is_rebuilt(tmp_path):
    def refuse(contents):
        raise qfx.Error("It is from another version.")

    _fetch(tmp_path)
    assert _fetch(tmp_path, load=refuse) == "built"


def _race(folder, barrier, results):
    found = set()
    for number in range(20):
        barrier.wait(30)
        found |= {_fetch(folder, str(number)) for _ in range(3)}
    results.put(found)


def test_processes_that_share_a_folder_see_only_whole_entries(tmp_path):
    context = multiprocessing.get_context("fork")
    shared = tmp_path, context.Barrier(3), context.Queue()
    processes = [context.Process(target=_race, args=shared) for _ in range(3)]
    for process in processes:
        process.start()
    assert set().union(*(shared[2].get(timeout=60) for _ in processes)) == {
        "built",
        ("loaded", True),
    }
    for process in processes:
        process.join()
    assert len(list(tmp_path.iterdir())) == 20


def test_a_folder_that_cannot_be_made_is_an_error_and_a_failed_write_a_warning(tmp_path):
    (tmp_path / "file").touch()
    for folder in (tmp_path / "file", True):
        with pytest.raises(qfx.Error, match="cache_dir"):
            _fetch(folder)
    (tmp_path / "key.bin").mkdir()
    with pytest.warns(qfx.Warning, match="not cached"):
        assert _fetch(tmp_path) == "built"


@torch.no_grad()
def test_an_entry_holds_the_weights_that_its_program_shared(tmp_path):
    model = nn.Sequential(nn.Embedding(500, 64), nn.Linear(64, 64))
    ids, stamps = torch.randint(500, (2, 5)), []
    for _ in range(2):
        fast = qfx.lower(qfx.capture(model, ids), cache_dir=tmp_path, strict=True)
        torch.testing.assert_close(fast(ids), model(ids), rtol=1e-4, atol=1e-4)
        stamps += [entry.stat().st_ino for entry in tmp_path.iterdir()]
    assert stamps == stamps[:1] * 2


@torch.no_grad()
def test_the_backend_keeps_programs_by_their_weights(tmp_path):
    model, x = Function(lambda x, layer: layer(x), nn.Linear(4, 4)), torch.randn(2, 4)
    stamps = []
    for change in (0, 0, 1):
        model.part0.bias += change
        torch.compiler.reset()
        fast = torch.compile(model, backend="qfx", options={"cache_dir": tmp_path})
        torch.testing.assert_close(fast(x), model(x))
        stamps.append({entry.stat().st_ino for entry in tmp_path.iterdir()})
    assert stamps[0] == stamps[1] < stamps[2]
