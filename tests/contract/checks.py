"""Assertions on what `child.observe` saw."""

TOLERANCE = 0.02
"""Relative error of a bf16 layer against float64. A wrong mask or scale gives ten times as much."""


def assert_boosted(patch, seen):
    assert seen["examples"] or patch.variable, "a patch of calls needs an example"
    for title, example in seen["examples"].items():
        assert example["calls"] > 0, title
        assert example["error"] < TOLERANCE, title
    assert seen["variable"] == (patch.variable and patch.variable.value)


def assert_stock(seen, stock):
    for title, example in seen["examples"].items():
        assert example["calls"] == 0, title
        assert example["digest"] == stock["examples"][title]["digest"], title
    assert seen["variable"] is None
