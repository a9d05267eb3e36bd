"""Where it cannot help, nothing changes and nothing fails."""

import sysconfig

import pytest

from tests import rig
from tests.rig.minimal_hosts import NO_TORCH_SITE

OURS = "sorted(name for name in sys.modules if name.startswith(('rocm_boost', 'wrapt')))"
AT_START = ["rocm_boost", "rocm_boost._hook"]


@pytest.mark.slow
def test_start_up_imports_two_modules(minimal_on_any_python):
    minimal = minimal_on_any_python
    where = "import rocm_boost; print(rocm_boost.__path__[0] + '/..')"
    env = {"PYTHONPATH": minimal.start("-c", where).stdout.strip()}
    line = (rig.ROOT / "rocm_boost.pth").read_text().strip()
    # Without `site`, so that nothing else has imported what we might need.
    program = f"import sys; a = {{*sys.modules}}; {line}; print(sorted({{*sys.modules}} - a))"
    assert minimal.start("-S", "-c", program, env=env).stdout.strip() == str(AT_START)
    finders = "say([type(finder).__module__ for finder in sys.meta_path].count('rocm_boost._hook'))"
    assert minimal.run(finders) == 1


@pytest.mark.parametrize("variables", [{}, {"ROCM_BOOST_ENABLE": "all", "ROCM_BOOST_SET": "x"}])
def test_another_build_of_torch_loads_nothing_more(minimal, variables):
    program = f"import vllm.ray.ray_env; say([is_patched(), {OURS}])"
    assert minimal.run(program, env={"MINIMAL_HIP": "", **variables}) == [False, AT_START]


def test_a_misspelt_architecture_warns_and_patches_no_other_build(minimal):
    program = (
        "import vllm.ray.ray_env, os; say([is_patched(), 'MIOPEN_SEARCH_CUTOFF' in os.environ])"
    )
    env = {"MINIMAL_HIP": "", "ROCM_BOOST_ARCH": "gfx115", "ROCM_BOOST_ENABLE": "all"}
    assert minimal.run(program, env=env, warnings=1) == [False, False]


@pytest.mark.parametrize("stand_in", ["None", "MagicMock(version=MagicMock())"])
def test_a_blocked_or_mocked_torch(minimal, stand_in):
    program = f"""
        from unittest.mock import MagicMock
        sys.modules["torch"] = {stand_in}
        import vllm
        say({OURS})
    """
    assert minimal.run(program) == AT_START


@pytest.mark.slow
def test_the_real_torch_alone_imports_no_wrapt_and_starts_no_gpu():
    """As a ROCm build for Windows, which has no `torch.distributed`. Then a host does it all."""
    program = """
        import json, sys
        from importlib.machinery import SourceFileLoader

        touched, stock = [], SourceFileLoader.exec_module

        def exec_module(self, module):
            stock(self, module)
            if module.__name__ == "torch.version":
                module.hip = "7.1.0"
            if module.__name__ == "torch.cuda":
                for name in ("_lazy_init", "device_count", "get_device_properties"):
                    setattr(module, name, lambda *_, name=name: touched.append(name))
                for name in ("_c10d_init", "_rpc_init", "_dist_autograd_init"):
                    vars(sys.modules["torch._C"]).pop(name, None)

        SourceFileLoader.exec_module = exec_module
        import torch
        alone = [touched[:], "wrapt" in sys.modules, "rocm_boost.runtime" in sys.modules]
        SourceFileLoader.exec_module = stock

        import diffusers.models.attention_dispatch as host
        from rocm_boost.state import process
        x = torch.randn(1, 8, 1, 72, dtype=torch.bfloat16, device="cpu")
        host.dispatch_attention_fn(x, x, x)
        calls = process.calls("vision-attention")
        print(json.dumps([alone, torch.distributed.is_available(), calls]))
    """
    result = rig.run(program, env={"ROCM_BOOST_ENABLE": "vision-attention"})
    assert result.json == [[[], False, True], False, 1]
    assert "rocm-boost" not in result.stderr


def test_without_site_activate_does_it_all(minimal):
    program = f"""
        sys.path += {[str(rig.ROOT), sysconfig.get_path("purelib")]}
        import vllm.ray.ray_env, rocm_boost
        before = is_patched()
        rocm_boost.activate()
        import vllm.utils.mem_utils as later
        say([before, is_patched(), layers(later.memory_profiling)])
    """
    assert minimal.run(program, options=["-S"]) == [False, True, 1]


def test_a_host_whose_import_raises(minimal):
    minimal.write({"diffusers/__init__.py": "import torch; raise OSError(126, 'no such DLL')"})
    program = """
        try:
            import diffusers
        except OSError as error:
            seen = [error.args, repr(error.__context__), "diffusers" in sys.modules]
        import vllm.ray.ray_env
        say([seen, is_patched()])
    """
    assert minimal.run(program) == [[[126, "no such DLL"], "None", False], True]


def test_a_broken_wrapt_gives_one_warning_that_names_the_risk(minimal):
    minimal.write({"wrapt.py": "raise ImportError('damaged')"})
    program = "import vllm.ray.ray_env, vllm.utils.mem_utils; say(is_patched())"
    assert minimal.run(program, warnings=1) is False
    assert "damaged" in minimal.stderr
    assert "may be wrong" in minimal.stderr


def test_an_error_in_the_engine_undoes_everything_and_lets_the_import_succeed(minimal):
    program = """
        import vllm.ray.ray_env, rocm_boost
        from rocm_boost import runtime
        runtime._engine.module_loaded = None
        import vllm.utils.mem_utils
        stopped = is_patched()
        del runtime._engine.module_loaded
        rocm_boost.activate()
        say([stopped, is_patched()])
    """
    assert minimal.run(program, warnings=1) == [False, True]
    assert "may be wrong" in minimal.stderr


@pytest.mark.parametrize(("card", "warnings"), [("gfx1151", 1), ("gfx942", 0)])
def test_a_host_that_has_renamed_its_modules_warns_where_a_repair_is_needed(
    minimal, card, warnings
):
    minimal.write({"diffusers/__init__.py": "", "diffusers/models/dispatch_v2.py": "import torch"})
    program = """
        import diffusers.models.dispatch_v2, torch, rocm_boost
        torch.cuda.init()
        sites = {patch["name"]: patch["sites"] for patch in rocm_boost.status()["patches"]}
        say([site["state"] for site in sites["wide-heads"] if "diffusers" in site["name"]])
    """
    assert (
        minimal.run(program, env={"MINIMAL_CARD": card, **NO_TORCH_SITE}, warnings=warnings)
        == ["unsupported"] * 2
    )
    assert ("wide-heads, output may be wrong" in minimal.stderr) == bool(warnings)
