"""Stands in for the HIP half of vLLM's RDNA 4-bit kernel, so that its layers run on a CPU."""

_SKINNY_GEMM = (
    "wvSplitK_int4_g(Tensor weight, Tensor x, Tensor scales, Tensor? zeros, Tensor? bias,"
    " int compute_units, int group_size) -> Tensor"
)
_libraries = []  # torch drops a library's ops along with it.


def skinny_gemm(weight, x, scales, zeros, bias, compute_units, group_size):
    import torch

    if not x.is_contiguous():
        raise RuntimeError("the HIP kernel takes only a contiguous input")
    shifts = torch.arange(0, 32, 4, dtype=torch.int32)
    values = weight.view(torch.int32)[..., None] >> shifts[[0, 4, 1, 5, 2, 6, 3, 7]] & 15
    if zeros is None:
        zeros = torch.tensor(8)
    elif not zeros.is_floating_point():  # Since vLLM 0.30, eight rows share a word.
        zeros = (zeros[:, None] >> shifts[:, None] & 15).flatten(0, 1)
    groups = values.view(len(weight), -1, group_size).float() - zeros[..., None]
    output = x.float() @ (groups * scales[..., None]).flatten(1).T
    return (output if bias is None else output + bias).to(x.dtype)


def run_on_cpu(kernel_module):
    torch = kernel_module.torch
    if _libraries or not hasattr(torch.ops.vllm, "rdna_hybrid_w4a16_apply"):
        return
    compiled, python = (torch.library.Library(name, "FRAGMENT") for name in ("_rocm_C", "vllm"))
    _libraries.extend((compiled, python))
    compiled.define(_SKINNY_GEMM)
    compiled.impl("wvSplitK_int4_g", skinny_gemm, "CPU")
    # vLLM registers its own choice between the two halves for GPU tensors only.
    python.impl("rdna_hybrid_w4a16_apply", kernel_module._rdna_hybrid_w4a16_apply_impl, "CPU")
