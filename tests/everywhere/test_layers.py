"""Imports run one way, and the registry needs neither torch nor wrapt."""

import ast

import pytest

from tests import rig

PACKAGE = rig.ROOT / "rocm_boost"
LAYERS = [
    {"__main__"},
    {"cli"},
    {"report", "workloads"},
    {"runtime"},
    {"patches"},
    {"routes"},
    {"patching"},
    {"tuning"},
    {"ops"},
    {"installed", "hardware", "settings", "log"},
    {"_hook", "__init__"},
]
"""From the top. A module may import from its own layer and those below."""
ENTRY_POINTS = {"_hook": {"runtime", "log"}, "__init__": {"report"}}
"""These two load at start-up, so anything may use them. They reach up only inside functions."""
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def imports(node, in_function=False):
    """Each part of the package that is imported, and whether that happens in a function."""
    names = []
    if isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        names = [f"{node.module}.{alias.name}" for alias in node.names]
    for package, *parts in (name.split(".") for name in names):
        if package == "rocm_boost" and parts and parts[0] in DEPTH:
            yield parts[0], in_function
    for child in ast.iter_child_nodes(node):
        yield from imports(child, in_function or isinstance(node, ast.FunctionDef))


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
        ("ops", "def f():\n from rocm_boost.patching.records import Patch"),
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
        for package in ("patches", "patching", "tuning"):
            path = importlib.import_module(f"rocm_boost.{package}").__path__
            for module in pkgutil.iter_modules(path):
                if module.name != "swaps":
                    importlib.import_module(f"rocm_boost.{package}.{module.name}")
        heavy = {"torch", "triton", "wrapt", "rich", *rocm_boost._hook.HOSTS}
        print(json.dumps(sorted(heavy.intersection(sys.modules))))
    """
    assert rig.run(program).json == []
