"""`rope` through Diffusers' shared function, Qwen-Image's and its copies."""

import functools
import importlib
import inspect
import itertools
import re
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.models import embeddings
from diffusers.models.transformers import transformer_flux, transformer_qwenimage
from torch._dynamo.testing import CompileCounterWithBackend

from rocm_boost.ops import compare
from rocm_boost.state import process
from rocm_boost.tuning import sizes, trial
from rocm_boost.tuning.results import Candidate
from tests.rig.boost import boosted
from tests.rig.rocm_torch import rocm_torch
from tests.rig.rotation import exact, random_call
from tests.rig.scripted_trial import ScriptedTrial

enabled = functools.partial(boosted, arch="gfx1151", enable="rope")
SHARED, QWEN = (embeddings, "apply_rotary_emb"), (transformer_qwenimage, "apply_rotary_emb_qwen")
MODES = {
    "flux": (SHARED, "neighbours", 1, {"sequence_dim": 1}),
    "cogvideox": (SHARED, "neighbours", 2, {}),
    "cosmos": (SHARED, "halves", 2, {"use_real_unbind_dim": -2}),
    "glm": (SHARED, "halves", 1, {"use_real_unbind_dim": -2, "sequence_dim": 1}),
    "lumina": (SHARED, "complex", 1, {"use_real": False}),
    "qwen": (QWEN, "complex", 1, {"use_real": False}),
    "qwen-real": (QWEN, "neighbours", 2, {}),
}
every_mode = pytest.mark.parametrize("mode", MODES)


def rotate(mode, x, tables):
    place, _, _, options = MODES[mode]
    return getattr(*place)(x, tables, **options)


def inputs_for(mode, device, shape=(2, 5, 6, 16), dtype=torch.bfloat16):
    _, form, token_dim, _ = MODES[mode]
    return random_call(shape, form, token_dim, dtype, device, batched=mode == "lumina")


def check(mode, x, tables):
    """Ours has stock's layout, and its bits or, for complex numbers, at most twice its error."""
    _, form, token_dim, _ = MODES[mode]
    expected, answer = rotate(mode, x, tables), exact(x, tables, token_dim, form == "halves")
    with enabled() as boost:
        output = rotate(mode, x, tables)
        assert (boost.calls("rope"), boost.warnings) == (1, [])
    assert (output.dtype, output.shape) == (expected.dtype, expected.shape)
    assert strides(output) == strides(expected)
    assert (output - answer).norm() <= 2 * (expected - answer).norm() < 0.01 * answer.norm()
    assert form == "complex" or torch.equal(output, expected)


def strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


@every_mode
@pytest.mark.parametrize(
    ("dtype", "dim"), [(torch.bfloat16, 128), (torch.float16, 120), (torch.float32, 6)], ids=str
)
def test_each_mode_matches_float64_and_stock(device, mode, dtype, dim):
    check(mode, *inputs_for(mode, device, (2, 9, 5, dim), dtype)[:2])


@pytest.mark.parametrize("mode", ["cosmos", "qwen"])
@pytest.mark.parametrize("sizes", [(2, 3, 2), (1, 3, 2), (2, 1, 3)], ids=str)
def test_any_order_of_dimensions_with_gaps(device, mode, sizes):
    x, tables, _ = inputs_for(mode, device, (*sizes, 16))
    for order, width in itertools.product(itertools.permutations(range(3)), (16, 48)):
        whole = torch.empty_permuted((*sizes, width), (*order, 3), dtype=x.dtype, device=device)
        check(mode, whole[..., -16:].copy_(x), tables)


@pytest.mark.parametrize("kind", ["16 bits", "sliced", "a list", "on the CPU", "one for the batch"])
def test_other_tables(device, kind):
    mode = "lumina" if kind == "one for the batch" else "flux"
    x, tables, _ = inputs_for(mode, device)
    changes = {
        "16 bits": lambda: (tables[0].bfloat16(), tables[1].half()),
        "sliced": lambda: (tables[0].repeat(2, 3)[5:, 16:32], tables[1]),
        "a list": lambda: list(tables),
        "on the CPU": lambda: tuple(table.cpu() for table in tables),
        "one for the batch": lambda: tables[:1],
    }
    check(mode, x, changes[kind]())


def test_every_copy_of_qwens_function_is_reached(device):
    root, found = Path(diffusers.__file__).parent, []
    for file in root.rglob("*.py"):
        for name in re.findall(r"def (\w+)\([^)]*use_real_unbind_dim", file.read_text("utf-8")):
            module = ".".join(file.relative_to(root.parent).with_suffix("").parts)
            found.append((importlib.import_module(module), name))
    assert {SHARED, QWEN} <= set(found)
    x, tables, answer = inputs_for("cogvideox", device, dtype=torch.float32)
    with enabled() as boost:
        for place in found:
            torch.testing.assert_close(getattr(*place)(x, tables, True, -1), answer.float())
        assert boost.calls("rope") == len(found)


def flux_attention(device):
    """It has imported the function by name."""
    torch.manual_seed(0)
    layer = transformer_flux.FluxAttention(32, heads=2, dim_head=16, pre_only=True).to(device)
    x, tables = torch.randn(2, 5, 32, device=device), inputs_for("flux", device)[1]
    return functools.partial(layer, x, image_rotary_emb=tables)


def test_a_layer_gets_it_but_not_while_it_trains(device):
    attend = flux_attention(device)
    expected = attend()
    with enabled() as boost:
        assert attend().grad_fn is not None
        assert boost.calls("rope") == 0
        with torch.no_grad():
            torch.testing.assert_close(attend(), expected)
        assert boost.calls("rope") == 2


@torch.no_grad()
def test_compiled_code_is_whole_and_left_to_the_compiler(device):
    attend, counter = flux_attention(device), CompileCounterWithBackend("eager")
    expected = attend()
    with enabled() as boost:
        compiled = torch.compile(attend, fullgraph=True, backend=counter)
        torch.testing.assert_close(compiled(), expected)
        assert boost.calls("rope") == 0
        assert "left to the compiler" in str(process.tally("rope", "diffusers.rope").declines)
    assert "stack" in counter.graphs[0].code


UNCOVERED = {
    "a table in float64": ("flux", lambda x, t: (x, (t[0].double(), t[1]))),
    "the input is float64": ("flux", lambda x, t: (x.double(), t)),
    "gradients": ("flux", lambda x, t: (x, (t[0], t[1].clone().requires_grad_()))),
    "a table without a row for each token": ("flux", lambda x, t: (x, (t[0][:1], t[1][:1]))),
    "a last stride that is not 1": ("flux", lambda x, t: (x.repeat(1, 1, 1, 2)[..., ::2], t)),
    "a broadcast input": ("flux", lambda x, t: (x[:, :, :1].expand(x.shape), t)),
    "conjugated": ("qwen", lambda x, t: (x, t.conj())),
    "negated": ("flux", lambda x, t: (x, (t[0], torch._neg_view(t[1])))),
    "not a rotation": ("qwen", lambda x, t: (x, t[0, :1])),
}


@pytest.mark.parametrize("words", UNCOVERED)
def test_what_it_does_not_cover_stays_stock(device, words):
    mode, change = UNCOVERED[words]
    x, tables = change(*inputs_for(mode, device)[:2])
    expected = rotate(mode, x, tables)
    with enabled() as boost:
        assert torch.equal(rotate(mode, x, tables), expected)
        assert (boost.calls("rope"), boost.warnings) == (0, [])
        assert words in str(process.tally("rope", "diffusers.rope").declines)


@pytest.mark.parametrize("options", [{"sequence_dim": 3}, {"sequence_dim": 2}, {"use_real": False}])
def test_the_hosts_error_passes_through(device, options):
    x, tables, _ = inputs_for("flux", device)
    with pytest.raises((ValueError, RuntimeError, AttributeError)) as expected:
        embeddings.apply_rotary_emb(x, tables, **options)
    with enabled() as boost, pytest.raises(expected.type) as found:
        embeddings.apply_rotary_emb(x, tables, **options)
    assert (str(found.value), boost.warnings) == (str(expected.value), [])


def test_a_release_that_turns_the_other_way_stays_stock(device, monkeypatch):
    later = {}
    source = inspect.getsource(embeddings.apply_rotary_emb)
    exec(source.replace("[-x_imag, x_real]", "[x_imag, -x_real]"), vars(embeddings), later)
    monkeypatch.setattr(*SHARED, later["apply_rotary_emb"])
    x, tables, _ = inputs_for("flux", device)
    expected, state = rotate("flux", x, tables), torch.get_rng_state()
    with enabled() as boost:
        assert torch.equal(rotate("flux", x, tables), expected)
        assert "not a rotation" in str(process.tally("rope", "diffusers.rope").declines)
        assert boost.calls("rope") == 0
    assert torch.equal(torch.get_rng_state(), state)


@every_mode
def test_a_trial_gets_calls_of_its_class_at_other_sizes(mode, monkeypatch):
    asked = []
    monkeypatch.setattr(trial, "run", lambda contest, call, **_: asked.append((contest, call)))
    monkeypatch.setattr(sizes, "MIN_BYTES", 0)
    with rocm_torch("gfx1151"), boosted():
        rotate(mode, *inputs_for(mode, "cpu")[:2])
    ((contest, call),) = asked
    seeded = call.seeded({"values": 3 * contest.spec.values})
    spec = seeded.describe()
    assert (spec.shape, spec.values) == (contest.spec.shape, 3 * contest.spec.values)
    assert all(map(compare.is_informative, (*seeded.inputs(), seeded.stock())))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["flux", "qwen"])
def test_a_trial_finds_it_right_and_a_graph_replays_it(device, mode, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # Keeps the card's lock to this test.
    x, tables, _ = inputs_for(mode, device, (1, 4096, 24, 128))
    graph = torch.cuda.CUDAGraph()
    with boosted(arch="gfx1151"):
        rotate(mode, x, tables)
    (result,) = ScriptedTrial.stored()
    assert result.ms(Candidate.of("rope", {}))
    with enabled() as boost:
        rotate(mode, x, tables)
        with torch.cuda.graph(graph):
            output = rotate(mode, x, tables)
        assert boost.calls("rope") == 2
    x.neg_()
    graph.replay()
    torch.testing.assert_close(output, rotate(mode, x, tables))


@pytest.mark.gpu
@pytest.mark.parametrize("far", range(3))
def test_offsets_past_2_to_the_31(device, far):
    x, tables, _ = inputs_for("flux", device, (3, 3, 3, 16))
    apart = [*x.stride()[:far], 2**30 + 256, *x.stride()[far + 1 :]]
    check("flux", x.new_empty_strided(x.shape, apart).copy_(x), tables)
