"""Imports point one way, and torch's private names stand in one file."""

import ast
import dataclasses
import graphlib
import re

import pytest

from normops._fused import schemas, spec
from normops._kernels import arguments
from normops._operands import OPERANDS, Saved
from normops._planner.spec import Norm

from .common import ROOT

# Each may import only those before it.
LAYERS = [
    "_version", "_compat", "_operands", "_activations", "_stats", "_summary", "_report", "_progress", "_kernels", "_planner", "_runtime",
    "_fused", "functional", "_trace", "_graph", "_aten", "_explain", "_compare", "nn", "compiler", "__init__", "_check", "__main__",
]  # fmt: skip
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in (ROOT / "normops").rglob("*.py")
}
TREES = {name: ast.parse(path.read_text()) for name, path in FILES.items()}


def imported_by(module):
    """Dotted names, those imported inside functions or through `importlib` too."""
    package = module.split(".")
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: -node.level] if node.level else []
            base += node.module.split(".") if node.module else []
            yield from (".".join([*base, alias.name]) for alias in node.names)
    yield from re.findall(r'import_module\("([\w.]+)"\)', FILES[module].read_text())


def own_imports(module):
    for name in imported_by(module):
        while name and name not in FILES and f"{name}.__init__" not in FILES:
            name = name.rpartition(".")[0]
        if name:
            yield name if name in FILES else f"{name}.__init__"


def test_imports_point_one_way():
    graph = {module: set(own_imports(module)) for module in FILES}
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle
    for module, targets in graph.items():
        layer = LAYERS.index(module.split(".")[1])
        assert all(LAYERS.index(target.split(".")[1]) <= layer for target in targets), module


def test_the_planner_is_pure_and_the_kernels_know_no_torch():
    for module in FILES:
        libraries = {name.split(".")[0] for name in imported_by(module)}
        if "_planner" in module or module.endswith("arguments"):
            assert not libraries & {"torch", "triton"}, module
        if "_kernels" in module:
            assert "torch" not in libraries, module


@pytest.mark.parametrize("module", sorted(FILES.keys() - {"normops._compat"}))
def test_private_names_and_version_tests_stand_in_compat(module):
    of_named_tuples = {"_replace", "_asdict", "_fields"}
    for name in imported_by(module):
        assert not (name.startswith(("torch", "triton")) and "._" in name), name
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
            assert ast.unparse(node.value) == "self" or node.attr in of_named_tuples, node.attr
        if isinstance(node, ast.Compare):
            assert "__version__" not in ast.unparse(node)


def test_every_kernel_setting_is_in_tritons_cache_key():
    """The key is the config's repr."""
    for config in (arguments.Config, *(f.type for f in dataclasses.fields(arguments.Config))):
        fields = dataclasses.fields(config)
        assert all(field.repr and field.compare for field in fields)
        public = {name for name in vars(config) if not name.startswith("__")}
        assert public <= {field.name for field in fields}


def test_no_mocks_and_no_exec():
    for module, tree in TREES.items():
        assert not any(name.startswith("unittest") for name in imported_by(module)), module
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        assert not names & {"exec", "eval"}, module


def test_the_ops_follow_from_the_table_of_operands():
    for op in (schemas.fused_norm, schemas.forward):
        assert op.names[: len(OPERANDS)] == [each.name for each in OPERANDS]
    # `route.run` passes the rest by position.
    assert schemas.fused_norm.names[len(OPERANDS) :] == [
        *arguments.Scalars._fields,
        *Norm._fields[:-1],
    ]
    saved = spec.saved_tensors(Norm("group_norm", activation="silu"), has_signs=False)
    assert saved == {each.name for each in OPERANDS if each.saved is not Saved.NEVER} | {"mean"}
