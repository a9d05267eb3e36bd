"""Runs a few lines of assembly as a kernel, for the tests of the emulator itself."""

import struct

import numpy as np

from tests.emulator.kernel import Kernel

ADDRESS = 0x7F00_0000_1000
WORDS = 64

_KERNEL = """
    .amdgcn_target "amdgcn-amd-amdhsa--{arch}"
    s_load_b64 s[4:5], s[0:1], 0x0
    v_lshlrev_b32_e32 v100, 2, v0
    s_waitcnt lgkmcnt(0)
    {code}
    s_endpgm
    .amdhsa_kernel snippet
    .amdhsa_group_segment_fixed_size 0
    .amdhsa_private_segment_fixed_size 8
    .amdhsa_user_sgpr_count 2
    .amdhsa_user_sgpr_dispatch_ptr 0
    .amdhsa_user_sgpr_queue_ptr 0
    .amdhsa_wavefront_size32 1
"""
BUFFER = ("s_mov_b32 s6, 16", "s_mov_b32 s7, 0x31027000")
"""Makes s[4:7] a raw buffer of the tensor's first four words."""


def execute(*lines, arch="gfx1151", waves=1, workgroups=1):
    """Returns the one tensor's words, which start as 1000, 1001 and so on.

    s[4:5] is its address, v0 the thread's number and v100 four times that. Shared memory is as
    large as the tensor, and each lane has 8 bytes of scratch.
    """
    tensor = np.arange(1000, 1000 + WORDS, dtype=np.uint32)
    kernel = Kernel(_KERNEL.format(arch=arch, code="\n".join(lines)))
    regions = [(ADDRESS, tensor.view(np.uint8))]
    kernel.run(workgroups, waves, tensor.nbytes, struct.pack("Q", ADDRESS), regions)
    return tensor.tolist()


def v1_after(*lines, **options):
    """v1, in each of the first wave's lanes."""
    store = ("s_mov_b32 exec_lo, -1", "global_store_b32 v100, v1, s[4:5]")
    return execute(*lines, *store, **options)[:32]
