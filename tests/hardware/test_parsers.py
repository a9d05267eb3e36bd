"""Architecture names and KFD topology."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rocm_boost.hardware import architectures, kfd
from tests.rig.installation import write_nodes

KNOWN = st.sampled_from(sorted(architectures.FAMILIES))
FEATURES = st.lists(st.sampled_from([":xnack-", ":xnack+", ":sramecc+", ":sramecc-"]), max_size=2)
LINES = st.lists(st.from_regex(r"x_[a-z]{1,9} [0-9]{1,19}", fullmatch=True), max_size=4)


@given(KNOWN, FEATURES, st.sampled_from([str.lower, str.upper]))
def test_a_known_name_survives_features_and_case(arch, features, case):
    assert architectures.parse(case(arch + "".join(features))) == arch


@given(st.text() | st.text("gfx0129ac:+- \n").map("gfx{}".format) | st.none() | st.binary())
def test_any_name_gives_none_or_a_bare_name(name):
    arch = architectures.parse(name)
    assert arch is None or (arch.isalnum() and architectures.parse(arch) == arch)


@pytest.mark.parametrize("name", ["NVIDIA H200", "gfx11", "gfx11-generic", "gfx11000", "xgfx1100"])
def test_part_of_a_name_is_no_name(name):
    assert architectures.parse(name) is None


def test_gfx1250_is_not_rdna():
    assert architectures.is_rdna("gfx1201")
    assert not architectures.is_rdna("gfx1250")
    assert "gfx1250" not in architectures.RDNA3_PLUS


@given(KNOWN, LINES, st.sampled_from(["\n", "\r\n"]), st.randoms())
def test_kfd_gives_each_architecture_back(arch, others, newline, random):
    version = int(arch[3:-2]) * 10000 + int(arch[-2], 16) * 100 + int(arch[-1], 16)
    lines = ["simd_count 8", f"gfx_target_version {version}", *others]
    random.shuffle(lines)
    assert kfd.parse(3, newline.join(lines)) == kfd.Node(3, arch)


@given(st.text(), st.text() | st.text("0123456789²-_ "))
def test_kfd_takes_any_text(before, value):
    node = kfd.parse(0, f"{before}\nsimd_count 4\ngfx_target_version {value}")
    assert node is not None
    assert node.arch is None or node.arch.startswith("gfx")


def test_nodes_come_in_numeric_order_without_cpus_or_hidden_ones(tmp_path):
    write_nodes(tmp_path, None, "gfx90a", *["gfx1100"] * 8, "gfx1151")
    (tmp_path / "3" / "properties").unlink()
    (tmp_path / "README").touch()
    found = [(node.number, node.arch) for node in kfd.read(tmp_path)]
    middle = [(number, "gfx1100") for number in range(4, 11)]
    assert found == [(1, None), (2, "gfx90a"), *middle, (11, "gfx1151")]


@pytest.mark.parametrize(
    ("variables", "numbers"),
    [
        ({}, [1, 2, 3]),
        ({"HIP_VISIBLE_DEVICES": "2, 0"}, [3, 1]),
        ({"HIP_VISIBLE_DEVICES": ""}, []),
        ({"CUDA_VISIBLE_DEVICES": "1,7,0"}, [2]),
        ({"HIP_VISIBLE_DEVICES": "0", "CUDA_VISIBLE_DEVICES": "1"}, [1]),
        ({"ROCR_VISIBLE_DEVICES": "1,2", "HIP_VISIBLE_DEVICES": "1"}, [3]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-00000000000000A2"}, [2]),
    ],
)
def test_visibility_variables(variables, numbers):
    nodes = [kfd.Node(number, "gfx1100", 0xA0 + number) for number in (1, 2, 3)]
    assert [node.number for node in kfd.visible(nodes, variables)] == numbers
