"""The GIL, signals and forks. Each check runs in an interpreter of its own."""

import subprocess
import sys

import pytest

from checkpoints import save_llama

SETUP = """
import multiprocessing, os, signal, sys, threading, time
import numpy as np
import monojog
model = monojog.Model(sys.argv[1], threads=2)
"""
ENDLESS = {
    "generate": "model.generate([1], ignore_eos=True)",
    "logits": "model.logits([1] * 1_000_000, last=1)",
}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = save_llama(tmp_path_factory.mktemp("long"), max_position_embeddings=1 << 20)

    def run(code):
        result = subprocess.run(
            [sys.executable, "-c", SETUP + code, folder], capture_output=True, text=True, check=False, timeout=100
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    return run


@pytest.mark.parametrize("call", ENDLESS.values(), ids=ENDLESS)
def test_another_thread_runs_and_its_ctrl_c_ends_the_call(python, call):
    code = f"""
threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    {call}
except KeyboardInterrupt:
    print(len(model.generate([1], max_tokens=2, ignore_eos=True).tokens))
"""
    assert python(code) == "2"


def test_a_forked_child_gives_the_same_reply(python):
    code = """
def work(_):
    return model.generate(list(range(200)), max_tokens=9)
expected = work(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(work, range(4)) == [expected] * 4)
"""
    assert python(code) == "True"


def test_a_fork_in_the_middle_of_a_step_does_not_hang(python):
    code = """
threading.Thread(target=lambda: model.logits([1] * 1_000_000, last=1), daemon=True).start()
time.sleep(0.3)
if os.fork() == 0:
    try:
        model.generate([1], max_tokens=1)
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
os._exit(0)
"""
    assert "load it again" in python(code)


def test_importing_leaves_pytorch_alone(python):
    assert python("print('torch' in sys.modules)") == "False"
