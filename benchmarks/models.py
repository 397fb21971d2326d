"""The models that the benchmarks run, as folders and as GGUF files."""

import argparse
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from huggingface_hub import snapshot_download

ROOT = Path(__file__).resolve().parents[1]
HUB_MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
}
NAMES = [*HUB_MODELS, "1B"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--llama-cpp", type=Path, help="its source folder, with programs in build/bin")
    parser.add_argument("--work", type=Path, default=ROOT / "target/benchmark-models", help="where made models go")


def folder(name: str, work: Path) -> Path:
    """Downloads or makes the model."""
    return _random_1b(work / name) if name == "1B" else _download(name)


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


def _download(name: str) -> Path:
    return Path(snapshot_download(HUB_MODELS[name], allow_patterns=["*.json", "model.safetensors", "merges.txt"]))


def _random_1b(folder: Path) -> Path:
    """A Llama of about a billion random bf16 weights, with SmolLM2's tokenizer."""
    if not folder.exists():
        # In a process of its own, because a child's peak memory starts at its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(_write_random_1b, folder).result()
    return folder


def _write_random_1b(folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    source = _download("360M")
    config = AutoConfig.from_pretrained(
        source,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    torch.manual_seed(0)
    partial = folder.with_suffix(".partial")
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(partial)
    for file in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(source / file, partial)
    partial.rename(folder)
