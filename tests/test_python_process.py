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
    "inspect": "model.inspect([1] * 1_000_000, [0], [0], rows=[-1])",
    "attention": "monojog.attention(*[np.broadcast_to(np.float32(1), (4000, 20000, 1))] * 3)",
    "attention in f64": "monojog.attention(*[np.ones((500_000, 8))] * 3)",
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


@pytest.mark.parametrize(
    "preamble", ["", "import torch; torch.ones(1000, 1000).square().sum()"], ids=["alone", "with PyTorch"]
)
def test_attention_in_a_forked_child(python, preamble):
    code = f"""
{preamble}
x = np.random.default_rng(0).normal(size=(4, 300, 32)).astype("f4")
def work(_):
    return monojog.attention(x, x, x).tobytes()
expected = work(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(work, range(4)) == [expected] * 4)
"""
    assert python(code) == "True"


@pytest.mark.skipif(sys.platform != "linux", reason="threads are shared only on Linux")
def test_attention_starts_no_threads_beside_pytorchs(python):
    code = """
import torch, monojog.torch
torch.set_num_threads(3)
x = torch.randn(4, 500, 64).square()
before = len(os.listdir("/proc/self/task"))
monojog.torch.scaled_dot_product_attention(x, x, x)
print(len(os.listdir("/proc/self/task")) - before)
"""
    assert python(code) == "0"


@pytest.mark.large
def test_memory_at_65536_tokens(python):
    code = """
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
x = np.random.default_rng(0).random((65536, 64), "f4")
before = peak()
output, backward = monojog.attention_vjp(x, x, x, is_causal=True)
print((peak() - before - x.nbytes) // 10**6, end=" ")
backward(x)
print((peak() - before - 4 * x.nbytes) // 10**6)
"""
    megabytes = python(code)
    print(f"MB beyond inputs and outputs, forward and backward: {megabytes}")
    assert max(map(int, megabytes.split())) < 100


def test_importing_leaves_numpy_and_pytorch_alone():
    code = "import sys, monojog.__main__; print({'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
