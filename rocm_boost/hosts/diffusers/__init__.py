"""Hugging Face Diffusers."""

from rocm_boost.dispatch.site import Host
from rocm_boost.hosts.diffusers import attention, gguf, rope

HOST = Host(
    "diffusers",
    "Diffusers",
    ("0.35.0", "0.43.0"),
    (attention.DISPATCH, attention.DIRECT, gguf.GGUF, rope.ROPE),
)
