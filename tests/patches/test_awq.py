"""Which AWQ layers `awq` converts, and that they are right afterwards."""

import json
from operator import attrgetter
from types import SimpleNamespace

import pytest
import torch
from vllm import config as configs
from vllm.distributed import parallel_state
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader
from vllm.model_executor.models import registry

from rocm_boost.bench.workloads import vllm_awq
from rocm_boost.bench.workloads.inputs import Inputs
from rocm_boost.hardware import devices
from rocm_boost.report import states
from rocm_boost.state import process
from tests import rig
from tests.rig import awq
from tests.rig.awq import CONVERTED, STOCK, new_vllm_process  # noqa: F401
from tests.rig.boost import BY_NAME, boosted
from tests.rig.launches import assert_close, since
from tests.rig.rocm_torch import rocm_torch

pytestmark = awq.ON_A_STAND_IN_CARD

NEWEST = pytest.mark.skipif(not since("vllm", "0.35"), reason="older releases lack the setting")


@pytest.fixture
def boost():
    with boosted(arch="gfx1150", enable="awq") as boost:
        yield boost


def assert_right(layer, dense, gap=0):
    for rows in (2, 20):  # Each half of the kernel.
        x = torch.randn(rows, dense.size(1) + gap).to(layer.params_dtype)[:, gap:]
        assert_close(layer.quant_method.apply(layer, x), x.double() @ dense.T)


def assert_stock_because(cause, boost, *args, **kwargs):
    assert awq.method_of(*args, **kwargs) is STOCK
    (reason,) = process.tally("awq", "vllm.awq").declines.values()
    assert cause in reason
    assert (boost.calls("awq"), boost.warnings) == (0, [])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_a_converted_layer_matches_float64(boost, dtype, group_size):
    layer = awq.built(n=24, k=256, dtype=dtype, group_size=group_size)
    assert_right(layer, awq.load(layer))
    assert type(layer.quant_method.kernel).__name__ == "RDNAHybridW4A16LinearKernel"
    assert (boost.calls("awq"), boost.warnings) == (1, [])


def test_a_slice_of_columns_is_accepted_as_by_a_compiled_stock_layer(boost):
    layer = awq.built(n=8)
    assert_right(layer, awq.load(layer), gap=8)
    assert boost.calls("awq") == 1


def test_a_converted_layer_compiles_to_vllms_own_op_for_any_rows(boost, monkeypatch):
    # Dynamo cannot trace the stand-in card.
    monkeypatch.setattr("vllm.utils.platform_utils.num_compute_units", lambda: 16)
    layer, graphs = awq.built(), []
    dense = awq.load(layer)
    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for x in (torch.randn(20, 128).half(), torch.randn(2, 128).half()):
        assert_close(compiled(x)[0], x.double() @ dense.T)
    (graph,) = graphs
    assert "vllm.rdna_hybrid_w4a16_apply" in graph.code
    assert "rocm_boost" not in graph.code


def test_a_ranks_share_arrives_through_vllms_own_loader(boost, monkeypatch):
    monkeypatch.setattr(parallel_state, "_TP", SimpleNamespace(rank_in_group=1, world_size=2))
    tensors, dense = vllm_awq.checkpoint(Inputs("cpu", torch.float16), 32, 128, 32)
    options = {"bias": False, "params_dtype": torch.float16, "quant_config": awq.quantization()}
    shares = {linear.ColumnParallelLinear: dense()[16:], linear.RowParallelLinear: dense()[:, 64:]}
    for kind, share in shares.items():
        with vllm_awq.building(awq.engine(), awq.CPU):
            layer = kind(128, 32, **options)
            for name, parameter in layer.named_parameters():
                parameter.weight_loader(parameter, tensors[name])
            layer.quant_method.process_weights_after_loading(layer)
        assert type(layer.quant_method) is CONVERTED
        assert_right(layer, share)


@pytest.mark.parametrize(
    ("cause", "layer"),
    [
        ("no zero points", {"zero_point": False}),
        ("Group size -1", {"group_size": -1}),
        ("Group size 16", {"group_size": 16}),
        ("float16 or bfloat16", {"dtype": torch.float32}),
        ("a single group", {"group_size": 128, "k": 128}),
    ],
)
def test_layers_that_stay_stock(boost, cause, layer):
    assert_stock_because(cause, boost, **layer)


@NEWEST
def test_vllms_kernel_does_refuse_a_single_group(monkeypatch):
    monkeypatch.setattr(awq.auto_awq.AutoAWQConfig, "get_quant_method", lambda c, *_: CONVERTED(c))
    layer = awq.built(k=128, group_size=128)
    dense = awq.load(layer)
    with pytest.raises(AssertionError, match="must be contiguous"):
        assert_right(layer, dense)


@pytest.mark.parametrize(("k", "n", "side"), [(96, 16, "input"), (128, 12, "output")])
def test_a_share_that_is_not_aligned_gets_vllms_own_error(boost, monkeypatch, k, n, side):
    monkeypatch.setattr(parallel_state, "_TP", SimpleNamespace(rank_in_group=0, world_size=2))
    refused = pytest.raises(ValueError, match=f"The {side} size is not aligned")
    with vllm_awq.building(awq.engine(), awq.CPU), refused:
        linear.RowParallelLinear(k, n, params_dtype=torch.float16, quant_config=awq.quantization())
    assert (boost.calls("awq"), boost.warnings) == (0, [])


def test_other_kinds_of_layer_keep_their_methods(boost):
    config = awq.quantization(lm_head=True)
    config.modules_to_not_convert = ["layer"]
    with vllm_awq.building(awq.engine(), awq.CPU):
        head = ParallelLMHead(64, 128, quant_config=config, prefix="head")
        skipped = vllm_awq.built_layer(config, 16, 128, torch.float16)
    assert type(head.quant_method) is STOCK
    assert type(skipped.quant_method) is linear.UnquantizedLinearMethod
    assert (boost.calls("awq"), boost.warnings) == (0, [])


@pytest.mark.parametrize(
    ("cause", "part", "settings"),
    [
        ("linear backend triton", "Kernel", {"linear_backend": "triton"}),
        ("load format tensorizer", "Load", {"load_format": "tensorizer"}),
        ("load format ipc_cache", "Load", {"load_format": "ipc_cache"}),
        ("cache_dir", "Compilation", {"cache_dir": "graphs"}),
        ("arrive later", "WeightTransfer", {}),
        pytest.param(
            "linear backend triton",
            "Kernel",
            {"linear_backend_per_quant": {"mixed_precision": "triton"}},
            marks=NEWEST,
        ),
        pytest.param(
            "dense copy", "Kernel", {"rdna_hybrid_w4a16_prefill_dequant": "enable"}, marks=NEWEST
        ),
    ],
)
def test_engines_that_stay_stock(boost, cause, part, settings):
    field = "weight_transfer" if part == "WeightTransfer" else part.lower()
    engine = awq.engine(**{f"{field}_config": getattr(configs, f"{part}Config")(**settings)})
    assert_stock_because(cause, boost, engine)


@pytest.mark.parametrize(
    ("cause", "part", "name"),
    [
        ("offloaded", "offload_config.uva", "cpu_offload_gb"),
        ("offloaded", "offload_config.prefetch", "offload_group_size"),
        ("new ranks", "parallel_config", "enable_elastic_ep"),
    ],
)
def test_weights_that_move_stay_stock(boost, monkeypatch, cause, part, name):
    engine = awq.engine()
    monkeypatch.setattr(attrgetter(part)(engine), name, 1)
    assert_stock_because(cause, boost, engine)


def test_reloaded_weights_land_in_the_tensors_that_graphs_have_captured(boost):
    layer = awq.built(n=24, k=256)
    reload.record_metadata_for_reloading(layer)
    awq.load(layer)
    address, inputs = layer.qweight.data_ptr(), Inputs("cpu", torch.float16)
    inputs.normal(8)  # So that the second checkpoint differs.
    tensors, dense = vllm_awq.checkpoint(inputs, 24, 256, 32)
    with vllm_awq.building(awq.engine(), awq.CPU):
        reload.initialize_layerwise_reload(layer)
        for name, parameter in list(layer.named_parameters()):
            parameter.weight_loader(parameter, tensors[name])
        reload.finalize_layerwise_reload(layer, None)
    assert (type(layer.quant_method), layer.qweight.data_ptr()) == (CONVERTED, address)
    assert_right(layer, dense())


def test_saving_converted_weights_gets_a_warning(boost, tmp_path, monkeypatch):
    monkeypatch.setattr(parallel_state, "_PP", SimpleNamespace(rank_in_group=0, world_size=1))
    layer = awq.built()
    awq.load(layer)
    assert boost.warnings == []
    with vllm_awq.building(awq.engine(), awq.CPU):
        ShardedStateLoader.save_model(layer, str(tmp_path), pattern="{rank}-{part}")
    (warning,) = boost.warnings
    assert "ROCM_BOOST_DISABLE=awq" in warning


@pytest.mark.parametrize(("runner", "method"), [("pooling", STOCK), ("generate", CONVERTED)])
def test_a_pooling_model_stays_stock(boost, runner, method, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    model = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
    (tmp_path / "config.json").write_text(json.dumps(model))
    engine = awq.engine()
    engine.model_config = configs.ModelConfig(str(tmp_path), runner=runner, dtype="float16")
    assert awq.method_of(engine) is method


@pytest.mark.parametrize(
    ("cause", "name", "value"),
    [
        ("batch-invariant", "VLLM_BATCH_INVARIANT", "1"),
        ("VLLM_DISABLED_KERNELS", "VLLM_DISABLED_KERNELS", "X,RDNAHybridW4A16LinearKernel"),
        ("STARTUP_PLAN", "VLLM_ENABLE_STARTUP_PLAN", "1"),
    ],
)
def test_variables_that_keep_it_stock(boost, monkeypatch, cause, name, value):
    engine = awq.engine()
    monkeypatch.setenv(name, value)
    assert_stock_because(cause, boost, engine)


@NEWEST
def test_pre_processed_weights_stay_stock(boost):
    from vllm.model_executor.utils import weights_already_processed

    with weights_already_processed():
        assert_stock_because("pre-processed", boost)


def test_a_build_without_the_hip_kernel_stays_stock(boost, monkeypatch):
    monkeypatch.setattr(torch.ops, "_rocm_C", SimpleNamespace())
    assert_stock_because("lacks wvSplitK_int4_g", boost)


def test_a_card_that_vllm_has_no_such_kernel_for_stays_stock(boost, monkeypatch):
    monkeypatch.setattr(awq.KERNEL_MODULE, "_on_gfx1x", lambda: False)
    assert_stock_because("only targets gfx11/gfx12", boost)


def test_a_layer_goes_back_to_stock_if_converting_it_would_not_fit():
    engine = awq.engine()
    with rocm_torch("gfx1150") as machine, boosted(enable="awq") as boost:
        small, large = awq.built(engine, n=16), awq.built(engine, n=32)
        machine.free_bytes = 12 * 24 * 128
        for layer, method in ((small, CONVERTED), (large, STOCK)):
            assert_right(layer, awq.load(layer))
            assert type(layer.quant_method) is method
        (warning,) = boost.warnings
        assert "lacks the memory" in warning


@pytest.mark.parametrize(("arch", "state"), [("gfx1151", "trial"), ("gfx942", "off")])
def test_status(arch, state):
    with boosted(arch=arch):
        assert states.describe(BY_NAME["awq"], [devices.get(devices.CPU)])["state"] == state


def test_older_releases():
    oldest, first_with_the_kernel, *_ = rig.RELEASES["vllm"]
    files = (__file__, "tests/hosts/vllm/test_awq_cache_key.py")
    files += ("tests/hosts/vllm/test_awq_trial.py", "tests/patches/test_dequant_gemm.py")
    selection = "matches_float64 or ranks or key_of or faster or takes_the_place"
    rig.run_pytest(*files, args=["-k", selection], hosts={"vllm": first_with_the_kernel})
    program = "import json, rocm_boost; print(json.dumps(rocm_boost.status()['patches']))"
    seen = rig.run(program, env={"ROCM_BOOST_ARCH": "gfx1151"}, hosts={"vllm": oldest}).json
    assert {p["state"] for p in seen if p["name"] in ("awq", "dequant-gemm")} == {"unsupported"}
