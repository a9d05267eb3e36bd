"""Imports run one way, and the registry needs neither torch nor wrapt."""

import ast
import graphlib
import re

import pytest

from rocm_boost import _hook, registry
from rocm_boost.hosts import HOSTS
from tests import rig

PACKAGE = rig.ROOT / "rocm_boost"
LAYERS = [
    {"__main__"},
    {"cli"},
    {"bench"},
    {"report"},
    {"runtime"},
    {"runs"},
    {"registry"},
    {"hosts"},
    {"patches"},
    {"calls"},
    {"dispatch"},
    {"tuning", "patching"},
    {"ops"},
    {"installed", "hardware", "settings", "log", "state", "verdicts", "console", "import_hook"},
    {"documents"},
    {"_hook", "__init__"},
]
"""From the top. A module may import from its own layer and those below."""
ENTRY_POINTS = {
    "_hook": {"runtime", "log"},
    "__init__": {"report"},
    "state": {"runs", "dispatch", "tuning"},
}
"""Two load at start-up, and reach up inside functions. `state` does so for types alone."""
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
MODULES = {
    ".".join(file.relative_to(rig.ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}


def is_for_types(node):
    return isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"


def imported_at_run_time(node):
    """The package's modules that this code imports, at its top or inside a function."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names if alias.name in MODULES)
    elif isinstance(node, ast.ImportFrom) and node.module in MODULES:
        for name in (f"{node.module}.{alias.name}" for alias in node.names):
            yield name if name in MODULES else node.module
    elif not is_for_types(node):
        for child in ast.iter_child_nodes(node):
            yield from imported_at_run_time(child)


GRAPH = {
    name: set(imported_at_run_time(ast.parse(file.read_text(encoding="utf-8"))))
    for name, file in MODULES.items()
}


def test_there_is_no_circle_of_imports():
    assert "rocm_boost.runtime" in GRAPH["rocm_boost._hook"]
    graphlib.TopologicalSorter(GRAPH).prepare()


def test_only_the_packages_face_imports_the_hook():
    assert [name for name in GRAPH if "rocm_boost._hook" in GRAPH[name]] == ["rocm_boost"]


def test_the_hook_knows_every_host():
    assert {host.name for host in HOSTS} == _hook.HOSTS


@pytest.mark.parametrize("part", ["calls", "dispatch", "tuning", "patching", "runtime", "ops"])
def test_no_code_outside_hosts_goes_by_a_hosts_name(part):
    names = re.compile("|".join(registry.LIBRARIES), re.IGNORECASE)
    found = []
    for file in (PACKAGE / part).rglob("*.py"):
        nodes = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = (n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings)
        found += [(file.name, text) for text in texts if names.search(str(text))]
    assert found == []


def imports(node, in_function=False):
    """Each part of the package that is imported, and whether that is put off, or for types."""
    names = []
    if isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        names = [f"{node.module}.{alias.name}" for alias in node.names]
    for package, *parts in (name.split(".") for name in names):
        if package == "rocm_boost" and parts and parts[0] in DEPTH:
            yield parts[0], in_function
    is_deferred = isinstance(node, ast.FunctionDef) or is_for_types(node)
    for child in ast.iter_child_nodes(node):
        yield from imports(child, in_function or is_deferred)


def upward(part, source):
    return {
        target
        for target, in_function in imports(ast.parse(source))
        if DEPTH[target] < DEPTH[part]
        and not (in_function and target in ENTRY_POINTS.get(part, ()))
    }


def test_imports_run_downwards():
    found = {}
    for file in PACKAGE.rglob("*.py"):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert part in DEPTH, f"give {part} a layer"
        if targets := upward(part, file.read_text(encoding="utf-8")):
            found[str(file)] = targets
    assert found == {}


@pytest.mark.parametrize(
    ("part", "source"),
    [
        ("ops", "def f():\n from rocm_boost.dispatch.patch import Patch"),
        ("tuning", "import rocm_boost.runtime"),
        ("_hook", "from rocm_boost import runtime"),
    ],
)
def test_an_upward_import_is_noticed(part, source):
    assert upward(part, source)


def test_the_registry_and_the_runtime_import_nothing_heavy():
    program = """
        import importlib, json, pkgutil, sys
        import rocm_boost.runtime
        for package in ("patches", "hosts", "dispatch", "tuning"):
            path = importlib.import_module(f"rocm_boost.{package}").__path__
            for module in pkgutil.iter_modules(path):
                importlib.import_module(f"rocm_boost.{package}.{module.name}")
        heavy = {"torch", "triton", "wrapt", "rich", *rocm_boost._hook.HOSTS}
        print(json.dumps(sorted(heavy.intersection(sys.modules))))
    """
    assert rig.run(program).json == []
