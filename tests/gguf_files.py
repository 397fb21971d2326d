"""Checkpoints written again as GGUF, with the `gguf` package's names, writer and block types."""

import json

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file

BLOCK_TYPES = [
    Type[name]
    for name in ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
]
# Where a block's f16 scales are, if not in its first two bytes.
SCALE_BYTES = {
    Type.Q4_1: [0, 2],
    Type.Q5_1: [0, 2],
    Type.Q4_K: [0, 2],
    Type.Q5_K: [0, 2],
    Type.Q2_K: [80, 82],
    Type.Q3_K: [108],
    Type.Q6_K: [208],
}


def random_blocks(kind, shape, seed):
    """Random bytes, but for scales that give the weights a spread near 0.1. The package cannot quantise every type."""
    random, (weights, size) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(shape[0] * shape[1] // weights, size), dtype=np.uint8)
    scales = {start: random.normal(size=(len(blocks), 1)) for start in SCALE_BYTES.get(kind, [0])}
    for factor in [1.0, None]:
        factor = factor or 0.1 / gguf.dequantize(blocks, kind).std()
        for start, scale in scales.items():
            blocks[:, start : start + 2] = (scale * factor).astype(np.float16).view(np.uint8)
    return blocks.reshape(shape[0], -1)


def tensors_of(folder):
    """By llama.cpp's names and in its layout: rotary pairs side by side, and GPT-2's matrices transposed."""
    config = json.loads((folder / "config.json").read_text())
    is_llama = config["model_type"] == "llama"
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA if is_llama else gguf.MODEL_ARCH.GPT2, 64)
    tensors = {}
    for name, array in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            array = array.reshape(-1, 2, config["head_dim"] // 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
        if not is_llama and ".h." in name:
            array = array.T
        tensors[names.get_name(name, try_suffixes=[".weight", ".bias"])] = np.ascontiguousarray(array)
    return tensors


def metadata_of(folder):
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "llama":
        own = {
            "block_count": config["num_hidden_layers"],
            "context_length": config["max_position_embeddings"],
            "embedding_length": config["hidden_size"],
            "feed_forward_length": config["intermediate_size"],
            "attention.head_count": config["num_attention_heads"],
            "attention.head_count_kv": config["num_key_value_heads"],
            "attention.key_length": config["head_dim"],
            "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
            "rope.freq_base": float(config["rope_parameters"]["rope_theta"]),
        }
    else:
        own = {
            "block_count": config["n_layer"],
            "context_length": config["n_positions"],
            "embedding_length": config["n_embd"],
            "feed_forward_length": 4 * config["n_embd"],
            "attention.head_count": config["n_head"],
            "attention.layer_norm_epsilon": config["layer_norm_epsilon"],
        }
    metadata = {f"{config['model_type']}.{key}": value for key, value in own.items()}
    metadata |= byte_level_metadata(json.loads((folder / "tokenizer.json").read_text()), "gpt-2")
    if (folder / "chat_template.jinja").exists():
        metadata["tokenizer.chat_template"] = (folder / "chat_template.jinja").read_text()
    return metadata | {
        "general.architecture": config["model_type"],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
    }


def byte_level_metadata(tokenizer, splitting):
    """From the contents of a tokenizer.json."""
    added = {token["content"]: token for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": splitting,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [(3 if added[text]["special"] else 4) if text in added else 1 for text in tokens],
        "tokenizer.ggml.merges": [
            " ".join(merge) if isinstance(merge, list) else merge for merge in tokenizer["model"]["merges"]
        ],
    }


def write(path, metadata, tensors, **options):
    """A tensor is an array, or its blocks and their type. Keys that are None or empty are left out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value not in (None, []):
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        array, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save_gguf(path, folder, metadata=None, tensors=None, **options):
    return write(path, metadata_of(folder) | (metadata or {}), tensors_of(folder) | (tensors or {}), **options)


def quantised(folder, kind):
    """Each matrix in a type that the package can quantise to."""
    return {name: (gguf.quantize(array, kind), kind) for name, array in tensors_of(folder).items() if array.ndim == 2}
