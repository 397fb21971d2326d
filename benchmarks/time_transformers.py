"""Prints transformers' prefill and decode rates as JSON. Arguments: folder, dtype, prompt, generate, threads."""

import json
import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM


def main(folder: str, dtype: str, prompt: int, generate: int, threads: int) -> None:
    torch.set_num_threads(threads)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype), attn_implementation="sdpa")

    def prefill() -> tuple[float, object]:
        ids = torch.randint(model.config.vocab_size, (1, prompt))
        start = time.perf_counter()
        cache = model(ids, logits_to_keep=1).past_key_values
        return prompt / (time.perf_counter() - start), cache

    with torch.inference_mode():
        prefill()
        rates, caches = zip(*(prefill() for _ in range(3)), strict=True)
        token, start = torch.tensor([[1]]), time.perf_counter()
        for _ in range(generate):
            token = model(token, past_key_values=caches[0]).logits.argmax(-1)
        print(json.dumps([statistics.median(rates), generate / (time.perf_counter() - start)]))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
