"""Downloads, against a mock of the Hub."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import huggingface_hub
import pytest

import monojog
from checkpoints import command, llama_config, run, save
from encoders import save_encoder
from gguf_files import save_gguf
from mock_hub import COMMIT, MODEL, MockHub
from servers import wait_until

SHARD = "model-00002-of-00003.safetensors"
ASK = ["run", "--max-tokens", 5, "--json", "a"]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = save(tmp_path_factory.mktemp("published"), llama_config(), max_shard_size="100KB")
    assert (folder / SHARD).exists()
    return folder, run(*ASK, "-m", folder).stdout


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    hub = MockHub(published[0])
    for name in ["HF_HUB_CACHE", "HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield hub
    hub.close()


def ask(model=MODEL, **env):
    return run(*ASK, "-m", model, env=env)


def python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout


def test_a_download_is_cached_where_python_finds_it(hub, published):
    assert ask().stdout == published[1]
    hub.requests.clear()
    assert ask().stdout == ask(f"{MODEL}@{COMMIT}").stdout == published[1]
    assert hub.requests == []
    find = f"import huggingface_hub as h; print(h.hf_hub_download({MODEL!r}, {SHARD!r}, local_files_only=True), end='')"
    with open(python(find), "rb") as cached:
        assert cached.read() == (hub.folder / SHARD).read_bytes()


def test_pythons_cache_serves_offline_and_without_a_network(hub, published):
    python(f"import huggingface_hub as h; [h.hf_hub_download({MODEL!r}, n) for n in {os.listdir(hub.folder)}]")
    hub.requests.clear()
    assert ask(HF_HUB_OFFLINE="1").stdout == ask(f"{MODEL}@{COMMIT}", HF_HUB_OFFLINE="true").stdout == published[1]
    assert hub.requests == []
    hub.close()
    assert ask().stdout == published[1]


def test_cache_variables_in_order(hub, tmp_path):
    places = {"HF_HUB_CACHE": "", "HF_HOME": "hub", "XDG_CACHE_HOME": "huggingface/hub"}
    env = {name: str(tmp_path / name) for name in places}
    for name, below in places.items():
        assert run("info", "-m", MODEL, env=env).returncode == 0
        assert (tmp_path / name / below / "models--tests--tiny/refs/main").read_text() == COMMIT
        env[name] = ""
    assert {name for method, name, _ in hub.requests if method == "GET"} == {"config.json"}


def test_refusals_name_the_way_out(hub, published, tmp_path):
    assert "Check the spelling" in ask("tests/other").stderr
    assert 'no revision "v2"' in ask(f"{MODEL}@v2").stderr
    assert "HF_HUB_OFFLINE" in ask(HF_HUB_OFFLINE="1").stderr
    hub.token = "right-token"
    refusal = ask(HF_TOKEN="wrong-token").stderr
    assert f"https://huggingface.co/{MODEL}" in refusal
    assert "HF_TOKEN" in refusal
    assert "wrong-token" not in refusal
    (tmp_path / "token").write_text("right-token\n")
    assert ask("tests/renamed").stdout == published[1]
    hub.close()
    assert "cannot be reached" in ask().stderr


@pytest.mark.parametrize(("fault", "cause"), [("busy", "503"), ("cut", "503"), ("flipped", "SHA-256")])
def test_a_failed_download_never_passes_for_complete(hub, published, fault, cause):
    hub.faults[SHARD] = fault
    failure = ask()
    assert failure.returncode == 1
    assert SHARD in failure.stderr
    assert cause in failure.stderr
    assert f"{SHARD} of {MODEL} is not in the cache" in ask(HF_HUB_OFFLINE="1").stderr
    hub.faults.clear()
    assert ask().stdout == published[1]


def test_a_failed_template_download_is_not_taken_for_no_template(hub):
    hub.faults["chat_template.jinja"] = "busy"
    assert "cannot download chat_template.jinja" in ask().stderr


def test_what_a_partial_cache_lacks_is_said(hub, tmp_path):
    names = [name for name in os.listdir(hub.folder) if name.startswith(("config", "model"))]
    python(f"import huggingface_hub as h; [h.hf_hub_download({MODEL!r}, n) for n in {names}]")
    hub.token = "right-token"
    *warnings, error = ask().stderr.splitlines()
    assert "generation_config.json" in warnings[0]
    assert "chat_template.jinja" in warnings[1]
    assert "HF_TOKEN" in error


def test_a_damaged_cache_can_be_repaired_as_the_error_says(hub, published, tmp_path):
    ask()
    with next(tmp_path.rglob(SHARD)).open("r+b") as shard:
        shard.write(bytes(20))
    os.remove(ask().stderr.partition("Delete ")[2].partition(" to download")[0])
    hub.requests.clear()
    assert run("info", "-m", MODEL).returncode == 0
    assert hub.requests == []
    assert ask().stdout == published[1]


def test_a_killed_download_resumes(hub, published, tmp_path):
    hub.faults[SHARD] = "stalled"
    half = (hub.folder / SHARD).stat().st_size // 2
    with subprocess.Popen(command(*ASK, "-m", MODEL), stdin=subprocess.DEVNULL) as child:
        assert hub.stalled.wait(60)
        while child.poll() is None and [path.stat().st_size for path in tmp_path.rglob("*.incomplete")] != [half]:
            time.sleep(0.01)
        child.kill()
    hub.faults.clear()
    assert ask().stdout == published[1]
    assert ("GET", SHARD, f"bytes={half}-") in hub.requests
    assert list(tmp_path.rglob("*.incomplete")) == []


def test_downloads_at_once(hub, published):
    with ThreadPoolExecutor(4) as pool:
        assert [result.stdout for result in pool.map(ask, [MODEL] * 4)] == [published[1]] * 4


def test_a_gguf_is_picked_by_its_type_and_then_needs_no_request(hub, tiny, tmp_path):
    hub.folder = tmp_path / "files"
    (hub.folder / "F32").mkdir(parents=True)
    save_gguf(hub.folder / "F32/tiny-F32.gguf", tiny, split_max_tensors=12)
    (hub.folder / "tiny-Q4_K_M.gguf").write_bytes(b"unwanted")
    expected = run(*ASK, "-m", tiny).stdout
    assert f"{MODEL}:Q4_K_M" in ask().stderr
    assert "tiny-Q4_K_M.gguf" in ask(f"{MODEL}:Q8_0").stderr
    assert "HF_HUB_OFFLINE" in ask(f"{MODEL}:F32", HF_HUB_OFFLINE="1").stderr
    assert ask(f"{MODEL}:F32").stdout == expected
    assert not any("Q4_K_M" in name for _, name, _ in hub.requests)
    hub.requests.clear()
    for name in [f"{MODEL}:f32", f"{MODEL}@{COMMIT}:F32", f"{MODEL}:tiny-F32-00002-of-00002.gguf@main"]:
        assert ask(name).stdout == expected
    assert hub.requests == []
    assert "no single" in ask(f"{MODEL}:tiny").stderr


@pytest.mark.parametrize("has_config", [False, True])
def test_an_adapter_on_the_hub_brings_its_base(hub, tiny, tmp_path, has_config):
    monojog.train([{"text": "the river"}], tmp_path / "adapter", tiny, lora=True, lr=0.05, steps=5)
    hub.folder = tmp_path / "adapter"
    if has_config:
        shutil.copy(tiny / "config.json", hub.folder)
    assert ask().stdout == ask(HF_HUB_OFFLINE="1").stdout == ask(hub.folder).stdout != ask(tiny).stdout


def test_a_download_under_way_is_left_alone(hub, published, tmp_path):
    hub.faults[SHARD] = "stalled"
    half = (hub.folder / SHARD).stat().st_size // 2
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(ask)
        try:
            assert hub.stalled.wait(60)
            wait_until(lambda: [path.stat().st_size for path in tmp_path.rglob("*.incomplete")] == [half])
            hub.faults.clear()
            assert ask().stdout == published[1]
            assert [path.stat().st_size for path in tmp_path.rglob("*.incomplete")] == [half]
        finally:
            hub.resume.set()
        assert first.result().stdout == published[1]
    assert next(tmp_path.rglob(SHARD)).read_bytes() == (hub.folder / SHARD).read_bytes()


def test_a_file_without_a_checksum_is_judged_by_its_size(hub, published, monkeypatch):
    # The Hub names its small files by Git's SHA-1.
    monkeypatch.setattr("mock_hub.hashlib", SimpleNamespace(sha256=hashlib.sha1))
    hub.faults[SHARD] = "stalled"
    hub.resume.set()
    assert f"bytes arrived instead of {(hub.folder / SHARD).stat().st_size}" in ask().stderr
    hub.faults.clear()
    assert ask().stdout == published[1]


@pytest.mark.skipif(os.name != "posix", reason="it needs symbolic links")
def test_the_cache_has_pythons_links_and_absences(hub, tmp_path):
    ask()
    shard = next(tmp_path.rglob(SHARD))
    assert shard.is_symlink() and shard.resolve().parent == (tmp_path / "hub/models--tests--tiny/blobs").resolve()
    found = huggingface_hub.try_to_load_from_cache(MODEL, "special_tokens_map.json", cache_dir=tmp_path / "hub")
    assert found is huggingface_hub._CACHED_NO_EXIST


def test_pooling_is_not_guessed_when_the_hub_cannot_be_asked(hub, tmp_path):
    hub.folder, embed = save_encoder(tmp_path / "encoder"), ["embed", "-m", MODEL]
    online = run(*embed, stdin=b"a").stdout
    assert json.loads(online) and run(*embed, stdin=b"a", env={"HF_HUB_OFFLINE": "1"}).stdout == online
    next(tmp_path.glob("hub/*/.no_exist/*/modules.json")).unlink()
    assert "modules.json" in run(*embed, stdin=b"a", env={"HF_HUB_OFFLINE": "1"}).stderr
