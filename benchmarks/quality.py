"""Measures the KL divergence from f32 of each lossy mode, beside llama.cpp's types, and prints Markdown tables.

Quantised weights are scored as `llama-perplexity` scores: on the second half of each window of 512 tokens. Caches are
scored on the last 1,024 of 8,000 tokens.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import models
import monojog

WINDOW, LONG, LONG_SCORED = 512, 8000, 1024
GGUF_TYPES = ["Q8_0", "Q4_0", "Q4_K_M"]
Logits = NDArray[np.float32]


def mean_kl(logits: Logits, exact: Logits) -> float:
    def log_softmax(rows: Logits) -> NDArray[np.float64]:
        shifted: NDArray[np.float64] = rows.astype(np.float64) - rows.max(-1, keepdims=True)
        shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
        return shifted

    expected = log_softmax(exact)
    return float((np.exp(expected) * (expected - log_softmax(logits))).sum(-1).mean())


def our_kl(model: monojog.Model, exact: monojog.Model, windows: list[list[int]], scored: int) -> float:
    return float(np.mean([mean_kl(model.logits(ids, last=scored), exact.logits(ids, last=scored)) for ids in windows]))


def llama_cpp_kls(arguments: argparse.Namespace, name: str, text: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "text.txt")).write_text(text)

        def score(kind: str, *flags: str) -> str:
            gguf = models.gguf(name, kind, arguments.work, arguments.llama_cpp)
            command = [arguments.llama_cpp / "build/bin/llama-perplexity", "-m", gguf, "-f", file, "-c", str(WINDOW)]
            base: list[str | Path] = ["--chunks", str(arguments.windows), "--kl-divergence-base", Path(folder, "base")]
            return subprocess.run([*command, *base, *flags], check=True, capture_output=True, text=True).stdout

        score("F32", "-ctk", "f32", "-ctv", "f32", "-fa", "off")
        found = {kind: re.findall(r"Mean +KLD: +([\d.]+)", score(kind, "--kl-divergence")) for kind in GGUF_TYPES}
    return {kind: float(numbers[0]) for kind, numbers in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--skip-lines", type=int, default=0)
    parser.add_argument("--windows", type=int, default=12)
    parser.add_argument("--models", nargs="+", choices=list(models.HUB_MODELS), default=list(models.HUB_MODELS))
    models.add_arguments(parser)
    arguments = parser.parse_args()

    columns, table = [], dict[str, list[str]]()
    for name in arguments.models:
        folder = models.folder(name, arguments.work)
        exact = monojog.Model(folder, dtype="f32")
        for path in arguments.texts:
            text = "\n".join(path.read_text().splitlines()[arguments.skip_lines :])
            ids, cells = exact.encode(text), dict[str, str]()
            windows = [ids[start : start + WINDOW - 1] for start in range(0, arguments.windows * WINDOW, WINDOW)]
            modes: list[tuple[str, Path, dict[str, Any]]] = [
                (f"`--quant {quant}`", folder, {"quant": quant}) for quant in ["int8", "int4"]
            ]
            for kind, kl in llama_cpp_kls(arguments, name, text).items() if arguments.llama_cpp else []:
                file = models.gguf(name, kind, arguments.work, arguments.llama_cpp)
                cells[f"{kind} in llama.cpp"] = f"{kl:.4f} ({file.stat().st_size / 1e6:.0f} MB)"
                modes.append((f"{kind} in Monojog", file, {}))
            for label, source, options in modes:
                model = monojog.Model(source, **options)
                kl = our_kl(model, exact, windows, WINDOW // 2 - 1)
                cells[label] = f"{kl:.4f} ({model.info['weight_bytes'] / 1e6:.0f} MB)"
            caches: dict[str, dict[str, Any]] = {
                "bf16 cache": {},
                "int8 cache": {"kv_cache": "int8"},
                "int8 weights, bf16 cache": {"quant": "int8"},
                "int8 weights and cache": {"quant": "int8", "kv_cache": "int8"},
            }
            for label, options in caches.items():
                kl = our_kl(monojog.Model(folder, **options), exact, [ids[:LONG]], LONG_SCORED)
                cells[f"At {LONG:,} tokens, {label}"] = f"{kl:.5f}"
            columns.append(f"{name}, {path.stem}")
            for label, cell in cells.items():
                table.setdefault(label, []).append(cell)
    print(f"| KL divergence | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for label, row in table.items():
        print(f"| {label} | {' | '.join(row)} |")


if __name__ == "__main__":
    main()
