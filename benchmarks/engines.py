"""One timed run of each engine, in a process of its own."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from models import Model

Command = Sequence[str | Path | int]

QUESTION = "Why is the sky blue?"


@dataclass(frozen=True)
class Workload:
    prompt: int
    generate: int
    threads: int


@dataclass(frozen=True)
class Rates:
    """Tokens per second. Decoding follows the prompt."""

    prefill: float
    decode: float


@dataclass(frozen=True)
class Finished:
    output: str
    first_output_s: float
    peak_bytes: int


def execute(command: Command) -> Finished:
    start = time.perf_counter()
    words = [str(word) for word in command]
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        assert child.stdout
        first = child.stdout.read(1)
        first_output_s = time.perf_counter() - start
        output = first + child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, words)
    return Finished(output.decode(errors="replace"), first_output_s, usage.ru_maxrss * 1024)


def _quant(model: Model) -> list[str]:
    return ["--quant", model.quant] if model.quant else []


def monojog_bench(binary: Path, model: Model, workload: Workload, *extra: str) -> tuple[dict[str, Any], int]:
    """The report of `monojog bench`, and its peak memory."""
    sizes = ["--prompt", workload.prompt, "--generate", workload.generate, "--threads", workload.threads]
    finished = execute(
        [binary, "bench", "-m", model.folder, "--json", "--runs", 1, *map(str, sizes), *_quant(model), *extra]
    )
    return json.loads(finished.output), finished.peak_bytes


def llama_cpp(folder: Path, model: Model, workload: Workload, *flags: str) -> Rates:
    def rate(*test: str | int) -> float:
        return _llama_bench(folder, model, workload, [*flags, *test])[0]

    return Rates(rate("-p", workload.prompt, "-n", 0), rate("-p", 0, "-n", workload.generate, "-d", workload.prompt))


def ik_llama_cpp(folder: Path, model: Model, workload: Workload, *flags: str) -> Rates:
    tests: Command = ["-p", workload.prompt, "-n", 0, "-gp", f"{workload.prompt},{workload.generate}"]
    return Rates(*_llama_bench(folder, model, workload, [*flags, *tests]))


def _llama_bench(folder: Path, model: Model, workload: Workload, flags: Command) -> list[float]:
    assert model.gguf, "the GGUF file is made by llama.cpp's converter: give --llama-cpp"
    command: Command = [folder / "build/bin/llama-bench", "-m", model.gguf, "-t", workload.threads, "-r", 1]
    output = execute([*command, "-o", "json", *flags]).output
    return [test["avg_ts"] for test in json.loads(output[output.index("[") :])]


def transformers(model: Model, workload: Workload, dtype: str) -> Rates:
    script = Path(__file__).with_name("time_transformers.py")
    command: Command = [sys.executable, script, model.folder, dtype, workload.prompt, workload.generate]
    return Rates(*json.loads(execute([*command, workload.threads]).output))


def monojog_start(binary: Path, model: Model, threads: int) -> float:
    """Seconds from starting the program to its first output."""
    command: Command = [binary, "run", "-m", model.folder, "--threads", threads]
    return execute([*command, *_quant(model), "--raw", "--max-tokens", 1, QUESTION]).first_output_s


def llama_cpp_start(folder: Path, model: Model, threads: int) -> float:
    """The same, with its warm-up and memory fitting off and a small context, which is how it starts soonest."""
    assert model.gguf
    command: Command = [folder / "build/bin/llama-completion", "-m", model.gguf, "-t", threads, "-p", QUESTION]
    quick: Command = ["--no-warmup", "-fit", "off", "-c", 512, "-no-cnv", "--no-display-prompt"]
    return execute([*command, *quick, "-n", 1, "--temp", 0]).first_output_s
