"""Imports look as they do without us, on every Python, however a module is loaded."""

import shutil

import pytest

from tests.rig.minimal_hosts import LEAF

pytestmark = pytest.mark.slow

WITHOUT_US = "sys.meta_path[:] = [f for f in sys.meta_path if 'boost._hook' not in repr(f)]"


@pytest.fixture
def minimal(minimal_on_any_python):
    return minimal_on_any_python


def with_and_without_us(minimal, program):
    """Both runs have the same line numbers."""
    return [minimal.run(f"\n        {first}{program}") for first in ("pass", WITHOUT_US)]


def test_real_patching_and_undo(minimal):
    program = """
        import vllm.ray.ray_env as host, rocm_boost, os
        from vllm.ray.ray_env import get_env_vars_to_copy
        seen, stock = [is_patched()], get_env_vars_to_copy.__wrapped__
        rocm_boost.deactivate()
        seen += [host.get_env_vars_to_copy is stock, get_env_vars_to_copy is stock]
        import vllm.utils.mem_utils as later
        seen += [layers(later.memory_profiling) == 0]
        rocm_boost.activate()
        seen += [is_patched(), layers(get_env_vars_to_copy) == 1]
        say([*seen, layers(later.memory_profiling) == 1])
    """
    assert minimal.run(program) == [True] * 7


@pytest.mark.parametrize("form", ["source", "zip", "bytecode"])
def test_loaders_specs_and_resources(minimal, form):
    if form == "zip":
        shutil.make_archive(minimal.folder / "host", "zip", minimal.folder, "vllm")
        shutil.rmtree(minimal.folder / "vllm")
    elif form == "bytecode":
        minimal.start("-m", "compileall", "-qb", "vllm")
        for file in minimal.folder.glob("vllm/**/*.py"):
            file.unlink()
    program = """
        import importlib.resources, pkgutil
        sys.path.insert(1, "host.zip")
        import vllm.ray.ray_env, torch

        def looks(module):
            spec, loader = module.__spec__, module.__loader__
            kept = [sorted(vars(part)) for part in (module, spec, loader)]
            return [repr(type(loader)), spec.loader is loader, spec.origin, spec.cached, kept]

        text = importlib.resources.files("vllm").joinpath("data.txt").read_text()
        modules = [looks(module) for module in (torch, vllm, vllm.ray, vllm.ray.ray_env)]
        say([is_patched(), modules, text, pkgutil.get_data("vllm", "data.txt").decode()])
    """
    ours, stock = with_and_without_us(minimal, program)
    assert (ours[0], stock[0]) == (True, False)
    assert ours[1:] == stock[1:]


@pytest.mark.parametrize("body", ["import torch; 1 / 0", "import torch, absent", "def ("])
def test_the_traceback_of_a_failed_import(minimal, body):
    minimal.write({"vllm/ray/ray_env.py": body})
    program = f"""
        import importlib, traceback
        seen = []
        for attempt in ("import {LEAF}", "importlib.import_module('{LEAF}')"):
            try:
                exec(attempt)
            except Exception:
                seen.append(traceback.format_exc().splitlines())
        say([sys.version_info < (3, 11), seen])
    """
    (is_3_10, ours), (_, stock) = with_and_without_us(minimal, program)
    assert ours[0] == stock[0]
    # `import_module` shows importlib's own frames, and 3.10 cannot drop ours from among them.
    extra = [line for line in ours[1] if line not in stock[1]]
    assert [line for line in ours[1] if line not in extra] == stock[1]
    assert ["<frozen importlib._bootstrap>" in line for line in extra] == [True] * is_3_10


def test_a_warning_at_import_blames_the_importer(minimal):
    minimal.write(
        {"vllm/ray/ray_env.py": "import torch, warnings; warnings.warn('old', stacklevel=2)"}
    )
    program = """
        import warnings
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            import vllm.ray.ray_env
        say([(warning.filename, warning.lineno) for warning in caught])
    """
    ours, stock = with_and_without_us(minimal, program)
    assert ours == stock
    assert ours[0][0].endswith("program.py")


@pytest.mark.parametrize("lazy", [LEAF, "torch"])
def test_a_lazy_module_stays_lazy_and_is_patched_when_it_loads(minimal, lazy):
    program = f"""
        import importlib.util, types, rocm_boost
        spec = importlib.util.find_spec({lazy!r})
        spec.loader = importlib.util.LazyLoader(spec.loader)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        if spec.name != "torch":
            import vllm.utils.mem_utils
        rocm_boost.activate()
        is_lazy = type(module) is not types.ModuleType
        import {LEAF}
        sys.modules["torch"].cuda
        say([is_lazy, is_patched(), type(module.__loader__).__name__])
    """
    assert minimal.run(program) == [True, True, "SourceFileLoader"]


@pytest.mark.parametrize("active", [True, False])
def test_reloading_a_host(minimal, active):
    program = f"""
        import importlib, rocm_boost, vllm.ray.ray_env as host
        from vllm.ray.ray_env import get_env_vars_to_copy
        {active} or rocm_boost.deactivate()
        for module in (host, sys.modules["vllm"], sys.modules["torch"], host):
            importlib.reload(module)
        seen = [layers(host.get_env_vars_to_copy)]
        for switch in (rocm_boost.activate, rocm_boost.deactivate):
            switch()
            seen.append(layers(host.get_env_vars_to_copy))
        say([*seen, layers(get_env_vars_to_copy)])
    """
    assert minimal.run(program) == [int(active), 1, 0, 0]


@pytest.mark.parametrize("order", ["hook, import", "import, hook", "hook, ours, import"])
def test_beside_a_post_import_hook_of_wrapts(minimal, order):
    program = f"""
        import rocm_boost, wrapt
        calls = []

        def trace(wrapped, instance, args, kwargs):
            calls.append(wrapped(*args, **kwargs))
            return calls[-1]

        def hook(module):
            wrapt.wrap_function_wrapper(module, "get_env_vars_to_copy", trace)

        for step in {order!r}.split(", "):
            if step == "hook":
                wrapt.register_post_import_hook(hook, {LEAF!r})
            elif step == "ours":  # As if our .pth file came after theirs.
                sys.meta_path.sort(key=lambda finder: "boost._hook" not in repr(finder))
            else:
                import {LEAF} as host
        seen = [is_patched(), layers(host.get_env_vars_to_copy)]
        rocm_boost.deactivate()
        seen += [is_patched(), len(calls), "ROCM_BOOST_HOME" in calls[0]]
        say([*seen, type(host.__spec__.loader).__name__, host.__loader__ is host.__spec__.loader])
    """
    *seen, loader, is_same = minimal.run(program)
    assert seen == [True, 1, False, 2, True]
    assert loader in ("SourceFileLoader", "_ImportHookChainedLoader")  # wrapt 1.14 leaves its own.
    assert is_same


def test_a_finder_in_front_that_asks_the_others_wraps_the_loader_once(minimal):
    program = f"""
        asked = []

        class Theirs:
            def find_spec(self, name, path=None, target=None):
                if name == {LEAF!r}:
                    asked.append(name)
                    specs = (f.find_spec(name, path) for f in sys.meta_path if f is not self)
                    return next(filter(None, specs))

        sys.meta_path.insert(0, Theirs())
        import {LEAF}
        say([is_patched(), len(asked)])
    """
    assert minimal.run(program) == [True, 1]


def test_a_finder_of_the_old_protocol_keeps_its_turn(minimal):
    minimal.write({"other.py": "import torch; other = True"})
    program = f"""
        import importlib.machinery, warnings
        warnings.simplefilter("ignore", ImportWarning)

        class Old:
            def find_module(self, name, path=None):
                if name == {LEAF!r}:
                    return importlib.machinery.SourceFileLoader(name, "other.py")

        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), Old())
        import {LEAF} as host
        say(hasattr(host, "other"))
    """
    ours, stock = with_and_without_us(minimal, program)
    assert ours == stock
