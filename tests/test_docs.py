"""The manual's examples, as they are written. Each model that they name is a tiny one of its kind, in a cache of the test's own."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

from adapters import save_adapter
from checkpoints import BENGALI, ENGLISH, run, save_llama
from encoders import save_encoder
from gguf_files import byte_level_metadata, save_gguf
from runs import write_rows
from servers import Server
from test_embedding import save_pipeline
from test_encoder_decoders import save_pair

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "ARCHITECTURE.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL, USUAL = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ["135M", "360M"])
# What the fragments take for granted.
PYTHON_START = f"""
import monojog, torch
from transformers import AutoModel
name, (q, k, v) = {USUAL!r}, torch.randn(3, 1, 2, 5, 8)
model = monojog.Model(name)
"""
RUST_START = """let (heads, tokens, head_size, threads) = (1, 1, 1, 1);
let (q, k, v, mut out) = ([0_f32], [0_f32], [0_f32], [0_f32]);"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = (shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines())
    return [words[1:] for words in lines if words[:1] == ["monojog"]]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    cache = tmp_path_factory.mktemp("hub")

    def snapshot(name):
        folder = cache / ("models--" + name.replace("/", "--"))
        (folder / "refs").mkdir(parents=True)
        (folder / "refs/main").write_text("0" * 40)
        (absent := folder / ".no_exist" / ("0" * 40)).mkdir(parents=True)
        if not name.startswith("sentence-transformers/"):
            (absent / "modules.json").touch()
        return folder / "snapshots" / ("0" * 40)

    for name in [SMALL, "distilbert/distilgpt2", USUAL]:
        decoder = save_llama(snapshot(name), max_position_embeddings=640, num_hidden_layers=4)
    save_pipeline(snapshot("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"), save_encoder(cache / "bert"))
    save_encoder(snapshot("cross-encoder/ms-marco-MiniLM-L6-v2"), kind=AutoModelForSequenceClassification, num_labels=1)
    save_encoder(snapshot("google-bert/bert-base-multilingual-cased"), kind=AutoModelForMaskedLM)
    save_pair(snapshot("facebook/bart-large-cnn"), "bart")
    (packed := snapshot("owner/name-GGUF")).mkdir(parents=True)
    tokenizer = byte_level_metadata(json.loads((decoder / "tokenizer.json").read_text()), "gpt-2")
    shutil.copy(save_gguf(cache / "model-Q4_K_M.gguf", decoder, tokenizer), packed)
    save_adapter(cache / "adapter", decoder)
    return cache


@pytest.fixture
def desk(tmp_path, hub, monkeypatch):
    """The working folder, with the files that the examples read."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(hub))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "notes").mkdir()
    for name in ["notes", "sentences", "passages", "article", "stories", "notes/first"]:
        (tmp_path / f"{name}.txt").write_text(f"{ENGLISH}\n{BENGALI}\n")
    (tmp_path / "questions.csv").write_text("question\nWhy?\nকেন?\n")
    turns = [{"role": "user", "content": "কেমন আছ?"}, {"role": "assistant", "content": "ভালো"}]
    write_rows(tmp_path / "chats.jsonl", [{"messages": turns}] * 3)
    shutil.copy(hub / "model-Q4_K_M.gguf", tmp_path)
    (tmp_path / "crates").symlink_to(ROOT / "crates")
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands(page, desk, hub):
    for words in commands(page):
        if words[0] == "serve":
            if "bengali=./adapter" in words:
                shutil.copytree(hub / "adapter", desk / "adapter")
            with Server(*words[1:]) as server:
                assert server.client.models.list().data
            continue
        words, stdin = (words[:-2], Path(words[-1]).read_bytes()) if "<" in words else (words, b"")
        # Only the length of a run is cut.
        done = run(*words, *["--steps", 2] * (words[0] == "train"), stdin=stdin or b"Hello" * (words[0] == "run"))
        assert done.returncode == 0, (words, done.stderr)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python(page, desk):
    code = PYTHON_START + "\n".join(blocks(page, "python"))
    if "OpenAI(" not in code:
        subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
        return
    with Server("-m", f"small={SMALL}") as server:
        subprocess.run(
            [sys.executable, "-c", code.replace(":8080", f":{server.port}")], check=True, capture_output=True
        )


def test_rust_compiles(tmp_path, built):
    bodies = [block for page in PAGES for block in blocks(page, "rust")]
    head = "() -> Result<(), Box<dyn std::error::Error>> {"
    (tmp_path / "lib.rs").write_text(
        "".join(f"fn f{n}{head}{RUST_START}{body}Ok(())}}" for n, body in enumerate(bodies))
    )
    libraries = [f"--extern={name}={built[name]}" for name in ["monojog", "monojog_cpu"]]
    folders = [f"-L{folder}" for folder in {built["monojog"].parent / "deps", built["monojog"].parent}]
    flags = ["--edition=2024", "--crate-type=lib", "--emit=metadata", "-Aunused", *libraries, *folders]
    subprocess.run(["rustc", *flags, "lib.rs"], cwd=tmp_path, check=True)
    assert len(bodies) >= 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_chart_shows_the_readmes_table():
    drawn = runpy.run_path(str(ROOT / "benchmarks/chart.py"))["chart"]()
    assert "Training" in drawn and drawn == (ROOT / "docs/speed.svg").read_text()
