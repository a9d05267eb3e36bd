"""An error becomes one line that names its real cause."""

import itertools

import pytest

from rocm_boost import log


def raised_from(*errors):
    for outer, inner in itertools.pairwise(errors):
        outer.__cause__ = inner
    return errors[0]


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (ValueError(), "ValueError"),
        (RuntimeError("at 3:4:\n    x = y\nno such name"), "RuntimeError: no such name"),
        (
            RuntimeError("HIP error: invalid argument\nFor debugging, pass..."),
            "RuntimeError: HIP error: invalid argument",
        ),
        (
            raised_from(SyntaxError("at 3:4:\n x\n ^"), KeyError(), TypeError("not a tensor")),
            "SyntaxError, from TypeError: not a tensor",
        ),
        (raised_from(OSError("no compiler"), ValueError("no compiler")), "OSError: no compiler"),
    ],
)
def test_summary(error, line):
    assert log.summary(error) == line


def test_a_circle_of_causes_ends():
    first, second = ValueError("a"), KeyError("b")
    assert log.summary(raised_from(first, second, first)) == "ValueError: a, from KeyError: 'b'"
