"""The engines' records, set against the targets."""

from collections.abc import Iterator
from statistics import median
from typing import Any, NamedTuple

from benchmarks.engine.engines import LONG, MEDIUM, OTHER_BACKENDS, SHORT, TUNED_CARDS

Records = dict[str, dict[str, Any]]
DECODE, FIRST_TOKEN = "tokens_per_s", "first_token_ms"
WORDS = {DECODE: ("decode", "tokens/s"), FIRST_TOKEN: ("first token", "ms")}
TARGETS = {
    (DECODE, SHORT): 1.1,
    (DECODE, MEDIUM): 6.0,
    (DECODE, LONG): 18.0,
    (FIRST_TOKEN, SHORT): 1.0,
    (FIRST_TOKEN, LONG): 2.0,
}
TUNED_CARD_TARGETS = {
    (DECODE, SHORT): 1.0,
    (DECODE, LONG): 1.2,
    (FIRST_TOKEN, SHORT): 1.0,
    (FIRST_TOKEN, LONG): 1.2,
}
OVER_OTHER_BACKENDS = 1.5
ADDED_START_UP_SECONDS = {"": ("an empty", 30.0), "-again": ("a filled", 2.0)}
PHASES = ("import", "compile", "warm_up")
_LISTED_KERNELS = 8


class Row(NamedTuple):
    work: str
    stock: float
    boosted: float
    result: float
    target: float
    is_met: bool
    note: str
    is_ratio: bool = True

    def __str__(self) -> str:
        form = "{:.2f}x" if self.is_ratio else "{:+.1f} s"
        result, target = form.format(self.result), form.format(self.target)
        return (
            f"{self.work:<48}{self.stock:>8.1f}{self.boosted:>8.1f}{result:>9}{target:>9}"
            f"  {'met' if self.is_met else 'MISSED':<7}{self.note}"
        )


def samples(record: dict[str, Any], measure: str, context: int) -> list[float]:
    """Leaves out requests that paused for a trial."""
    taken = record.get("samples", {}).get(context, ())
    return [sample[measure] for sample in taken if measure in sample and not sample["trials"]]


def speed_row(
    work: str, measure: str, stock: list[float], boosted: list[float], target: float
) -> Row:
    def speed_up(before: float, after: float) -> float:
        return after / before if measure == DECODE else before / after

    low, *_, high = sorted(2 * [speed_up(*pair) for pair in zip(stock, boosted, strict=False)])
    before, after = median(stock), median(boosted)
    ratio, note = speed_up(before, after), f"{len(boosted)} samples, {low:.2f} to {high:.2f}"
    return Row(f"{work}, {WORDS[measure][1]}", before, after, ratio, target, ratio >= target, note)


def card_rows(records: Records, card: str) -> Iterator[Row]:
    stock, boosted = (records.get(f"{card}-{role}", {}) for role in ("stock", "boosted"))
    for key, target in (TUNED_CARD_TARGETS if card in TUNED_CARDS else TARGETS).items():
        before, after = samples(stock, *key), samples(boosted, *key)
        if before and after:
            work = f"{card} {WORDS[key[0]][0]} at {key[1]:,}"
            yield speed_row(work, key[0], before, after, target)

    others = {r: samples(records.get(f"{card}-{r}", {}), DECODE, LONG) for r in OTHER_BACKENDS}
    if any(others.values()) and (after := samples(boosted, DECODE, LONG)):
        best = max(others, key=lambda role: median(others[role] or [0]))
        work = f"{card} decode at {LONG:,} vs {best}"
        yield speed_row(work, DECODE, others[best], after, OVER_OTHER_BACKENDS)


def start_up_rows(records: Records, card: str) -> Iterator[Row]:
    for suffix, (store, limit) in ADDED_START_UP_SECONDS.items():
        pair = [
            records.get(f"{card}-{role}{suffix}", {}).get("start_up", {})
            for role in ("stock", "boosted")
        ]
        if all("warm_up" in phases for phases in pair):
            before, after = (sum(phases[name] for name in PHASES) for phases in pair)
            note = ", ".join(f"{name} {pair[1][name] - pair[0][name]:+.1f}" for name in PHASES)
            work, added = f"{card} start-up with {store} store, s", after - before
            yield Row(work, before, after, added, limit, added <= limit, note, is_ratio=False)


def rows(records: Records, cards: list[str]) -> list[Row]:
    kinds = (card_rows, start_up_rows)
    return [row for kind in kinds for card in cards for row in kind(records, card)]


def engine_lines(record: dict[str, Any]) -> Iterator[str]:
    if error := record.get("error"):
        yield f"FAILED: {error}"
    phases = record.get("start_up", {})
    yield "start-up, s: " + ", ".join(f"{name} {seconds:.1f}" for name, seconds in phases.items())
    for context, cold in record.get("cold", {}).items():
        seconds, trials = cold[FIRST_TOKEN] / 1e3, cold["trials"]
        yield f"cold first token at {context:,}: {seconds:.2f} s (trials {trials:.1f})"
    for measure, (work, unit) in WORDS.items():
        found = {context: samples(record, measure, context) for context in (SHORT, MEDIUM, LONG)}
        if medians := [f"{median(s):.1f} at {context:,}" for context, s in found.items() if s]:
            yield f"{work}, {unit}: {'; '.join(medians)}"
    if busy := [f"{ms:.2f} at {context:,}" for context, ms in record.get("gpu_ms", {}).items()]:
        yield f"a token's kernels, ms: {'; '.join(busy)}"
    if python_calls := record.get("python_calls"):
        yield f"a token's Python calls: {python_calls:.0f}"
    if "calls" in record:
        yield "calls: " + (", ".join(f"{k} {n}" for k, n in record["calls"].items()) or "none")
    for name, reason in record.get("failed", {}).items():
        yield f"FAILED {name}: {reason}"
    for name, reason in record.get("declined", {}).items():
        yield f"declined by {name}: {reason}"
    for name, launches, ms in record.get("kernels", ())[:_LISTED_KERNELS]:
        yield f"{ms:6.1f} ms in {launches} launches: {name[:60]}"


def verdict_line(verdict: dict[str, Any]) -> str:
    before, after = (verdict["timings"].get(name) for name in ("stock", verdict["choice"]))
    is_timed = isinstance(before, float) and isinstance(after, float)
    return (
        f"{verdict['seconds']:4.1f} s, {'final' if verdict['final'] else 'OPEN'}: "
        f"{verdict['site']} ({verdict['class']}): {verdict['choice']}"
        + (f", {before / after:.2f}x" if is_timed else "")
    )


def text(records: Records, cards: list[str], *, simulated: bool) -> str:
    lines = []
    for name, record in records.items():
        earlier = records[name.removesuffix("-again")] if name.endswith("-again") else {}
        verdicts = [v for v in record.get("verdicts", ()) if v not in earlier.get("verdicts", ())]
        details = [*engine_lines(record), *map(verdict_line, verdicts)]
        lines += [name, *(f"  {line}" for line in details)]
    if known := next((record for record in records.values() if "gpu" in record), None):
        versions = ", ".join(f"{n} {known['versions'][n]}" for n in ("vllm", "torch", "triton"))
        whose = ". Each card's name stands for vLLM's code for it, run on this GPU"
        lines += ["", f"{known['gpu']}, {versions}{whose * simulated}."]
    header = f"{'Work':<48}{'Stock':>8}{'Boosted':>8}{'Result':>9}{'Target':>9}"
    return "\n".join([*lines, header, *map(str, rows(records, cards))])
