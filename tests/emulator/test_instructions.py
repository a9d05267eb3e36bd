"""Meanings that are easy to get wrong, and that a kernel's right answer may not depend on."""

import pytest

from tests.emulator.assembly import float_bits
from tests.emulator.snippets import BUFFER, execute, v1_after
from tests.emulator.wave import POISON

ONES = 0xFFFFFFFF
LANES = range(32)


@pytest.mark.parametrize(
    ("line", "result"),
    [
        ("v_nop", 0x11223344),
        ("v_mov_b32 v1, v2", POISON),
        ("v_mov_b16 v1.h, 0x55", 0x00553344),
        ("v_mov_b16 v1.l, v1.h", 0x11221122),
        ("v_cvt_f16_f32 v1.l, 1.0", 0x11223C00),
        ("v_pk_add_f16 v1, 0x40003c00, 1.0", 0x40004000),
        ("v_pk_mul_f16 v1, 0x40003c00, 4.0 op_sel_hi:[1,0] neg_hi:[0,1]", 0xC8004400),
        ("v_pk_lshrrev_b16 v1, 4, v1 op_sel:[0,1] op_sel_hi:[0,0]", 0x03340112),
        ("v_cvt_f32_f16 v1, 0.5", float_bits(0.5)),
        ("v_add_f32_e64 v1, -|-4.0|, neg(1.0)", float_bits(-5.0)),
        ("v_max_num_f32 v1, v2, 2.0", float_bits(2.0)),
        ("v_exp_f32 v1, 0xc3020000", 0),  # 2 to the power of -130 is a denormal.
        ("v_cvt_u32_f32 v1, -1.0", 0),
        ("v_fma_mix_f32 v1, 0x40003c00, 4.0, 1.0 op_sel:[1,0,0] op_sel_hi:[1,0,0]", float_bits(9)),
        ("v_perm_b32 v1, 0x80aabbcc, v1, 0x0c0b0401", 0x00FFCC33),
        ("v_bfe_i32 v1, 0xe0, 4, 4", ONES - 1),
        ("v_lshlrev_b32 v1, 36, v1", 0x12233440),
        ("v_ashrrev_i32 v1, 4, 0x80000000", 0xF8000000),
        ("v_ashrrev_i16 v1, 4, 0x8000", 0x1122F800),
        ("v_mul_hi_i32 v1, -1, 2", ONES),
        ("v_med3_i32 v1, -1, 7, 5", 5),
        ("v_maxmin_i32 v1, -1, 7, 5", 5),
        ("v_mul_i32_i24 v1, 0x1ffffff, 3", ONES - 2),
        ("v_mul_u32_u24 v1, 0x1ffffff, 3", 0x2FFFFFD),
        ("v_sub_nc_u32_e64 v1, 3, 5 clamp", 0),
        ("v_mad_i64_i32 v[0:1], null, -2, 3, 1", ONES),
        ("v_dual_mov_b32 v2, 5 :: v_dual_mov_b32 v1, v2", POISON),
    ],
)
def test_vector(line, result):
    assert v1_after("v_mov_b32 v1, 0x11223344", line) == [result] * 32


@pytest.mark.parametrize(
    ("line", "result", "scc"),
    [
        ("s_add_u32 s8, -1, 2", 1, 1),
        ("s_add_i32 s8, -1, 2", 1, 0),
        ("s_add_co_i32 s8, 0x7fffffff, 1", 0x80000000, 1),
        ("s_sub_u32 s8, 1, 2", ONES, 1),
        ("s_add_co_ci_u32 s8, 1, 2", 4, 0),
        ("s_subb_u32 s8, 2, 2", ONES, 1),
        ("s_lshl_b32 s8, 2, 31", 0, 0),
        ("s_mul_hi_i32 s8, -1, 2", ONES, 1),
        ("s_movk_i32 s8, 0xfffe", ONES - 1, 1),
        ("s_addk_i32 s8, 0xffff", 8, 0),
        ("s_cmpk_lt_u32 s8, 0xffff", 9, 1),
        ("s_cmpk_lt_i32 s8, 0xffff", 9, 0),
        ("s_cmp_neq_f32 0x80000000, 0", 9, 0),
        ("s_bfe_i32 s8, 0xe0, 0x40004", ONES - 1, 1),
        ("s_min_u32 s8, -1, 2", 2, 0),
        ("s_and_not1_saveexec_b32 s8, 5", ONES, 0),
    ],
)
def test_scalar(line, result, scc):
    before = ("s_mov_b32 s8, 9", "s_cmp_eq_u32 0, 0")
    after = ("s_cselect_b32 s9, 1, 0", "v_writelane_b32 v1, s8, 0", "v_writelane_b32 v1, s9, 1")
    assert v1_after(*before, line, *after)[:2] == [result, scc]


def test_a_64_bit_field_extends_its_sign_into_the_high_word():
    lines = ("s_mov_b32 s8, -2", "s_mov_b32 s9, 0", "s_bfe_i64 vcc, s[8:9], 0x200000")
    assert v1_after(*lines, "v_mov_b32 v1, vcc_hi") == [ONES] * 32


def test_a_carry_goes_from_the_low_word_to_the_high():
    lines = ("v_add_co_u32 v2, s8, v0, -2", "v_add_co_ci_u32_e64 v1, null, 5, 0, s8")
    assert v1_after(*lines) == [5, 5] + [6] * 30


def test_a_comparison_is_false_in_inactive_lanes():
    lines = ("s_mov_b32 exec_lo, 6", "v_cmp_eq_u32 s8, v0, v0", "v_writelane_b32 v1, s8, 0")
    assert v1_after(*lines)[0] == 6


@pytest.mark.parametrize(
    ("line", "of_lane"),
    [
        ("v_mov_b32_dpp v1, v0 row_xmask:3 row_mask:0xf bank_mask:0xf", lambda i: i ^ 3),
        (
            "v_mov_b32_dpp v1, v0 row_shr:1 row_mask:0xf bank_mask:0xf",
            lambda i: i - 1 if i % 16 else 99,
        ),
        (
            "v_mov_b32_dpp v1, v0 row_shl:1 row_mask:0xf bank_mask:0xf bound_ctrl:1",
            lambda i: i + 1 if i % 16 < 15 else 0,
        ),
        (
            "v_mov_b32_dpp v1, v0 quad_perm:[3,2,1,0] row_mask:0x2 bank_mask:0x1",
            lambda i: i ^ 3 if 16 <= i < 20 else 99,
        ),
        ("v_permlanex16_b32 v1, v0, 0x89abcdef, 0x1234567", lambda i: 31 - i),
        ("ds_bpermute_b32 v1, v100, v0 offset:8", lambda i: (i + 2) % 32),
    ],
)
def test_cross_lane(line, of_lane):
    result = v1_after("v_mov_b32 v1, 99", line, "s_waitcnt lgkmcnt(0)")
    assert result == [of_lane(lane) for lane in LANES]


def test_a_lane_past_a_buffers_end_loads_zero_and_stores_nothing():
    load = ("buffer_load_b32 v1, v100, s[4:7], 0 offen", "s_waitcnt vmcnt(0)")
    assert v1_after(*BUFFER, *load)[2:6] == [1002, 1003, 0, 0]
    assert execute(*BUFFER, "buffer_store_b32 v0, v100, s[4:7], 0 offen")[2:6] == [2, 3, 1004, 1005]


@pytest.mark.parametrize(
    ("opcode", "result"),
    [("u16", 1000), ("d16_b16", 0x1122_0000 + 1000), ("d16_hi_b16", (1000 << 16) + 0x3344)],
)
def test_only_a_d16_load_keeps_the_other_half(opcode, result):
    lines = (f"global_load_{opcode} v1, v100, s[4:5]", "s_waitcnt vmcnt(0)")
    assert v1_after("v_mov_b32 v1, 0x11223344", *lines)[0] == result
