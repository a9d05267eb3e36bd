"""What several kinds of call share in saying why they are unsupported."""

from __future__ import annotations

BATCH_INVARIANT = "batch-invariant mode"


def first_of(*reasons: object) -> str | None:
    """The first that is not false or empty. Write each as `condition and "reason"`."""
    return next((str(reason) for reason in reasons if reason), None)
