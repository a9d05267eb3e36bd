"""A stand-in for AMD's management library that reports one GPU, named by RIG_CARD."""

import enum
import os

MEMORY = 32 * 2**30


class AmdSmiException(Exception):
    pass


class AmdSmiMemoryType(enum.Enum):
    VRAM = 0
    VIS_VRAM = 1
    GTT = 2


def amdsmi_init(*_):
    pass


def amdsmi_shut_down():
    pass


def amdsmi_get_processor_handles():
    return [0]


def amdsmi_get_gpu_asic_info(_handle):
    return {
        "target_graphics_version": os.environ.get("RIG_CARD") or "gfx1150",
        "market_name": "Stand-in Radeon",
        "device_id": "0x0000",
        "num_compute_units": 16,
    }


def amdsmi_get_gpu_device_uuid(_handle):
    return "00000000-0000-0000-0000-000000000000"


def amdsmi_get_gpu_memory_total(_handle, _kind):
    return MEMORY


def amdsmi_topo_get_link_type(_handle, _peer):
    raise AmdSmiException("the stand-in has one GPU")


def amdsmi_topo_get_numa_node_number(_handle):
    return 0
