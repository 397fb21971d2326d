"""Prints OpenVINO GenAI's prefill and decode rates on a GGUF file: FILE CACHE_TYPE PROMPT GENERATE THREADS."""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai

VOCABULARY = 40_000


def main() -> None:
    file, cache, (prompt, generate, threads) = sys.argv[1], sys.argv[2], map(int, sys.argv[3:])
    pipeline = openvino_genai.LLMPipeline(file, "CPU", INFERENCE_NUM_THREADS=threads, KV_CACHE_PRECISION=cache)
    random = np.random.default_rng()

    def rates(length: int, count: int) -> tuple[float, float]:
        ids = openvino.Tensor(random.integers(100, VOCABULARY, size=(1, length)))
        start = time.perf_counter()
        metrics = pipeline.generate(ids, max_new_tokens=count + 1, ignore_eos=True, do_sample=False).perf_metrics
        total, first = time.perf_counter() - start, metrics.get_ttft().mean / 1000
        return length / first, count / (total - first)

    rates(min(prompt, 512), 4)
    print(json.dumps(rates(prompt, generate)))


if __name__ == "__main__":
    main()
