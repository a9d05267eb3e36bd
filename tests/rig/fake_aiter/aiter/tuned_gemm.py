"""`tgemm.mm` with the real one's limits. `tgemm.calls` lists every call, failed ones too."""

import os

import torch


class TunedGemm:
    def __init__(self):
        self.calls = []

    def mm(self, inp, weights, bias=None, otype=None, scale_a=None, scale_b=None, scale_c=None):
        n, k = weights.shape
        self.calls.append(
            {"m": inp.numel() // k, "n": n, "k": k, "bias": bias is not None},
        )
        if os.environ.get("RIG_AITER_FAIL") == "call":
            raise RuntimeError("stand-in aiter: told to fail at the call")
        if inp.dim() < 2:
            raise ValueError("stand-in aiter: the input needs two dimensions or more")
        # It has no autograd and ignores autocast.
        with torch.no_grad(), torch.autocast(inp.device.type, enabled=False):
            out = (
                inp.view(-1, k) @ weights.T
                if bias is None
                else bias.addmm(inp.view(-1, k), weights.T)
            )
            return out.to(otype or inp.dtype).view(*inp.shape[:-1], n)


tgemm = TunedGemm()
