"""Whether the boosted output of one job is right."""

from __future__ import annotations

from rocm_boost.bench.models.side import Side


class Check:
    """It may be neither right nor wrong: there may be nothing to compare with."""

    def __init__(self, tolerance: float, stock: Side, boosted: Side, job: int) -> None:
        self._tolerance, self._stock, self._boosted, self._job = tolerance, stock, boosted, job
        self._has_reference = self._has_matched_stock = False
        self.is_right = self.is_wrong = False
        self.difference: float | None = None
        self.remark: str | None = None

    def judge(self, deadline: float) -> None:
        """Go by the outputs that the sides have left last."""
        stock, boosted = self._stock, self._boosted
        if boosted.is_finite is False:
            if stock.is_finite is False:
                self._find("neither output is finite")
            else:
                self._find("the boosted output is not finite", is_wrong=True)
        elif boosted.is_finite and stock.is_finite is not None and not boosted.stop:
            difference = self._difference(stock.path(), deadline)
            if not boosted.stop:
                self.difference = difference
                self._weigh(deadline)

    def _weigh(self, deadline: float) -> None:
        by = "" if self.difference is None else f" by {self.difference:.0%}"
        if self._is_close(self.difference):
            self._has_matched_stock = True
            self._find(None, is_right=True)
        elif self._has_matched_stock:
            self._find(f"the outputs differ{by}", is_wrong=True)
        else:
            self._consult_reference(f"the outputs differ{by}", deadline)

    def _consult_reference(self, disagreement: str, deadline: float) -> None:
        """A repair is meant to differ from stock, so a reference that fails blames neither."""
        stock, path = self._stock, self._stock.path("reference")
        is_finite = self._has_reference or stock.call(deadline, "run_reference", self._job, path)
        if is_finite:
            self._has_reference = True
            if self._is_close(self._difference(path, deadline)):
                self._find("stock's fused attention is wrong, and the boosted right", is_right=True)
            elif not self._boosted.stop:
                self._find(disagreement, is_wrong=True)
        elif not stock.is_finite:
            self._find("the stock output is not finite, so nothing could be checked")
        elif is_finite is None and not stock.stop:  # This job has no reference.
            self._find(disagreement, is_wrong=True)
        else:
            self._find(f"{disagreement}, and math attention gave no answer")

    def _difference(self, expected_path: str, deadline: float) -> float | None:
        boosted = self._boosted
        found: float | None = boosted.call(deadline, "difference", boosted.path(), expected_path)
        return found

    def _is_close(self, difference: float | None) -> bool:
        return difference is not None and difference <= self._tolerance

    def _find(self, remark: str | None, *, is_right: bool = False, is_wrong: bool = False) -> None:
        self.remark, self.is_right, self.is_wrong = remark, is_right, is_wrong
