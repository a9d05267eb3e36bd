"""A launch that is repeated without being planned again must be the launch that was meant."""

from unittest import mock

import pytest
import torch

from rocm_boost.ops import launch
from rocm_boost.ops.attention import attention, packed_attention
from rocm_boost.ops.gemm import linear
from rocm_boost.ops.launch import Launch, LaunchCache
from tests.rig.attention import reference


class Compiled:
    """Stands in for a kernel and for what Triton compiles from it."""

    def __init__(self):
        self.planned, self.repeated = 0, []

    def __getitem__(self, grid):
        def start(*args, stream=None):
            if stream is None:
                self.planned += 1
            else:
                self.repeated.append((grid, args, stream))
            return self

        return start


@pytest.fixture
def run(monkeypatch):
    gpu = mock.Mock(_cuda_getDevice=lambda: -1, _cuda_getCurrentRawStream=lambda _: 7)
    monkeypatch.setattr(launch, "_C", gpu)
    monkeypatch.setattr(launch, "_INTERPRETED", False)
    cache, kernel = LaunchCache(), Compiled()

    def run(tensor, settings=1, planned_on=None):
        if not cache.repeat(settings, (tensor, None)):
            args = (tensor if planned_on is None else planned_on, None, 5)
            cache.run([Launch(kernel, 3, args, {})], settings, (tensor, None))
        return kernel

    return run


def test_a_known_layout_is_launched_on_the_new_tensor_and_the_current_stream(run):
    run(torch.zeros(4, 8))
    tensor = torch.ones(4, 8)
    kernel = run(tensor)
    assert (kernel.planned, kernel.repeated) == (1, [((3, 1, 1), (tensor.data_ptr(), None, 5), 7)])


@pytest.mark.parametrize(
    "other",
    [
        {"tensor": torch.zeros(5, 8)},
        {"tensor": torch.zeros(8, 4).T},
        {"tensor": torch.zeros(4, 8, dtype=torch.int32)},
        {"tensor": torch.zeros(33)[1:].view(4, 8)},
        {"tensor": torch.zeros(4, 8, requires_grad=True)},
        {"tensor": torch.zeros(4, 8), "settings": 2},
        {"tensor": torch.zeros(4, 8), "settings": [1]},
    ],
    ids=["shape", "strides", "dtype", "alignment", "gradients", "settings", "unhashable"],
)
def test_any_other_call_is_planned(run, other):
    run(torch.zeros(4, 8))
    assert run(**other).planned == 2


def test_on_amd_a_view_of_a_huge_tensor_is_planned(run, monkeypatch):
    monkeypatch.setattr(launch, "_IS_ROCM", True)
    monkeypatch.setattr(launch, "_BUFFER_LIMIT", 1000)
    run(torch.zeros(4, 8))
    assert run(torch.zeros(400, 8)[:4]).planned == 2


def test_a_launch_on_a_copy_is_not_kept(run):
    tensor = torch.zeros(4, 8)
    run(tensor, planned_on=tensor.clone())
    assert run(tensor).planned == 2


@pytest.mark.usefixtures("run")
def test_several_launches_are_repeated_in_order_on_one_new_scratch(monkeypatch):
    cache, kernel, tensors = LaunchCache(), Compiled(), (torch.zeros(4), torch.zeros(4))
    first, second = torch.empty(6), torch.empty(6)
    launches = [(*tensors, None, 1), (*tensors, first, 2), (tensors[0], first, 3)]
    cache.run([Launch(kernel, 3, args, {}) for args in launches], 1, tensors, first)
    monkeypatch.setattr(launch, "new_scratch", lambda size, _: second[:size])
    assert cache.repeat(1, tensors)
    a, b, scratch = (tensor.data_ptr() for tensor in (*tensors, second))
    expected = [(a, b, None, 1), (a, b, scratch, 2), (a, scratch, 3)]
    assert [args for _, args, _ in kernel.repeated] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [0, 1])
def test_repeated_launches_of_the_real_kernels_are_right(offset):
    def normal(*shape):
        flat = torch.randn(torch.Size(shape).numel() + offset, device="cuda").bfloat16()
        return flat[offset:].view(shape)

    def assert_right(output, expected):
        torch.testing.assert_close(output.double(), expected.double(), atol=3e-2, rtol=3e-2)

    for turn, scale in enumerate([None, None, 0.3, 0.3, -0.1, -0.1]):
        inputs, x, weight, bias = normal(3, 1, 2, 90, 64), normal(9, 32), normal(48, 32), normal(48)
        assert_right(attention(*inputs, scale=scale), reference(*inputs, scale=scale))
        assert_right(linear(x, weight, bias), x.double() @ weight.double().T + bias)
        length = 50 + turn
        starts, lengths = torch.tensor([[0], [length]], device="cuda")
        output = packed_attention(*inputs[:, 0].transpose(1, 2), starts, lengths, 90, scale=scale)
        expected = reference(*inputs[:, :, :, :length], scale=scale)
        assert_right(output[:length], expected[0].transpose(0, 1))
