"""The rotary embedding kernel's problems."""

from torch import bfloat16, float16, float32

from rocm_boost.ops.rope import rotate
from tests.emulator.problem import Problem
from tests.rig.rotation import random_call


def settings(family):
    """It has no tiles. Heads of 36 get no vector loads."""
    kinds = ((bfloat16, 128), (float16, 120), (float32, 64), (bfloat16, 36), (bfloat16, 1024))
    forms = ("neighbours", "halves", "complex")
    return [{"form": form, "dtype": dtype, "dim": dim} for dtype, dim in kinds for form in forms]


def rotation(form, dtype, dim):
    """Tokens and heads that end inside a program, in both orders."""
    for token_dim, shape in ((1, (2, 19, 5, dim)), (2, (1, 3, 11, dim))):
        x, tables, answer = random_call(shape, form, token_dim, dtype, batched=token_dim == 1)
        arguments = (x, *((tables, None) if form == "complex" else tables), token_dim)
        size = answer.abs() / 2 + (dtype == float32) * x.abs().max()

        def call(arguments=arguments):
            return rotate(*arguments, form == "halves")

        yield Problem(f"tokens in dimension {token_dim}", call, answer, size + 1e-3, 0)
