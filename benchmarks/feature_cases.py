"""What `features.py` times. Each feature gives its cases, the smallest first."""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import models
import monojog
import streams
from engines import Command

Call = Callable[[], object]
EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


class Seconds(float):
    """What a call returns that has timed itself."""


@dataclass
class Case:
    input: str
    ours: dict[str, Call]
    peers: dict[str, Call]


class Setting:
    def __init__(self, arguments: argparse.Namespace, scratch: Path, timed_calls: subprocess.Popen[str]) -> None:
        self.arguments, self.scratch, self.timed_calls = arguments, scratch, timed_calls
        self.lines = {
            "English": arguments.english.read_text().splitlines(),
            "Bengali": arguments.bengali.read_text().splitlines(),
        }
        self.small = self.folder("135M")

    def folder(self, name: str) -> Path:
        return models.folder(name, self.arguments.work)

    def sentences(self, count: int, language: str = "English") -> list[str]:
        return list(islice(cycle(self.lines[language]), count))

    def file(self, name: str, lines: list[str]) -> Path:
        (self.scratch / name).write_text("\n".join(lines))
        return self.scratch / name

    def fresh(self) -> Path:
        """A name that nothing has yet. What it last named is gone."""
        shutil.rmtree(self.scratch / "fresh", ignore_errors=True)
        (self.scratch / "fresh").mkdir()
        return self.scratch / "fresh/result"

    def command(self, *words: str | Path | int, **environment: str) -> None:
        run([self.arguments.monojog, *words], **environment)

    def rust(self, name: str, **fields: Any) -> Seconds:
        """A call of the library, on the small model unless the fields name another."""
        assert self.timed_calls.stdin and self.timed_calls.stdout
        call = json.dumps({"name": name, "model": self.small} | fields, default=str)
        print(call, file=self.timed_calls.stdin, flush=True)
        return Seconds(self.timed_calls.stdout.readline())

    @contextmanager
    def server(self, model: Path | str, *flags: str) -> Iterator[Callable[..., bytes]]:
        with streams.serve(self.arguments.monojog, ["-m", model, *flags]) as port:

            def post(path: str, **body: Any) -> bytes:
                connection = HTTPConnection("127.0.0.1", port)
                connection.request("POST", f"/v1/{path}", json.dumps(body))
                response = connection.getresponse()
                assert response.status == 200, response.read()
                return response.read()

            yield post


def run(command: Command, **environment: str) -> None:
    words, quiet = [str(word) for word in command], subprocess.DEVNULL
    subprocess.run(words, stdin=quiet, stdout=quiet, stderr=quiet, env=os.environ | environment, check=True)


def python(code: str, **environment: str) -> None:
    run([sys.executable, "-c", code], **environment)


def reference(folder: Path, **options: Any) -> Any:
    from transformers import AutoModelForCausalLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(folder, **options).requires_grad_(False)


def tensor(rows: list[list[int]]) -> Any:
    import torch

    return torch.tensor(rows)


def random_ids(count: int) -> list[int]:
    """Fresh ones each time, so that no prefix is reused."""
    return random.choices(range(100, 40_000), k=count)


def start_up(setting: Setting) -> Iterator[Case]:
    ours: dict[str, Call] = {
        "python": partial(python, "import monojog"),
        "command": partial(setting.command, "--version"),
    }
    yield Case("", ours, {"importing NumPy": partial(python, "import numpy")})


def downloading(setting: Setting) -> Iterator[Case]:
    for name in ["135M", "360M"]:
        model = models.HUB_MODELS[name]
        fetch = f"from huggingface_hub import *; snapshot_download({model!r}, allow_patterns=['*n*.json', 'model.*'])"
        first_token = ["run", "-m", model, "--max-tokens", "1", "Hello"]
        ours: Call = partial(lambda words: setting.command(*words, HF_HUB_CACHE=str(setting.fresh())), first_token)
        peer: Call = partial(lambda code: python(code, HF_HUB_CACHE=str(setting.fresh())), fetch)
        yield Case(name, {"command": ours}, {"huggingface_hub": peer})


def loading(setting: Setting) -> Iterator[Case]:
    from transformers import AutoTokenizer

    def peer(folder: Path) -> None:
        reference(folder)(**AutoTokenizer.from_pretrained(folder)("Hello", return_tensors="pt"))

    def first_token(folder: Path, start_early: bool) -> None:
        monojog.Model(folder, start_early=start_early).generate("Hello", max_tokens=1)

    for name, start_early in [("135M", False), ("Gemma-3-1B", False), ("Gemma-3-1B", True)]:
        folder = setting.folder(name)
        ours: dict[str, Call] = {
            "python": partial(first_token, folder, start_early),
            "rust": partial(setting.rust, "load", model=folder, text="Hello", max_tokens=1, start_early=start_early),
            "command": partial(setting.command, "run", "-m", folder, "--raw", "--max-tokens", 1, "Hello"),
        }
        what = f"{name}, {'with `start_early`' if start_early else 'to a token'}"
        yield Case(what, ours, {"transformers": partial(peer, folder)})


def tokenising(setting: Setting) -> Iterator[Case]:
    from tokenizers import Tokenizer

    model, peer = monojog.Model(setting.small), Tokenizer.from_file(str(setting.small / "tokenizer.json"))
    for count, language in [(1, "English"), (8000, "English"), (8000, "Bengali")]:
        text = "\n".join(setting.sentences(count, language))
        ours: dict[str, Call] = {
            "python": partial(model.encode, text),
            "rust": partial(setting.rust, "encode", text=text),
        }
        theirs = partial(lambda text: peer.encode_batch_fast([text])[0].ids, text)
        yield Case(f"{len(text.encode()):,} bytes of {language}", ours, {"tokenizers": theirs})
    ids = model.encode(text)
    ours = {"python": partial(model.decode, ids), "rust": partial(setting.rust, "decode", ids=ids)}
    yield Case("Decoding those", ours, {"tokenizers": partial(peer.decode, ids)})


def templates(setting: Setting) -> Iterator[Case]:
    from transformers import AutoTokenizer

    model, peer = monojog.Model(setting.small), AutoTokenizer.from_pretrained(setting.small)
    for count in [1, 1001]:
        turns = list(zip(cycle(["user", "assistant"]), setting.sentences(count), strict=False))
        messages = [{"role": role, "content": content} for role, content in turns]
        theirs = partial(peer.apply_chat_template, messages, add_generation_prompt=True)
        ours: dict[str, Call] = {
            "python": partial(model.encode, messages),
            "rust": partial(setting.rust, "template", turns=turns),
        }
        yield Case(f"{count:,} turns", ours, {"transformers": theirs})


def sampling(setting: Setting) -> Iterator[Case]:
    """The model is so narrow that a token costs little more than choosing it."""
    folder = setting.folder("narrow")
    model, peer = monojog.Model(folder), reference(folder)
    filters: dict[str, Any] = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}
    with setting.server(folder, "--no-speculation") as post:
        for count, options in [(1, filters), (256, {"temperature": 0}), (256, filters)]:
            keywords: dict[str, Any] = {"max_tokens": count, "ignore_eos": True, **options}
            flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
            words: Command = ["run", "-m", folder, "--raw", "--ignore-eos", "--no-speculation", "--max-tokens", count]
            ours: dict[str, Call] = {
                "python": partial(model.generate, "Hello", no_speculation=True, **keywords),
                "rust": partial(setting.rust, "generate", model=folder, text="Hello", max_tokens=count, **options),
                "command": partial(setting.command, *words, *flags, "Hello"),
                "http": partial(post, "completions", prompt="Hello", **keywords),
            }
            drawn = {"do_sample": True, "top_k": 0, **options} if options is filters else {}
            theirs = partial(peer.generate, tensor([[5]]), max_new_tokens=count, min_new_tokens=count, **drawn)
            yield Case(f"{count} of 256,000, {'top-p' if drawn else 'greedy'}", ours, {"transformers": theirs})


def logits(setting: Setting) -> Iterator[Case]:
    model, peer = monojog.Model(setting.small), reference(setting.small)
    for count in [4, 4096]:
        ours: dict[str, Call] = {
            "python": partial(lambda count: model.logits(random_ids(count)), count),
            "rust": partial(lambda count: setting.rust("logits", ids=random_ids(count)), count),
        }
        theirs: Call = partial(lambda count: peer(tensor([random_ids(count)])).logits.float().numpy(), count)
        yield Case(f"{count:,} tokens", ours, {"transformers": theirs})


def inspection(setting: Setting) -> Iterator[Case]:
    import torch

    model, peer = monojog.Model(setting.small), reference(setting.small, attn_implementation="eager")

    def theirs(ids: list[int]) -> object:
        return torch.cat(peer.model(tensor([ids]), output_attentions=True).attentions).float().numpy()

    with setting.server(setting.small) as post:
        for count in [6, 1000]:
            ids = model.encode(" ".join(setting.sentences(100)))[:count]
            words: list[str | Path] = [
                "inspect",
                "-m",
                setting.small,
                "--file",
                setting.file("text", [model.decode(ids)]),
                "--save",
            ]
            ours: dict[str, Call] = {
                "python": partial(model.inspect, ids),
                "rust": partial(setting.rust, "inspect", ids=ids),
                "command": partial(setting.command, *words, setting.scratch / "seen.npz"),
                "http": partial(post, "inspect", prompt=ids, top_k=1),
            }
            yield Case(f"All heads, {count:,} tokens", ours, {"transformers": partial(theirs, ids)})


def conversion(setting: Setting) -> Iterator[Case]:
    llama_cpp = setting.arguments.llama_cpp
    for name, quant, kind in [("135M", "int8", "Q8_0"), ("1B", "int8", "Q8_0"), ("1B", "int4", "Q4_K_M")]:
        words = ["convert", "-m", setting.folder(name), "--quant", quant, "-o"]
        ours: dict[str, Call] = {
            "command": partial(lambda words: setting.command(*words, setting.fresh()), words),
            "python": partial(lambda *given: monojog.convert(given[0], setting.fresh(), quant=given[1]), *words[2:5:2]),
            "rust": partial(
                lambda **given: setting.rust("convert", out=setting.fresh(), **given), model=words[2], quant=quant
            ),
        }
        peers: dict[str, Call] = {}
        if llama_cpp:
            start = [
                llama_cpp / "build/bin/llama-quantize",
                models.gguf(name, "BF16", setting.arguments.work, llama_cpp),
            ]
            peers[f"llama.cpp, {kind}"] = partial(lambda start, kind: run([*start, setting.fresh(), kind]), start, kind)
        yield Case(f"{name} to {quant}", ours, peers)


def evaluation(setting: Setting) -> Iterator[Case]:
    model, peer = monojog.Model(setting.small), reference(setting.small)

    def theirs(text: str) -> None:
        for window in tensor([model.encode(text)]).split(1024, dim=1):
            peer(window, labels=window)

    for count in [1, 400]:
        file = setting.file("text", setting.sentences(count))
        ours: dict[str, Call] = {
            "python": partial(model.eval, file.read_text()),
            "rust": partial(setting.rust, "eval", text=file.read_text()),
            "command": partial(setting.command, "eval", "-m", setting.small, file),
        }
        tokens = len(model.encode(file.read_text()))
        yield Case(f"{tokens:,} tokens", ours, {"transformers": partial(theirs, file.read_text())})


def data_loading(setting: Setting) -> Iterator[Case]:
    """A run of one step, on a model so small that reading the data is nearly all of it."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    def theirs(file: Path) -> None:
        texts, tokenizer = [json.loads(line)["text"] for line in file.open()], Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
        tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=8000, show_progress=False))
        tokenizer.encode_batch_fast(texts)

    for count, language in [(20, "English"), (200_000, "English"), (60_000, "Bengali")]:
        rows = [json.dumps({"text": text}, ensure_ascii=False) for text in setting.sentences(count, language)]
        file = setting.file("rows.jsonl", rows)
        flags = ["train", file, "--steps=1", "--layers=1", "--width=64", "--val-fraction=0", "-o"]
        ours: Call = partial(lambda flags: setting.command(*flags, setting.fresh()), flags)
        yield Case(f"{count:,} rows of {language}", {"command": ours}, {"tokenizers": partial(theirs, file)})


def checkpoints(setting: Setting) -> Iterator[Case]:
    """Two steps on a few tokens, and a checkpoint after each."""
    import torch
    from transformers import AutoTokenizer

    def theirs(folder: Path) -> None:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        model, out = reference(folder, dtype=torch.float32).requires_grad_(), setting.fresh()
        optimiser, ids = torch.optim.AdamW(model.parameters(), fused=True), tensor([random_ids(32)])
        for step in range(2):
            model(ids, labels=ids).loss.backward()
            optimiser.step()
            with open(out.with_name(str(step)), "wb") as file:
                torch.save([model.state_dict(), optimiser.state_dict()], file)
                os.fsync(file.fileno())
        model.save_pretrained(out)
        tokenizer.save_pretrained(out)

    file = setting.file("text.txt", setting.sentences(3))
    for name in ["narrow", "135M"]:
        flags = ["train", file, "-m", setting.folder(name), "--steps=2", "--context=32", "--batch=1", "--save-every=1"]
        ours: Call = partial(lambda flags: setting.command(*flags, "-o", setting.fresh()), flags)
        yield Case(name, {"command": ours}, {"PyTorch": partial(theirs, setting.folder(name))})


def embedding(setting: Setting) -> Iterator[Case]:
    from sentence_transformers import SentenceTransformer

    model, peer = monojog.Model(EMBEDDER), SentenceTransformer(EMBEDDER)
    with setting.server(EMBEDDER) as post:
        for count in [1, 2000]:
            texts = setting.sentences(count, "Bengali")
            words: list[str | Path] = ["embed", "-m", EMBEDDER, "--truncate", setting.file("texts", texts)]
            ours: dict[str, Call] = {
                "python": partial(model.embed, texts, truncate=True),
                "rust": partial(setting.rust, "embed", model=EMBEDDER, texts=texts),
                "command": partial(setting.command, *words),
                "http": partial(post, "embeddings", input=texts, truncate=True),
            }
            yield Case(f"{count:,} Bengali texts", ours, {"sentence-transformers": partial(peer.encode, texts)})


def batch(setting: Setting) -> Iterator[Case]:
    from transformers import AutoTokenizer

    model, peer = monojog.Model(setting.small), reference(setting.small)
    tokenizer = AutoTokenizer.from_pretrained(setting.small, padding_side="left")

    def theirs(texts: list[str]) -> None:
        ordered = sorted(texts, key=len)
        for first in range(0, len(texts), 64):
            inputs = tokenizer(ordered[first : first + 64], padding=True, return_tensors="pt")
            peer.generate(**inputs, max_new_tokens=16, min_new_tokens=16)

    for count in [1, 320]:
        texts = setting.sentences(count)
        file, flags = setting.file("prompts.txt", texts), ["--raw", "--ignore-eos", "--max-tokens=16"]
        ours: dict[str, Call] = {
            "python": partial(
                lambda file: model.batch(file, setting.fresh(), raw=True, ignore_eos=True, max_tokens=16), file
            ),
            "rust": partial(lambda file: setting.rust("batch", file=file, out=setting.fresh(), max_tokens=16), file),
            "command": partial(
                lambda *words: setting.command("batch", "-m", setting.small, "-o", setting.fresh(), *words),
                file,
                *flags,
            ),
        }
        yield Case(f"{count} prompts, 16 tokens each", ours, {"transformers": partial(theirs, texts)})


FEATURES = [
    start_up,
    downloading,
    loading,
    tokenising,
    templates,
    sampling,
    logits,
    inspection,
    conversion,
    evaluation,
    data_loading,
    checkpoints,
    embedding,
    batch,
]
