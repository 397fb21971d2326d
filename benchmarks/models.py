"""The models that the benchmarks run, as folders and as GGUF files."""

import argparse
import json
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

ROOT = Path(__file__).resolve().parents[1]
HUB_MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
}
# Random weights, with SmolLM2's tokenizer.
SHAPES: dict[str, dict[str, Any]] = {
    "1B": {
        "model_type": "llama",
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 49_152,
    },
    "Qwen3-0.6B": {
        "model_type": "qwen3",
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "vocab_size": 151_936,
    },
    "Gemma-3-1B": {
        "model_type": "gemma3_text",
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "vocab_size": 262_144,
        "sliding_window": 512,
    },
    "narrow": {
        "model_type": "llama",
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "vocab_size": 256_000,
    },
    "mixture": {
        "model_type": "qwen3_moe",
        "hidden_size": 1024,
        "moe_intermediate_size": 512,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "vocab_size": 151_936,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
    },
}
NAMES = [*HUB_MODELS, *SHAPES]
WORK = ROOT / "target/benchmark-models"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--llama-cpp", type=Path, help="its source folder, with programs in build/bin")
    parser.add_argument("--work", type=Path, default=WORK, help="where made models go")


def folder(name: str, work: Path) -> Path:
    """Downloads or makes the model."""
    return _random(work / name) if name in SHAPES else download(HUB_MODELS[name])


def gguf(name: str, kind: str, work: Path, llama_cpp: Path) -> Path:
    """The model as a GGUF file of the type `kind`, made by llama.cpp's own tools."""
    file = work.resolve() / f"{name}-{kind.lower()}.gguf"
    if not file.exists():
        work.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(".partial")
        command: list[str | Path] = (
            [
                sys.executable,
                llama_cpp / "convert_hf_to_gguf.py",
                folder(name, work),
                "--outtype=bf16",
                "--outfile",
                partial,
            ]
            if kind == "BF16"
            else [llama_cpp / "build/bin/llama-quantize", gguf(name, "BF16", work, llama_cpp), partial, kind]
        )
        subprocess.run(command, check=True, capture_output=True)
        partial.rename(file)
    return file


def download(repository: str) -> Path:
    return Path(
        snapshot_download(repository, allow_patterns=["*.json", "model.safetensors", "merges.txt", "spiece.model"])
    )


def _random(folder: Path) -> Path:
    if not folder.exists():
        # In a process of its own, because a child's peak memory starts at its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(_write_random, folder).result()
    return folder


def _write_random(folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    common: dict[str, Any] = {
        "tie_word_embeddings": True,
        "max_position_embeddings": 8192,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = AutoConfig.for_model(**common | SHAPES[folder.name])
    torch.manual_seed(0)
    partial, source = folder.with_name("partial"), download(HUB_MODELS["360M"])
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(partial)
    # Further tokens fill the vocabulary, so that the sampler has all of it to choose from.
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    entries = tokenizer["model"]["vocab"]
    entries |= {f"spare{entry}": entry for entry in range(len(entries), config.vocab_size)}
    (partial / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copy(source / "tokenizer_config.json", partial)
    partial.rename(folder)
