"""Times Monojog beside llama.cpp, ik_llama.cpp and transformers, on bf16 or 8-bit weights, and prints Markdown tables.

The engines take short turns, since a shared machine's speed drifts, and each figure is the median of the rounds. A peer
that the first round leaves far behind sits out the rest. Let nothing else run meanwhile.
"""

import argparse
import os
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import engines
import models
from engines import Rates, Workload
from models import Model

ROOT = Path(__file__).resolve().parents[1]
CLOSE = 0.85
"""A peer stays in if its prefill or its decoding reaches this share of the best peer's."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, help="its source folder, with programs in build/bin")
    parser.add_argument("--ik-llama-cpp", type=Path, help="the same for ik_llama.cpp")
    parser.add_argument("--monojog", type=Path, default=ROOT / "target/release/monojog")
    parser.add_argument("--models", nargs="+", choices=models.NAMES, default=["360M", "1B"])
    parser.add_argument("--work", type=Path, default=ROOT / "target/benchmark-models", help="where made models go")
    parser.add_argument("--quant", choices=["int8"], help="against the peers' Q8_0")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--generate", type=int, default=64)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=7)
    return parser.parse_args()


def peers(arguments: argparse.Namespace, model: Model, workload: Workload) -> dict[str, Callable[[], Rates]]:
    """Each peer, in each of the settings that can be its best."""
    runs: dict[str, Callable[[], Rates]] = {
        "transformers, bf16": partial(engines.transformers, model, workload, "bfloat16")
    }
    if "avx512_bf16" not in Path("/proc/cpuinfo").read_text():
        runs["transformers, f32"] = partial(engines.transformers, model, workload, "float32")
    if model.quant:
        runs.clear()
    for name, run, folder, settings in [
        ("llama.cpp", engines.llama_cpp, arguments.llama_cpp, ["-fa 1", "-fa 0"]),
        ("ik_llama.cpp", engines.ik_llama_cpp, arguments.ik_llama_cpp, ["-fa 1 -rtr 1", "-fa 1 -rtr 0"]),
    ]:
        for flags in settings if folder else []:
            runs[f"{name} `{flags}`"] = partial(run, folder, model, workload, *flags.split())
    return runs


def limits(info: dict[str, Any], ceilings: list[dict[str, Any]], workload: Workload) -> Rates:
    """The rates at which every block's products reach the compute ceiling, and reads reach the memory's."""
    compute = median(ceiling[f"{info['activation_format']}_ops_per_s"] for ceiling in ceilings)
    bandwidth = median(ceiling["read_bytes_per_s"] for ceiling in ceilings)
    print(f"Ceilings: {compute / 1e9:.0f} Gop/s in {info['activation_format']}, and {bandwidth / 1e9:.1f} GB/s.\n")
    block_parameters = info["parameters"] - info["vocabulary"] * info["width"]
    cache_bytes = info["kv_cache_bytes_per_token"] * (workload.prompt + workload.generate / 2)
    return Rates(compute / (2 * block_parameters), bandwidth / (info["weight_bytes"] + cache_bytes))


def compare_rates(arguments: argparse.Namespace, model: Model, workload: Workload) -> None:
    samples: dict[str, list[Rates]] = defaultdict(list)
    ceilings, peak, contenders = [], 0, peers(arguments, model, workload)
    for _ in range(arguments.rounds):
        for name, run in contenders.items():
            samples[name].append(run())
        firsts = [samples[name][0] for name in contenders]
        bar = Rates(CLOSE * max(r.prefill for r in firsts), CLOSE * max(r.decode for r in firsts))
        contenders = {
            name: run
            for name, run in contenders.items()
            if samples[name][0].prefill >= bar.prefill or samples[name][0].decode >= bar.decode
        }
        report, peak_bytes = engines.monojog_bench(arguments.monojog, model, workload)
        samples["Monojog"].append(Rates(report["prefill_tokens_per_s"], report["decode_tokens_per_s"]))
        peak = max(peak, peak_bytes)
        brief = Workload(1, 1, workload.threads)
        ceilings.append(engines.monojog_bench(arguments.monojog, model, brief, "--ceilings")[0]["ceilings"])

    info = report["info"]
    print(f"## {model.name}, {info['instruction_set']}, {workload.threads} threads\n")
    limit = limits(info, ceilings, workload)
    rates = {
        name: Rates(median(r.prefill for r in runs), median(r.decode for r in runs)) for name, runs in samples.items()
    }
    print(f"| Tokens per second | Prefill {workload.prompt} | Decode {workload.generate} |\n|---|---|---|")
    for name, rate in {**rates, "Limit": limit}.items():
        print(f"| {name} | {rate.prefill:.0f} | {rate.decode:.1f} |")
    ours = rates.pop("Monojog")
    best = Rates(max(rate.prefill for rate in rates.values()), max(rate.decode for rate in rates.values()))
    print(f"| Monojog over the fastest peer | {ours.prefill / best.prefill:.2f}x | {ours.decode / best.decode:.2f}x |")
    print(f"| Monojog over the limit | {ours.prefill / limit.prefill:.0%} | {ours.decode / limit.decode:.0%} |\n")

    held = info["weight_bytes"] + info["kv_cache_bytes_per_token"] * (workload.prompt + workload.generate)
    print(f"Peak memory: {peak / 1e6:.0f} MB, {peak / held:.2f}x the weights and the KV cache in use.\n")


def compare_starts(arguments: argparse.Namespace, model: Model) -> None:
    starts = {"Monojog": partial(engines.monojog_start, arguments.monojog)}
    if arguments.llama_cpp:
        starts["llama.cpp"] = partial(engines.llama_cpp_start, arguments.llama_cpp)
    rounds = [[start(model, arguments.threads) for start in starts.values()] for _ in range(arguments.rounds)]
    seconds = (f"{name} {median(times):.2f} s" for name, *times in zip(starts, *rounds, strict=True))
    print(f"Start to first token: {', '.join(seconds)}.\n", flush=True)


def main() -> None:
    arguments = parse_arguments()
    workload = Workload(arguments.prompt, arguments.generate, arguments.threads)
    for model in [
        models.prepare(name, arguments.work, arguments.llama_cpp, arguments.quant) for name in arguments.models
    ]:
        compare_rates(arguments, model, workload)
        compare_starts(arguments, model)


if __name__ == "__main__":
    main()
