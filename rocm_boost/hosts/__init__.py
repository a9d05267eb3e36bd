"""The libraries that we patch: one file or folder each, with all that is peculiar to it.

Nothing here imports a host, and torch is imported only when a site is installed.
"""

from rocm_boost.hosts import diffusers, sglang, torch, transformers, vllm

# `_hook.HOSTS` repeats the names, because it may import nothing.
HOSTS = (diffusers.HOST, transformers.HOST, vllm.HOST, sglang.HOST, torch.HOST)
