import contextlib
import io
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rocm_boost import log, runtime
from rocm_boost.patches import PATCHES
from tests.rig.boost import boosted

NAMES = [patch.name for patch in PATCHES]
VARIABLES = ["DISABLE", "ENABLE", "SET", "ARCH", "LOG", "HOME"]


def read(**variables):
    return runtime.read_settings({f"ROCM_BOOST_{k.upper()}": v for k, v in variables.items()})


@given(
    st.lists(st.sampled_from(NAMES)),
    st.sampled_from([",", ";", " ", ", ", " ;\t"]),
    st.sampled_from([str, str.upper, lambda name: name.replace("-", "_").title()]),
    st.sampled_from(["", '"', "'"]),
)
def test_lists_take_any_separator_case_and_quotes(names, separator, spell, quote):
    text = quote + separator.join(map(spell, names)) + quote
    assert (read(disable=text).disabled, read(enable=text).enabled) == (set(names), set(names))
    assert read(disable=text, enable=text).problems == ()


@pytest.mark.parametrize("word", ["all", "1", "True", "yes", '"on"'])
def test_a_yes_disables_everything(word):
    chosen = read(disable=word, enable="gemm")
    assert (chosen.disabled, chosen.enabled) == (
        {*NAMES, "trial", "runs"} - {"worker-settings"},
        set(),
    )


@pytest.mark.parametrize("word", ["", " ", '""', "0", "FALSE", "no", "off"])
def test_a_no_disables_nothing(word):
    assert read(disable=word) == read()


@pytest.mark.parametrize("site", runtime.SCHEMA.sites)
def test_a_site_can_be_disabled_but_not_enabled(site):
    assert (read(disable=site.upper()).disabled, read(disable=site).problems) == ({site}, ())
    assert (read(enable=site).enabled, len(read(enable=site).problems)) == (set(), 1)


def test_what_passes_all_on_to_workers_goes_off_only_by_name():
    assert read(disable="all,worker-settings").disabled == {*NAMES, "trial", "runs"}


def test_empty_variables_count_as_unset():
    assert read(**dict.fromkeys(VARIABLES, "")) == read()


def test_enable_1_forces_nothing():
    (problem,) = read(enable="1").problems
    assert (read(enable="1").enabled, "is on without it" in problem) == (set(), True)


def test_enable_0_says_how_to_switch_the_package_off():
    (problem,) = read(enable="0").problems
    assert (read(enable="0").disabled, "ROCM_BOOST_DISABLE=all" in problem) == (set(), True)


def test_enable_all_leaves_out_the_repairs_of_what_may_work_already():
    of_sglang = {"sglang-attention", "sglang-rmsnorm"}
    assert read(enable="all").enabled == set(NAMES) - {"attention-fallback", *of_sglang}
    assert read(enable="all,attention_fallback").enabled == set(NAMES) - of_sglang


@pytest.mark.parametrize("text", ["gemm on", "1,gemm", "gemm; yes", "gemm off"])
def test_a_yes_or_no_counts_only_as_the_whole_value(text):
    chosen = read(disable=text)
    (problem,) = chosen.problems
    assert (chosen.disabled, "in a list of patch names" in problem) == ({"gemm"}, True)


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("disable", "gemm"),
        ("disable", '"1"'),
        ("disable", ""),
        ("enable", "chunking"),
        ("set", "chunking.rows=64"),
        ("arch", "gfx1151"),
        ("log", "info"),
    ],
)
def test_a_trailing_comment_changes_nothing(variable, text):
    assert read(**{variable: f"{text}  # slow on all 1 of my cards"}) == read(**{variable: text})


def test_a_comment_ends_with_its_line():
    assert read(disable="gemm, # slow\nchunking").disabled == {"gemm", "chunking"}


def test_a_folder_may_have_a_hash_in_its_name():
    assert read(home="/data/#1").home == "/data/#1"


@pytest.mark.parametrize("value", ["1,024", "1 024", "1;024", "1,5"])
def test_no_fragment_of_a_number_is_applied(value):
    chosen = read(set=f"chunking.rows={value},chunking.heads=4")
    (problem,) = chosen.problems
    assert chosen.set_for("chunking") == {"heads": 4}
    assert f"rows={value}" in problem
    assert "no comma or space" in problem


def test_values_are_read():
    chosen = read(
        set='"Chunking.Rows = 1024; unified_tile.block-m=64 gemm.backend=Triton,trial.seconds=0.5"',
        arch=" GFX90A:sramecc+:xnack- ",
        log="'Debug'",
        home='"C:\\My Files\\cache"',
    )
    assert chosen.values == {
        "chunking": {"rows": 1024},
        "unified-tile": {"block_m": 64},
        "gemm": {"backend": "triton"},
        "trial": {"seconds": 0.5},
    }
    assert (chosen.arch, chosen.log, chosen.home) == ("gfx90a", "debug", "C:\\My Files\\cache")
    assert (chosen.problems, chosen.enabled) == ((), set())


@pytest.mark.parametrize(
    ("variable", "text", "named", "nearest"),
    [
        ("disable", "chunkng,gemm", "chunkng", "chunking"),
        ("disable", "torch-sdpa", "torch-sdpa", "torch.sdpa"),
        ("enable", "kvlayout", "kvlayout", "kv-layout"),
        ("set", "chunking.row=4", "chunking.row", "chunking.rows"),
        ("set", "chunking.rows=-4", "chunking.rows=-4", "1"),
        ("set", "unified-tile.tile=60", "unified-tile.tile=60", "64"),
        ("set", "unified-tile.tile=4096", "unified-tile.tile=4096", "256"),
        ("set", "gemm.backend=triten", "triten", "triton"),
        ("arch", "1151", "1151", "gfx1151"),
        ("log", "verbos", "verbos", "debug"),
        ("disabled", "gemm", "ROCM_BOOST_DISABLED", "ROCM_BOOST_DISABLE"),
    ],
)
def test_a_bad_value_gets_one_warning_with_the_nearest_good_one(variable, text, named, nearest):
    with boosted(**{variable: text}) as boost, runtime.using(read(**{variable: text})):
        (warning,) = boost.warnings
    assert named in warning
    assert f"(nearest: {nearest})" in warning


def test_the_rest_still_applies():
    chosen = read(disable="nope,gemm", set="chunking.rows=x,chunking.heads=4,unified-tile.tile=48")
    assert (chosen.disabled, chosen.set_for("chunking")) == ({"gemm"}, {"heads": 4})
    assert chosen.bad_tiles == {"unified-tile"}


KEYS = [
    f"{name}.{p.name}" for name, parameters in runtime.SCHEMA.parameters.items() for p in parameters
]
NUMBERS = st.integers().map(str) | st.floats().map(str) | st.text()


@given(st.dictionaries(st.sampled_from(VARIABLES), st.text()), st.sampled_from(KEYS), NUMBERS)
def test_no_text_raises_or_yields_an_invalid_value(variables, key, number):
    assert read(**variables).disabled <= {*NAMES, "trial", "runs", *runtime.SCHEMA.sites}
    name, _, parameter = key.partition(".")
    value = read(set=f"{key}={number}").set_for(name).get(parameter)
    known = next(p for p in runtime.SCHEMA.parameters[name] if p.name == parameter)
    assert value is None or value in known.choices or known.low <= value <= known.high


def test_the_log_goes_to_stderr_even_if_the_root_logger_writes_to_stdout(capsys):
    elsewhere = logging.StreamHandler(io.StringIO())
    with contextlib.ExitStack() as stack:
        logging.getLogger().addHandler(elsewhere)
        stack.callback(logging.getLogger().removeHandler, elsewhere)
        with boosted():
            log.warn_once("topic", "heard")
        with boosted(log="off"):
            log.warn_once("topic", "unheard")
    assert tuple(capsys.readouterr()) == ("", "rocm-boost: heard\n")
    assert elsewhere.stream.getvalue() == ""
