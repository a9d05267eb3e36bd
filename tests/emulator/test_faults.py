"""What the emulator refuses. Beside it is some of the nearest code that it must accept."""

import pytest

from tests.emulator import kernel
from tests.emulator.fault import Fault
from tests.emulator.snippets import BUFFER, execute, v1_after

LOAD = "global_load_b32 v1, v100, s[4:5]"
STORE_TO_LDS = "ds_store_b32 v100, v0"
LOAD_OTHER_WAVES = ("v_xor_b32 v2, 0x80, v100", "ds_load_b32 v1, v2")
WAIT = "s_waitcnt lgkmcnt(0)"
WMMA = "v_wmma_f32_16x16x16_f16 v[16:23], v[8:15], v[8:15], 0"
SIGNAL, BARRIER_WAIT = "s_barrier_signal -1", "s_barrier_wait -1"

REFUSED = {
    "an unknown opcode or form": [
        ["v_sin_f32_e32 v1, v0"],
        ["s_endpgm", "s_sleep 1"],  # Even in code that is never reached.
        ["global_load_i16 v1, v100, s[4:5]"],
        ["global_atomic_add_u32 v100, v0, s[4:5]"],
        ["v_wmma_i32_16x16x16_iu8 v[16:23], v[8:11], v[8:11], 0"],
        ["v_add_f32_e64 v1, v0, v0 clamp"],
        ["v_mad_u64_u32 v[2:3], s8, v0, v0, 0"],
    ],
    "an unknown modifier": [
        ["v_add_f32_e64 v1, v0, v0 mul:2"],
        ["v_dual_mov_b32 v1, v0 :: v_dual_mov_b32 v2, v0 mul:2"],
    ],
    "outside every tensor": [
        [f"{LOAD} offset:129"],  # The last lane's last byte.
        ["global_store_b32 v100, v0, s[4:5] offset:-1"],
        ["s_load_b32 s8, s[4:5], 0x100"],
        [*BUFFER, "buffer_load_b32 v1, v100, s[4:7], 0xf4 offen"],
    ],
    "outside shared memory": [[f"{STORE_TO_LDS} offset:132"]],
    "outside the lane's scratch": [
        ["s_mov_b32 exec_lo, 1", "scratch_store_b32 off, v0, off offset:8"]
    ],
    "unaligned": [[f"{STORE_TO_LDS} offset:2"]],
    "read before it was written": [
        [STORE_TO_LDS, "ds_load_b32 v1, v100 offset:4"],
        ["scratch_store_b32 off, v0, off", "scratch_load_b32 v1, off, off offset:4"],
    ],
    "used before the wait": [
        [LOAD, "v_mov_b32 v2, v1"],
        [LOAD, "v_mov_b32 v1, 0"],  # The load could land after it.
        [LOAD, WAIT, "v_mov_b32 v2, v1"],
        [LOAD, "s_waitcnt vmcnt(1)", "v_mov_b32 v2, v1"],
        [LOAD, "global_load_b32 v2, v1, s[4:5]"],
        [STORE_TO_LDS, "ds_load_b32 v1, v100", "s_waitcnt vmcnt(0)", "v_mov_b32 v2, v1"],
        ["ds_bpermute_b32 v1, v100, v0", "v_mov_b32 v2, v1"],
        # Scalar loads return in any order.
        [
            *("s_load_b32 s8, s[4:5], 0x0", "s_load_b32 s9, s[4:5], 0x4"),
            *("s_waitcnt lgkmcnt(1)", "s_mov_b32 s10, s8"),
        ],
    ],
    "a barrier before the wait": [[STORE_TO_LDS, "s_barrier"], [STORE_TO_LDS, SIGNAL]],
    "has not signalled": [[BARRIER_WAIT]],
    "between a barrier's signal and its wait": [[SIGNAL, STORE_TO_LDS]],
    "not a raw buffer": [[*BUFFER, "s_mov_b32 s7, 0", "buffer_load_b32 v1, v100, s[4:7], 0 offen"]],
    "offset that wraps": [
        [*BUFFER, "v_mov_b32 v2, -4", "buffer_load_b32 v1, v2, s[4:7], 0 offen offset:4"]
    ],
    "halves of a matrix operand differ": [["v_mov_b32 v8, v0", WMMA]],
    "inactive lanes": [["s_mov_b32 exec_lo, 0xffff", WMMA]],
}


@pytest.mark.parametrize(
    ("message", "lines"), [(message, lines) for message, each in REFUSED.items() for lines in each]
)
def test_refused(message, lines):
    with pytest.raises(Fault, match=message):
        execute(*lines)


def test_a_fault_says_where():
    with pytest.raises(Fault, match=f"`{STORE_TO_LDS}` in workgroup 0, wave 2, instruction 3"):
        execute(STORE_TO_LDS, waves=3)


def test_the_last_byte_of_a_tensor_is_inside_it():
    assert v1_after(f"{LOAD} offset:128", "s_waitcnt vmcnt(0)")[-1] == 1063


def test_an_inactive_lane_may_hold_any_address():
    lines = ("s_mov_b32 exec_lo, 1", f"{LOAD} offset:252", "s_waitcnt vmcnt(0)")
    assert v1_after("v_mov_b32 v1, 7", *lines) == [1063] + [7] * 31


@pytest.mark.parametrize(
    "wait", ["s_waitcnt vmcnt(1)", "s_wait_loadcnt 0x1", "s_wait_loadcnt_dscnt 0x100"]
)
def test_vector_loads_return_in_order(wait):
    loads = (LOAD, "global_load_b32 v2, v100, s[4:5]", wait)
    assert v1_after(*loads)[3] == 1003
    with pytest.raises(Fault, match="used before the wait"):
        execute(*loads, "v_mov_b32 v3, v2")


@pytest.mark.parametrize("barrier", [["s_barrier"], [SIGNAL, BARRIER_WAIT]], ids=["rdna3", "rdna4"])
def test_a_barrier_lets_waves_exchange(barrier):
    lines = (STORE_TO_LDS, WAIT, *barrier, *LOAD_OTHER_WAVES, WAIT)
    assert v1_after(*lines, waves=2) == list(range(32, 64))


@pytest.mark.parametrize(
    "lines",
    [
        pytest.param([STORE_TO_LDS, *LOAD_OTHER_WAVES], id="a load, then a store"),
        pytest.param(["v_and_b32 v2, 0x7f, v100", "ds_store_b32 v2, v0"], id="two stores"),
        pytest.param([*LOAD_OTHER_WAVES, STORE_TO_LDS], id="a store, then a load"),
    ],
)
def test_waves_race_without_a_barrier(lines):
    with pytest.raises(Fault, match="a race"):
        execute(STORE_TO_LDS, WAIT, "s_barrier", *lines, waves=2)


def test_waves_may_store_the_same_bytes_to_one_place():
    copies = ("v_and_b32 v2, 0x7f, v100", "ds_store_b32 v2, v2", WAIT, "s_barrier")
    read_back = ("ds_load_b32 v1, v2", WAIT, "global_store_b32 v100, v1, s[4:5]")
    assert execute(*copies, *read_back, waves=2)[:64] == [*range(0, 128, 4)] * 2


def test_a_load_races_with_a_later_waves_store_though_it_ran_first():
    only_first_loads = (
        *("v_cmp_gt_u32 vcc_lo, 32, v0", "s_cbranch_vccz .Lsecond", *LOAD_OTHER_WAVES, "s_endpgm"),
        *(".Lsecond:", STORE_TO_LDS),
    )
    with pytest.raises(Fault, match=r"a race.*ds_store_b32.*wave 1"):
        execute(STORE_TO_LDS, WAIT, "s_barrier", *only_first_loads, waves=2)


def test_shared_memory_does_not_outlive_its_workgroup():
    first_stores = ("s_cmp_eq_u32 s2, 0", "s_cbranch_scc0 .Lload", STORE_TO_LDS, ".Lload:")
    with pytest.raises(Fault, match=r"read before it was written.*workgroup 1"):
        execute(*first_stores, "ds_load_b32 v1, v100", workgroups=2)


def test_an_endless_loop_ends_even_with_a_barrier_in_it(monkeypatch):
    monkeypatch.setattr(kernel, "PATIENCE", 100)
    with pytest.raises(Fault, match="endless"):
        execute(".Lagain:", "s_barrier", "s_branch .Lagain")


@pytest.mark.parametrize("arch", ["gfx942", "gfx1030", "gfx1250"])
def test_other_cards_are_refused(arch):
    with pytest.raises(Fault, match=arch):
        execute(arch=arch)
