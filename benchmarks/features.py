"""Times each feature through each interface, on a tiny input and a large one, beside its peer. Prints a Markdown table.

A command is timed from its start, so its figure includes loading the model. Let nothing else run meanwhile.
"""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path
from statistics import median
from subprocess import PIPE, Popen

import feature_cases
import models
from feature_cases import Call, Seconds, Setting

ENOUGH_SECONDS, LONG_SECONDS = 2, 15
MOST_RUNS = 15


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("english", type=Path, help="a file with a sentence on each line")
    parser.add_argument("bengali", type=Path, help="the same")
    models.add_arguments(parser)
    parser.add_argument("--monojog", type=Path, default=models.ROOT / "target/release/monojog")
    parser.add_argument("--rust", type=Path, default=models.ROOT / "target/release/examples/timed_calls")
    parser.add_argument("--only", default="", help="a regular expression for the features")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    return parser.parse_args()


def seconds(calls: dict[str, Call]) -> dict[str, float]:
    """The median of each call. They take turns, and only a very slow one runs fewer than three times."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(MOST_RUNS):
        for name, call in calls.items():
            if sum(samples[name]) < (LONG_SECONDS if len(samples[name]) < 3 else ENOUGH_SECONDS):
                start = time.perf_counter()
                own = result if isinstance(result := call(), Seconds) else None
                del result
                samples[name].append(own or time.perf_counter() - start)
    return {name: median(times) for name, times in samples.items()}


def show(time_s: float | None) -> str:
    return "" if time_s is None else f"{float(f'{time_s * 1000:.3g}'):,g}"


def main() -> None:
    arguments = parse_arguments()
    os.environ["OMP_WAIT_POLICY"] = "passive"
    print(
        "| Milliseconds | Input | Command | Rust | Python | HTTP | Peer | Which | Over the peer |\n" + "|---" * 9 + "|"
    )
    for feature in feature_cases.FEATURES:
        if not re.search(arguments.only, feature.__name__):
            continue
        with (
            tempfile.TemporaryDirectory() as scratch,
            Popen(arguments.rust, stdin=PIPE, stdout=PIPE, text=True) as rust,
        ):
            for case in feature(Setting(arguments, Path(scratch), rust)):
                times = seconds(case.ours | ({} if arguments.alone else case.peers))
                peer = min((name for name in case.peers if name in times), key=times.__getitem__, default="")
                ours = " | ".join(show(times.get(interface)) for interface in ("command", "rust", "python", "http"))
                # The peer is compared with the first interface, which is of its own kind.
                ratio = f"{times[peer] / times[next(iter(case.ours))]:.2f}x" if peer else ""
                name = feature.__name__.replace("_", " ").capitalize()
                print(f"| {name} | {case.input} | {ours} | {show(times.get(peer))} | {peer} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
