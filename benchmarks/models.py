"""The models that the benchmarks run, as folders and as GGUF files."""

import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

HUB_MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
}
NAMES = [*HUB_MODELS, "1B"]


@dataclass(frozen=True)
class Model:
    name: str
    folder: Path
    gguf: Path | None
    quant: str | None


def prepare(name: str, work: Path, llama_cpp: Path | None, quant: str | None) -> Model:
    """Downloads or makes the model, and converts it with llama.cpp's converter if there is one."""
    work.mkdir(parents=True, exist_ok=True)
    folder = _random_1b(work / name) if name == "1B" else _download(name)
    kind = "q8_0" if quant else "bf16"
    gguf = work / f"{name}-{kind}.gguf"
    if llama_cpp and not gguf.exists():
        partial = gguf.with_suffix(".partial")
        converter = [sys.executable, str(llama_cpp / "convert_hf_to_gguf.py")]
        subprocess.run([*converter, folder, "--outtype", kind, "--outfile", partial], check=True, capture_output=True)
        partial.rename(gguf)
    return Model(name, folder, gguf if gguf.exists() else None, quant)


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
