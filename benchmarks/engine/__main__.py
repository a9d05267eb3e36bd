"""How much faster is vLLM's real engine with rocm-boost installed?

    python -m benchmarks.engine                                          # every target
    python -m benchmarks.engine --engines gfx1151-stock gfx1151-boosted  # a first look

The model has Llama-3.2-1B's shape and random weights. It runs with compile and graphs, an empty
store and only the hook. On a Radeon, the engines run as they are. On an NVIDIA GPU, they run vLLM's
code for gfx1151, gfx1100 and gfx1201 through `stand_ins`. Each needs about 6 GiB.

A graph keeps its choices, so every engine has a process of its own. They compile side by side, and
take turns at whatever is timed. Waiting for a turn does not count as start-up. Results are saved
after each step, beside each engine's log and rocm-boost's status in it.
"""

import argparse
import fnmatch
import json
import signal
import sys
import tempfile
import time
from pathlib import Path

import rocm_boost
from benchmarks.engine import report, schedule
from benchmarks.engine.engines import TUNED_CARDS, Engine, engines_for, variables_for
from rocm_boost import installed
from rocm_boost.bench.models.llama import FEW_SEQUENCES


def choose(engines: list[Engine], patterns: list[str]) -> list[Engine]:
    """A second start brings its first along."""
    names = [engine.name for engine in engines]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            sys.exit(f"No engine matches {pattern}. There are: {' '.join(names)}")
    named = [e for e in engines if any(fnmatch.fnmatch(e.name, pattern) for pattern in patterns)]
    return [e for e in engines if any(e in (each, each.first_start) for each in named)]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--engines",
        nargs="+",
        default=["*"],
        metavar="PATTERN",
        help="of names such as gfx1151-stock, gfx1151-triton or gfx1151-boosted-again",
    )
    parser.add_argument("--output", type=Path, default=Path("build", "engine"), metavar="FOLDER")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--sequences",
        type=int,
        default=256,
        help=f"max_num_seqs; {FEW_SEQUENCES} captures fewer graphs, and so brings fewer trials",
    )
    parser.add_argument(
        "--no-jit-warm-up",
        action="store_true",
        help="save a minute: no engine compiles vLLM's Triton kernels ahead of their first use",
    )
    return parser.parse_args()


def real_card() -> str | None:
    build = installed.torch_build()
    return rocm_boost.status()["gpus"][0]["arch"] if build and build.hip else None


def main() -> None:
    options, card, began = parse_options(), real_card(), time.perf_counter()
    cards = [card] if card else ["gfx1151", *TUNED_CARDS]
    engines = choose(engines_for(cards), options.engines)
    records = {engine.name: engine.record for engine in engines}
    options.output.mkdir(parents=True, exist_ok=True)
    choices = {"sequences": options.sequences, "jit_warm_up": not options.no_jit_warm_up}

    def save(step: str) -> None:
        print(f"{time.perf_counter() - began:4.0f} s: {step}", flush=True)
        rows = [row._asdict() for row in report.rows(records, cards)]
        document = {"step": step, **choices, "rows": rows, "engines": records}
        partial = options.output / "results.partial"
        partial.write_text(json.dumps(document, indent=1), encoding="utf-8")
        partial.replace(options.output / "results.json")

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # `timeout` sends it twice.
        sys.exit("Stopped early.")

    signal.signal(signal.SIGTERM, stop)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            for engine in engines:
                variables = variables_for(engine, Path(scratch), simulated=not card)
                # A second start needs the same path, which is in the compile cache's key.
                model = Path(variables["TMPDIR"], "model")
                log = options.output / f"{engine.name}.log"
                engine.launch(variables, log, model=model, **choices)
            schedule.run(engines, options.rounds, save)
        finally:
            for engine in engines:
                if engine.process:
                    engine.fail("the benchmark stopped first")
            save("stopped" if sys.exc_info()[0] else "done")
            summary = report.text(records, cards, simulated=not card)
            (options.output / "report.txt").write_text(f"{summary}\n", encoding="utf-8")
            print(summary, flush=True)
    sys.exit(any("error" in record for record in records.values()))


if __name__ == "__main__":
    main()
