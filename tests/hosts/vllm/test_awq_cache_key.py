"""vLLM's own key for its compile caches tells the layouts of AWQ weights apart."""

from vllm import envs
from vllm.compilation.caching import aot_compile_hash_factors

from rocm_boost.hosts.vllm.awq_cache_key import CacheKey
from tests.rig import awq
from tests.rig.awq import CONVERTED, STOCK, new_vllm_process  # noqa: F401
from tests.rig.boost import boosted
from tests.rig.rocm_torch import rocm_torch

pytestmark = awq.ON_A_STAND_IN_CARD

ON = {"arch": "gfx1150", "enable": "awq"}
CONVERTIBLE, NOT_CONVERTIBLE = {}, {"zero_point": False}


def key():
    """The piecewise cache hashes the same factors, and the traced files too."""
    return tuple(aot_compile_hash_factors(awq.engine(mode=3)))


def key_of_a_start(*layers, **variables):
    awq.forget_layouts()
    with boosted(**variables):
        for layer in layers:
            awq.built(**layer)
        return key()


def test_the_key_of_converted_layers_is_their_own_and_repeats():
    uninstalled, converted = key(), key_of_a_start(CONVERTIBLE, **ON)
    assert converted != uninstalled
    assert key_of_a_start(CONVERTIBLE, **ON) == converted
    assert key_of_a_start(CONVERTIBLE, **ON, disable="awq") == uninstalled
    assert key_of_a_start(CONVERTIBLE, arch="gfx1150") == uninstalled  # No verdict for it.
    assert key_of_a_start(NOT_CONVERTIBLE, **ON) == uninstalled


def test_without_our_factor_the_keys_collide(monkeypatch):
    monkeypatch.setattr(CacheKey, "note_converted", lambda *_: None)
    uninstalled = key()
    with boosted(**ON):
        assert awq.method_of() is CONVERTED
        assert key() == uninstalled


def test_each_mixture_of_layouts_has_its_own_key():
    yes, no = CONVERTIBLE, NOT_CONVERTIBLE
    mixtures = [(yes, yes, yes), (yes, yes, no), (yes, no, yes), (yes, no, no), (no, no, yes)]
    assert len({key_of_a_start(*layers, **ON) for layers in mixtures}) == len(mixtures)


def test_a_layer_that_goes_back_for_lack_of_memory_changes_the_key():
    engine = awq.engine()
    with rocm_torch("gfx1150") as machine, boosted(enable="awq"):
        layer = awq.built(engine)
        converted, machine.free_bytes = envs.compile_factors(), 0
        awq.load(layer)
        assert envs.compile_factors() != converted


def test_after_a_kill_switch_in_mid_process_no_key_is_shared():
    """Converted layers may await compilation, and so may stock ones that we never saw."""
    uninstalled, converted = key(), key_of_a_start(CONVERTIBLE, **ON)
    keys = [uninstalled, converted, key(), key()]
    with boosted(**ON):
        keys += [key(), key()]
    assert len(set(keys)) == len(keys)


def test_a_release_whose_key_would_ignore_the_factor_stays_stock(monkeypatch):
    monkeypatch.setattr(envs, "compile_factors", dict)
    with boosted(**ON) as boost:
        assert awq.method_of() is STOCK
        (warning,) = boost.warnings
        assert "compile cache" in warning
