import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import qfx

PACKAGE = Path(qfx.__file__).parent
ORDER = (
    "errors ir observers targets data capturing formats passes converters engines report drivers"
)
LAYERS = [*ORDER.split(), "bridges", "api", "cli", "testing"]
ENGINES = ["migraphx", "tensorrt", "triton", "onnx", "dynamo"]
FILES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}


def imports(module):
    """The modules of qfx that one imports: in functions and for type checking too."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (x if x in FILES else node.module for x in names if node.module in FILES)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in FILES)


def edges(folder):
    inside = [module for module in FILES if f"{module}.".startswith(f"qfx.{folder}.")]
    assert inside
    return [(module, other) for module in inside for other in imports(module) if other != "qfx"]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    forbidden = LAYERS[LAYERS.index(layer) + 1 :] + ["passes"] * (layer == "converters")
    assert [edge for edge in edges(layer) if edge[1].split(".")[1] in forbidden] == []


@pytest.mark.parametrize("engine", ENGINES)
def test_no_engine_imports_another(engine):
    others = tuple(f"qfx.engines.{other}" for other in ENGINES if other != engine)
    assert [edge for edge in edges(f"engines.{engine}") if edge[1].startswith(others)] == []


def test_there_is_no_circle_among_the_imports():
    """`qfx` itself imports nothing until a name is used."""
    graph = {module: set(imports(module)) for module in FILES if module != "qfx"}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_every_part_of_the_package_has_a_place_in_the_order():
    parts = {path.stem for path in PACKAGE.iterdir() if not path.name.startswith(("_", "py."))}
    assert parts == set(LAYERS)


def test_one_file_knows_the_range_of_a_number_format():
    assert [name for name, file in FILES.items() if "iinfo" in file.read_text()] == [
        "qfx.ir.numbers.formats"
    ]


@pytest.mark.parametrize("library", ["torchao", "transformers", "diffusers"])
def test_only_the_bridges_import_a_library(library):
    importers = [
        m
        for m, file in FILES.items()
        if re.search(rf"(?m)^ *(from|import) {library}", file.read_text())
    ]
    assert {module.split(".")[1] for module in importers} == {"bridges"}


def test_help_does_not_import_pytorch():
    code = "import sys, qfx.cli; qfx.cli._parser().format_help(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=PACKAGE.parent).returncode == 0


def test_one_file_knows_pytorchs_private_names():
    attributes = "codegen|schema|modules|buffers|parameters|version|opname|orig_mod|forward_hooks"
    dotted, attribute = (
        r"\btorch\.(?!ops)([\w.]*\.)?_[a-zA-Z]",
        rf"[\w)](?<!self)\._({attributes})\b",
    )
    pattern = rf"{dotted}|^from torch\b.* import _|{attribute}"
    using = [name for name, file in FILES.items() if re.search(pattern, file.read_text(), re.M)]
    assert using == ["qfx.ir.private"]
