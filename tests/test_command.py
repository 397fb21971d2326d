"""The command line."""

import json
import os
import pickle
import resource
import subprocess

import pexpect
import pytest

import monojog
from checkpoints import BENGALI, command, edit_json, llama_config, run, save, save_reciter


def assert_fails(result, *words):
    assert (result.returncode, result.stdout) == (1, "")
    assert all(word in result.stderr for word in words), result.stderr


def test_run_gives_the_librarys_reply_streamed_or_as_json(tiny):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": BENGALI}]
    sampling = {"max_tokens": 40, "temperature": 0.9, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "seed": 3}
    expected = monojog.Model(tiny).chat(messages, repetition_penalty=1.1, **sampling)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in sampling.items()]
    arguments = ["run", "-m", tiny, "--system", "Be brief.", "--repetition-penalty", 1.1, *flags, BENGALI]
    assert run(*arguments).stdout == expected.text + "\n"
    reply = json.loads(run(*arguments, "--json").stdout)
    for key in ["text", "tokens", "prompt_tokens", "finish_reason"]:
        assert reply[key] == getattr(expected, key)


@pytest.mark.parametrize(
    "piped", [b"one\ntwo", b"one\ntwo\n", b"one\rtwo\r", b"\xef\xbb\xbfone\r\ntwo\r\n", "one\ntwo".encode("utf-16")]
)
def test_piped_input_follows_the_prompt(tiny, piped):
    reply = json.loads(run("run", "-m", tiny, "--raw", "--json", "--max-tokens", 5, "Read:", stdin=piped).stdout)
    expected = monojog.Model(tiny).generate("Read:\n\none\ntwo", max_tokens=5)
    assert (reply["prompt_tokens"], reply["tokens"]) == (expected.prompt_tokens, expected.tokens)


def test_bad_input_is_named(tiny):
    assert_fails(run("run", "-m", tiny), "empty")
    assert_fails(run("run", "-m", tiny, stdin=b"caf\xe9"), "UTF-8")
    assert_fails(run("run", "-m", tiny, "--raw", "a" * 2000), "2000 tokens", "1024")
    assert_fails(run("run", "-m", tiny, "--threads", 0, "a"), "threads")
    assert_fails(run("run", "-m", tiny, "a", env={"MONOJOG_ISA": "mmx"}), "MONOJOG_ISA", "portable")
    assert_fails(run("run", "-m", "./no/such/folder", "a"), "neither a folder")
    assert_fails(run("run", "-m", tiny / "config.json", "a"), "is a file")


@pytest.mark.parametrize(
    ("file", "damage", "words"),
    [
        ("model.safetensors", lambda data: data[:-9], "cut off"),
        ("model.safetensors", lambda data: b"", "cut off"),
        ("model.safetensors", lambda data: b"\xff" * 8 + data[8:], "corrupt"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("config.json", lambda data: data[:40], "damaged"),
        ("tokenizer.json", lambda data: data[:400], "damaged"),
    ],
)
def test_a_damaged_file_is_named(folder, file, damage, words):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    assert_fails(run("run", "-m", folder, "a"), file, words)


def test_pickles_and_repository_code_never_run(folder, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Trap()))
    (folder / "custom.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "custom.Model"})
    assert_fails(run("run", "-m", folder, "a"), ".bin", "save_pretrained")
    assert not (tmp_path / "ran").exists()


def test_an_index_cannot_leave_its_folder_or_lack_a_shard(tmp_path, tiny):
    index = save(tmp_path, llama_config(), max_shard_size="100KB") / "model.safetensors.index.json"
    names = json.loads(index.read_text())["weight_map"]
    shard = max(names.values())
    (tmp_path / shard).unlink()
    assert_fails(run("run", "-m", tmp_path, "a"), f"has no {shard}")
    for outside in [str(tiny / "model.safetensors"), os.path.relpath(tiny / "model.safetensors", tmp_path)]:
        edit_json(index, weight_map=dict.fromkeys(names, outside))
        assert_fails(run("run", "-m", tmp_path, "a"), "inside the model's folder")


def test_a_model_too_large_for_memory(folder):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))

    assert run("run", "-m", folder, "--max-tokens", 1, "a", preexec_fn=limit_memory).returncode == 0
    (folder / "model.safetensors").unlink()
    edit_json(folder / "config.json", hidden_size=12288, intermediate_size=32768, num_hidden_layers=4)
    assert_fails(run("run", "-m", folder, "a", preexec_fn=limit_memory), "MB of memory", "available")


def test_a_closed_pipe_is_quiet_and_a_full_disk_is_not(tiny):
    arguments = command("run", "-m", tiny, "--ignore-eos", "a")
    reader, writer = os.pipe()
    os.close(reader)
    closed = subprocess.run(arguments, stdin=subprocess.DEVNULL, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (closed.returncode, closed.stderr) == (0, b"")
    with open("/dev/full", "wb") as full:
        result = subprocess.run(arguments, stdin=subprocess.DEVNULL, stdout=full, stderr=subprocess.PIPE, check=False)
    assert result.returncode == 1
    assert b"cannot write the output" in result.stderr


def test_info_and_bench(tiny):
    info = json.loads(run("info", "-m", tiny, "--json", "--threads", 3, env={"MONOJOG_ISA": "portable"}).stdout)
    block = 48 * (48 + 16 + 16 + 48) + 3 * 48 * 100 + 2 * 48
    assert info["parameters"] == 2 * block + 2 * 258 * 48 + 48
    assert (info["instruction_set"], info["threads"], info["kv_heads"]) == ("portable", 3, 2)
    assert "llama" in run("info", "-m", tiny).stdout
    rates = json.loads(run("bench", "-m", tiny, "--json", "--prompt", 300, "--streams", 3).stdout)
    assert min(rates["prefill_tokens_per_s"], rates["decode_tokens_per_s"]) > 0
    assert_fails(run("bench", "-m", tiny, "--prompt", 1000), "context of 1024")


def test_ctrl_c_stops_only_the_reply_and_escape_codes_stay_text(tmp_path):
    save_reciter(tmp_path, {10: ord("z"), ord("z"): 27, 27: ord("z")}, max_position_embeddings=1 << 20)
    program, *arguments = command("run", "-m", tmp_path)
    chat = pexpect.spawn(program, arguments, env=os.environ | {"TERM": "xterm"}, encoding="utf-8", timeout=60)
    lengths = []
    for line in ["hello", "/clear", "helXlo\x02\x02\x08", "hello"]:
        chat.expect("> ")
        chat.send(line + "\r")
        if line != "/clear":
            chat.expect_exact(r"z\u{1b}z")
            chat.sendintr()
            chat.expect(r"\[(\d+) prompt tokens")
            lengths.append(int(chat.match[1]))
        else:
            chat.expect("\n")
    assert lengths[0] == lengths[1] < lengths[2]
    chat.expect("> ")
    chat.sendeof()
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0


def test_bash_completes_commands_and_flags():
    script = run("completions", "bash").stdout
    ask = 'COMP_WORDS=(monojog run --qu); COMP_CWORD=2; _monojog monojog --qu run; echo "${COMPREPLY[@]}"'
    assert (
        subprocess.run(["bash"], input=script + ask, capture_output=True, text=True, check=True).stdout == "--quant\n"
    )
    assert run("completions", "none").returncode == 2


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_info_takes_the_format_from_the_config_until_there_are_weights(folder, key):
    (folder / "model.safetensors").unlink()
    edit_json(folder / "config.json", remove=["dtype"], **{key: "float16"})
    assert json.loads(run("info", "-m", folder, "--json").stdout)["weight_format"] == "f16"


def test_a_config_of_absurd_size_is_refused(folder):
    (folder / "model.safetensors").unlink()
    edit_json(folder / "config.json", hidden_size=1 << 24, intermediate_size=1 << 24, num_hidden_layers=1024)
    assert "weights, over the limit" in run("info", "-m", folder).stderr


def test_a_reply_that_the_models_own_limit_cuts_says_so(folder):
    edit_json(folder / "generation_config.json", max_new_tokens=3)
    assert "usual 3 tokens" in run("run", "-m", folder, "--ignore-eos", "a").stderr
    assert "usual" not in run("run", "-m", folder, "--ignore-eos", "--max-tokens", 3, "a").stderr


@pytest.mark.parametrize("words", [["embed", "-o"], ["inspect", "--save"]])
def test_a_missing_folder_is_refused_before_the_work(tmp_path, words):
    assert "there is no folder" in run(*words, tmp_path / "absent/x.npy", "-m", "no such model", stdin=b"a").stderr
