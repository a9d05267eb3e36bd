"""The words of shape classes. Stored results are found by them, so they must not change."""

from __future__ import annotations


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def listed(*parts: object) -> str:
    """The parts that are not false or empty."""
    return ", ".join(str(part) for part in parts if part)


def heads(count: int, kv_heads: int, head_dim: int) -> str:
    grouped = f"/{kv_heads}" if kv_heads != count else ""
    return f"{count}{grouped} heads of {head_dim}"
