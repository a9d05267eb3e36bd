"""Hugging Face Diffusers."""

from rocm_boost.dispatch.site import Host
from rocm_boost.hosts.diffusers import attention, causal_conv, gguf, rope

HOST = Host(
    "diffusers",
    "Diffusers",
    ("0.35.0", "0.43.0"),
    (attention.DISPATCH, attention.DIRECT, causal_conv.CAUSAL_CONV, gguf.GGUF, rope.ROPE),
)
