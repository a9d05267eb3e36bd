"""Batches over a paged cache, as hostile as a server's, with their float64 answers."""

import itertools

import torch

LAYOUTS = ("token-major", "packed", "interleaved")


class PagedProblem:
    """`sequences` are pairs: a count of queries, and the length that includes them.

    Every slot that no query may see holds NaN, and so do the new tokens' slots under `new_tokens`.
    """

    def __init__(
        self,
        sequences,
        *,
        device="cpu",
        dtype=torch.bfloat16,
        heads=4,
        kv_heads=2,
        dim=64,
        page=16,
        layout="token-major",
        padding=0,
        new_tokens=False,
        spare_rows=0,
        spare_pages=1,
        window=None,
        softcap=None,
        sinks=False,
        query_std=2.0,
    ):
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape):
            return torch.randn(shape, generator=generator, device=device).to(dtype)

        self.sequences, self.window, self.softcap = sequences, window, softcap
        self._page, self._layout, self._padding = page, layout, padding
        self._new_tokens = new_tokens
        self.starts = [0, *itertools.accumulate(count for count, _ in sequences)]
        self.query = normal(self.starts[-1] + spare_rows, heads, dim) * query_std
        self.keys = [normal(length, kv_heads, dim) for _, length in sequences]
        self.values = [normal(length, kv_heads, dim) for _, length in sequences]
        self.sinks = 3 * normal(heads).float() + 2 if sinks else None
        counts = [-(-length // page) for _, length in sequences]
        self._pages = sum(counts) + spare_pages
        order = torch.randperm(sum(counts), generator=generator, device=device) + spare_pages
        self.table = torch.zeros(len(counts), max(*counts, 1), dtype=torch.int32, device=device)
        for row, pages in zip(self.table, order.split(counts), strict=True):
            row[: len(pages)] = pages

    def arguments(self):
        """For `paged_attention`."""
        integers = self.table.new_tensor
        keys, values = self._cache(self.keys), self._cache(self.values)
        if self._layout != "token-major":
            keys = keys.unflatten(3, (-1, 8)).permute(0, 2, 3, 1, 4)
            is_plain = self._layout == "packed"
            values = values if is_plain else values.unflatten(1, (-1, 8))
            values = values.permute((0, 2, 3, 1) if is_plain else (0, 3, 1, 4, 2))
        return {
            "query": self.query,
            "key_cache": self._padded(keys),
            "value_cache": self._padded(values),
            "page_table": self.table,
            "starts": integers(self.starts),
            "lengths": integers([length for _, length in self.sequences]),
            "max_queries": max(count for count, _ in self.sequences),
            "new_keys": self._new(self.keys) if self._new_tokens else None,
            "new_values": self._new(self.values) if self._new_tokens else None,
            "window": self.window,
            "softcap": self.softcap,
            "sinks": self.sinks,
        }

    def answer(self, *, sizes=False):
        """Zeros outside every sequence. With `sizes`, the magnitude of each element's terms."""
        result = torch.zeros_like(self.query, dtype=torch.float64)
        heads, dim = self.query.shape[1:]
        for start, (count, length), *tensors in zip(
            self.starts, self.sequences, self.keys, self.values, strict=False
        ):
            k, v = (t.double().repeat_interleave(heads // t.size(1), 1) for t in tensors)
            scores = torch.einsum("qhd,khd->hqk", self.query[start : start + count].double(), k)
            scores *= dim**-0.5
            if self.softcap:
                scores = self.softcap * (scores / self.softcap).tanh()
            age = torch.arange(length - count, length)[:, None] - torch.arange(length)
            hidden = (age < 0) | (age >= (self.window or length))
            scores = scores.masked_fill(hidden.to(scores.device), -torch.inf)
            if self.sinks is not None:
                scores = torch.cat([scores, self.sinks[:, None, None].expand(-1, count, 1)], 2)
            weights = scores.softmax(-1)[..., :length].nan_to_num()
            v = v.abs() if sizes else v
            result[start : start + count] = torch.einsum("hqk,khd->qhd", weights, v)
        return result

    def _cache(self, tensors):
        cache = tensors[0].new_full((self._pages, self._page, *tensors[0].shape[1:]), torch.nan)
        for row, (count, length), tokens in zip(self.table, self.sequences, tensors, strict=True):
            first = max(0, length - count + 1 - (self.window or length))
            end = length - count if self._new_tokens and count > 1 else length
            kept = torch.arange(first, max(first, end), device=cache.device)
            cache[row[kept // self._page].long(), kept % self._page] = tokens[kept]
        return cache

    def _padded(self, cache):
        """The same values, with each page contiguous and `padding` elements after it."""
        size = cache[0].numel()
        rows = cache.new_full((len(cache), size + self._padding), torch.nan)
        return rows[:, :size].view(cache.shape).copy_(cache)

    def _new(self, tensors):
        """A lone query's key is in the cache, so it is NaN here."""
        new = tensors[0].new_full((len(self.query), *tensors[0].shape[1:]), torch.nan)
        for start, (count, length), tokens in zip(
            self.starts, self.sequences, tensors, strict=False
        ):
            if 1 < count <= length:
                new[start : start + count] = tokens[length - count :]
        return new
