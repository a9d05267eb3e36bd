"""Who uses the GPU when. Engines compile side by side, and take turns at whatever is timed."""

import json
import time
from collections.abc import Callable

from benchmarks.engine.engines import LONG, MEDIUM, OTHER_BACKENDS, SHORT, TUNED_CARDS, Engine
from rocm_boost.tuning.pending import REST_SECONDS

NEW_TOKENS = {SHORT: 256, MEDIUM: 64, LONG: 64}
NEW_TOKENS_WHERE_TUNED = 512
"""There the stock engine is quick too, and a small difference needs a long sample."""
SHORT_PROMPTS_A_ROUND = 5
"""Their first token takes milliseconds, so one sample says little."""
SETTLING_PASSES = 3
PROFILED_TOKENS = 17

Progress = Callable[[str], None]


def end_phase(engines: list[Engine]) -> None:
    for engine in engines:
        engine.record.setdefault("start_up", {}).update(engine.receive() or {})


def run_phase(engines: list[Engine]) -> None:
    """The next phase of their starts, all at once."""
    for engine in engines:
        engine.send("go")
    end_phase(engines)


def note_status(engine: Engine) -> None:
    if status := engine.ask("status"):
        document = json.dumps(status.pop("report"), indent=1)
        engine.log.with_suffix(".status.json").write_text(document, encoding="utf-8")
        engine.record.update(status)
    if engine.is_boosted and (verdicts := engine.ask("verdicts")) is not None:
        engine.record["verdicts"] = verdicts


def note_profiles(engine: Engine) -> None:
    engine.record["python_calls"] = engine.ask("python_calls_per_token", SHORT, NEW_TOKENS[SHORT])
    times = {
        each: engine.ask("gpu_ms_per_token", each, PROFILED_TOKENS) for each in engine.contexts
    }
    engine.record["gpu_ms"] = {context: ms for context, ms in times.items() if ms}
    if engine.is_boosted:
        engine.record["kernels"] = engine.ask("kernels", LONG, PROFILED_TOKENS) or []


def first_requests(engines: list[Engine]) -> None:
    """They compile kernels, and bring on the trials of prefill."""
    for context in (SHORT, MEDIUM, LONG):
        taking_part = [engine for engine in engines if context in engine.contexts]
        for engine in taking_part:
            engine.send(("request", context, 4))
        for engine in taking_part:
            if (sample := engine.receive()) and len(engines) == 1:
                engine.record.setdefault("cold", {})[context] = sample


def is_settled(engine: Engine) -> bool:
    """A graph keeps its choice, so only an eager call's verdict can change in this process."""
    return all(v["final"] or v["replayed"] for v in engine.ask("verdicts") or ())


def settle(engines: list[Engine]) -> None:
    """Repeat the requests until the verdicts are final, or no trial is left to run."""
    for _ in range(SETTLING_PASSES):
        engines = [engine for engine in engines if not is_settled(engine)]
        if not engines:
            return
        time.sleep(REST_SECONDS)
        trials = [
            [(engine.ask("request", context, 1) or {}).get("trials") for context in engine.contexts]
            for engine in engines
        ]
        engines = [engine for engine, seconds in zip(engines, trials, strict=True) if any(seconds)]


def take_sample(engine: Engine, context: int, new_tokens: int) -> None:
    if sample := engine.ask("request", context, new_tokens):
        engine.record.setdefault("samples", {}).setdefault(context, []).append(sample)


def measure(engines: list[Engine], rounds: int, progress: Progress) -> None:
    """In interleaved rounds. The short context gets twice as many, since Python's pace varies."""
    for number in range(rounds):
        for turn, context in enumerate((SHORT, LONG, SHORT, MEDIUM)):
            taking_part = [engine for engine in engines if context in engine.contexts]
            for engine in taking_part[:: -1 if (number + turn // 2) % 2 else 1]:
                for _ in range(SHORT_PROMPTS_A_ROUND - 1 if context == SHORT else 0):
                    take_sample(engine, context, 1)
                is_tuned = engine.card in TUNED_CARDS
                new_tokens = NEW_TOKENS_WHERE_TUNED if is_tuned else NEW_TOKENS[context]
                take_sample(engine, context, new_tokens)
        progress(f"round {number + 1} of {rounds}")


def start_again(engines: list[Engine], progress: Progress) -> None:
    run_phase(engines)
    for engine in engines:
        run_phase([engine])
        note_status(engine)
        engine.stop()
        progress(f"{engine.name} has started")


def run(engines: list[Engine], rounds: int, progress: Progress) -> None:
    first = [engine for engine in engines if not engine.first_start]
    alone = [engine for engine in first if engine.start_is_compared]
    end_phase(engines)
    progress("imported")
    run_phase(first)
    progress("compiled")
    for group in (*([engine] for engine in alone), [e for e in first if e not in alone]):
        run_phase(group)
        first_requests(group)
        progress(f"first requests made by {', '.join(e.name for e in group) or 'no others'}")
    settle([engine for engine in first if engine.is_boosted])
    for engine in first:
        note_status(engine)
    measure(first, rounds, progress)
    start_again([engine for engine in engines if engine.first_start], progress)
    for engine in first:
        if engine.role not in OTHER_BACKENDS:
            note_profiles(engine)  # Last, since a profiler leaves launches slower.
        engine.stop()
        progress(f"{engine.name} has finished")
