"""One call of a host's paged attention function."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from rocm_boost.calls import context, words
from rocm_boost.calls.launch.specs import query_fields
from rocm_boost.calls.paged import seeded
from rocm_boost.calls.paged.arguments import Arguments, Names, Options
from rocm_boost.calls.paged.spec import PagedAttentionSpec
from rocm_boost.calls.reasons import first_of
from rocm_boost.dispatch.call import Call
from rocm_boost.ops.layout import zeros_with_strides_of

_PACK_BYTES = 16


class HostFunction(NamedTuple):
    stock: Callable[..., Any]
    names: Names
    read_options: Callable[[Arguments], Options]
    fast_kernel_keys: float
    """Beyond so many keys, the host decodes on a slower kernel."""


@dataclass(slots=True)
class PagedCall(Call):
    function: HostFunction
    arguments: Arguments
    options: Options
    unsupported: str | None
    """Why no patch may take the call, going by its arguments alone."""
    is_long_context: bool = False
    """It has more keys than `fast_kernel_keys`, so a trial races the host's slower kernel."""
    decided_at: Mapping[str, int] | None = None
    """Sizes to describe in place of its own, to run their trial before such a call comes."""

    def signature(self) -> Hashable:
        names, given, options = self.function.names, self.arguments, self.options
        query, keys, values = given[names.query], given[names.key_cache], given[names.value_cache]
        new_keys = given.get(names.new_keys)
        return (
            (query.shape, query.dtype, query.get_device(), given[names.out].dtype),
            (keys.shape, keys.stride(), keys.dtype, values.shape, values.dtype),
            (given[names.lengths].shape, given[names.starts].shape, given[names.page_table].shape),
            (
                given[names.max_queries],
                self.is_long_context,
                new_keys is not None and new_keys.shape,
            ),
            (options.window, options.softcap, options.sinks is None, options.is_interleaved),
            self.unsupported or context.restriction(query, keys),
        )

    def tensors(self) -> dict[str, Any]:
        """By the names that our own `paged_attention` gives them."""
        names, given = self.function.names, self.arguments
        values = given[names.value_cache]
        if self.options.is_interleaved:  # The host's view does not show that slots come in packs.
            pages, heads, dim, slots = values.shape
            in_pack = _PACK_BYTES // values.itemsize
            values = values.view(pages, heads, slots // in_pack, dim, in_pack)
        return {
            "query": given[names.query],
            "key_cache": given[names.key_cache],
            "value_cache": values,
            "page_table": given[names.page_table],
            "starts": given[names.starts],
            "lengths": given[names.lengths],
            "out": given[names.out],
            "new_keys": given.get(names.new_keys),
            "new_values": given.get(names.new_values),
            "sinks": self.options.sinks,
        }

    def describe(self) -> PagedAttentionSpec:
        names, given, options = self.function.names, self.arguments, self.options
        query, keys = given[names.query], given[names.key_cache]
        is_packed = keys.ndim == 5
        kv_heads, slots = (
            (keys.size(1), keys.size(3)) if is_packed else (keys.size(2), keys.size(1))
        )
        layout = "interleaved" if options.is_interleaved else "packed" if is_packed else "plain"
        has_gaps = is_packed and keys.stride(0) != keys.shape[1:].numel()
        spec = PagedAttentionSpec(
            **query_fields(query, kv_heads),
            sequences=max(1, given[names.lengths].size(0)),
            longest=int(given[names.max_queries]),
            causal=True,
            windowed=bool(options.window),
            cache=words.listed(f"{layout} pages of {slots}", has_gaps and "with gaps"),
            window=options.window or 0,
            has_softcap=bool(options.softcap),
            has_sinks=options.sinks is not None,
            is_long_context=self.is_long_context,
            unsupported=self.unsupported or context.restriction(query, keys) or self._why_invalid(),
        )
        changes: Mapping[str, Any] = self.decided_at or {}
        return dataclasses.replace(spec, **changes)

    def _why_invalid(self) -> str | None:
        from rocm_boost.ops.paged_batch import Batch

        names, given = self.function.names, self.arguments
        try:
            Batch(**self.tensors()).check()
        except ValueError as error:
            return str(error)
        return first_of(
            not (given[names.max_queries] and given[names.query].numel()) and "no query",
            # Such a page is as long as its prompt, and the kernels are compiled for each size.
            given[names.key_cache].size(0) == 1 and "a cache of one page",
        )

    def stock(self) -> Any:
        return self.function.stock(**self.arguments)

    def inputs(self) -> list[Tensor]:
        return [self.arguments[self.function.names.query]]

    def seeded(self, sizes: Mapping[str, int]) -> PagedCall:
        names, scale = self.function.names, self.options.scale
        changes = seeded.arguments(self.arguments, names, sizes, scale)
        within = min(changes[names.max_keys], self.function.fast_kernel_keys)
        changes[names.max_keys] = self.arguments[names.max_keys] if self.is_long_context else within
        return self._replacing(changes)

    def on_scratch_output(self) -> PagedCall:
        name = self.function.names.out
        return self._replacing({name: zeros_with_strides_of(self.arguments[name])})

    def output(self, returned: Any) -> Any:
        return self.arguments[self.function.names.out]

    def _replacing(self, changes: Arguments) -> PagedCall:
        return dataclasses.replace(self, arguments={**self.arguments, **changes})
