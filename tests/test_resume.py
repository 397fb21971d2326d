"""Stopping, killing and resuming a run."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import monojog
from checkpoints import command, edit_json, run
from runs import SMALL, column, flags, sentences, write_rows

# An epoch is a few steps, so stops fall within one and at its end. The best weights are not the last.
OPTIONS = SMALL | {"steps": 300, "batch": 8, "dropout": 0.1, "eval_every": 7, "lr": 0.02, "val_fraction": 0.3}
POSIX = pytest.mark.skipif(os.name != "posix", reason="it sends signals")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    data = write_rows(folder / "data.jsonl", [{"text": text} for text in sentences(30)])
    assert monojog.train(data, folder / "out", **OPTIONS)["best_step"] < 300
    return data, folder / "out"


def arguments(data, out, **options):
    return ["train", data, "-o", out, *flags(**OPTIONS | options)]


def checkpoints(out):
    return sorted(path.name for path in (out / "checkpoints").glob("step-*"))


def assert_same(out, expected):
    assert (out / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()
    assert all(column(out, name) == column(expected, name) for name in ["train_loss", "val_loss", "tokens"])
    assert not list(out.rglob(".monojog-*"))


def wait_until(holds, process):
    deadline = time.monotonic() + 60
    while process.poll() is None and not holds():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_a_run_killed_at_any_moment_resumes_to_the_same_bits(tmp_path, whole):
    # With a checkpoint at every step, most kills land while one is being written.
    out, random, kills = tmp_path / "out", np.random.default_rng(0), 0
    while not (out / "config.json").exists():
        before = checkpoints(out) if kills else None
        resumed = command(*arguments(whole[0], out, save_every=1, resume=True, threads=1 + kills % 2))
        with subprocess.Popen(resumed, stderr=subprocess.DEVNULL) as process:
            wait_until(lambda before=before: checkpoints(out) != before, process)
            time.sleep(random.uniform(0, 0.01 * kills))
            process.kill()
        assert process.returncode <= 0 or os.name != "posix"
        kills += 1
    assert kills > 2
    assert run(*arguments(whole[0], out, resume=True)).returncode == 0
    assert_same(out, whole[1])
    assert checkpoints(out) == ["step-00000298", "step-00000299"]


@POSIX
@pytest.mark.parametrize("how", ["command", "terminated", "Python"])
def test_ctrl_c_saves_a_checkpoint(tmp_path, whole, how):
    out, longer = tmp_path / "out", OPTIONS | {"steps": 1500}
    script = f"import monojog; monojog.train({str(whole[0])!r}, {str(out)!r}, **{longer!r})"
    started = [sys.executable, "-c", script] if how == "Python" else command(*arguments(whole[0], out, **longer))
    with subprocess.Popen(started, stderr=subprocess.PIPE) as process:
        wait_until((out / "log.csv").exists, process)
        process.send_signal(signal.SIGTERM if how == "terminated" else signal.SIGINT)
        said = process.stderr.read().decode()
    assert "KeyboardInterrupt" in said if how == "Python" else process.returncode == 130 and "--resume" in said
    assert len(checkpoints(out)) == 1 and "has not finished" in run("run", "-m", out, "a").stderr

    monojog.train(whole[0], out, resume=True, **longer)
    monojog.train(whole[0], tmp_path / "whole", **longer)
    assert_same(out, tmp_path / "whole")


def stopped_early(data, out, **options):
    """As if it had been killed just before its end."""
    monojog.train(data, out, **options)
    edit_json(out / "training.json", summary=None)


def test_resuming_refuses_what_has_changed(tmp_path, whole, folder):
    data, out = write_rows(tmp_path / "data.jsonl", [{"text": text} for text in sentences(30)]), tmp_path / "out"
    options = {"model": folder, "lora": True, "steps": 4, "save_every": 2}
    stopped_early(data, out, **options)
    adapter = (out / "adapter_model.safetensors").read_bytes()
    for change, message in [({"lr": 0.1}, "lr was 0.0005, and is now 0.1"), ({"rank": 2}, "rank was 16")]:
        with pytest.raises(ValueError, match=message):
            monojog.train(data, out, resume=True, **options | change)
    with pytest.raises(ValueError, match="the data has changed"):
        monojog.train([{"text": text} for text in sentences(30)[::-1]], out, resume=True, **options)
    monojog.train(whole[0], out, resume=True, **options)
    assert (out / "adapter_model.safetensors").read_bytes() == adapter

    weights = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(weights[:-4] + bytes(4))
    with pytest.raises(ValueError, match="the model has changed"):
        monojog.train(data, out, resume=True, **options)
    edit_json(out / "training.json", format_version=2)
    with pytest.raises(OSError, match="newer Monojog"):
        monojog.train(data, out, resume=True, **options)


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_serves(tmp_path, whole):
    stopped_early(whole[0], tmp_path, save_every=20, **OPTIONS)
    last = tmp_path / "checkpoints" / "step-00000280"
    os.truncate(last / "state.safetensors", 1000)
    with pytest.raises(ValueError, match="Remove .*step-00000280"):
        monojog.train(whole[0], tmp_path, resume=True, **OPTIONS)
    last.rename(tmp_path / "damaged")
    monojog.train(whole[0], tmp_path, resume=True, **OPTIONS)
    assert_same(tmp_path, whole[1])


@POSIX
def test_a_write_that_fails_leaves_the_last_checkpoint_whole(tmp_path, whole):
    import resource

    stopped_early(whole[0], tmp_path, save_every=100, **OPTIONS)
    cramped = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))}
    result = run(*arguments(whole[0], tmp_path, resume=True, save_every=10), **cramped)
    assert result.returncode == 1 and "too large" in result.stderr
    assert checkpoints(tmp_path) == ["step-00000100", "step-00000200"]
    monojog.train(whole[0], tmp_path, resume=True, **OPTIONS)
    assert_same(tmp_path, whole[1])


def test_a_loss_that_is_not_finite_stops_the_run(tmp_path, whole):
    with pytest.raises(FloatingPointError, match=r"not finite at step \d+.*checkpoint of step \d+ is kept"):
        monojog.train(whole[0], tmp_path, **OPTIONS | {"lr": 1e9, "save_every": 1})
    assert checkpoints(tmp_path) and not (tmp_path / "config.json").exists()


def test_nothing_is_overwritten(whole, folder):
    for out, resume, message in [(folder, False, "exists"), (folder, True, "no run"), (whole[1], False, "--resume")]:
        before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
        with pytest.raises(ValueError, match=message):
            monojog.train(whole[0], out, resume=resume, **OPTIONS)
        assert before == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    finished = json.loads((whole[1] / "training.json").read_text())["summary"]
    assert monojog.train(whole[0], whole[1], resume=True, **OPTIONS) == finished


def test_two_runs_cannot_share_a_folder(tmp_path, whole):
    endless = arguments(whole[0], tmp_path, steps=1_000_000, resume=True)
    with subprocess.Popen(command(*endless), stderr=subprocess.DEVNULL) as process:
        wait_until((tmp_path / "log.csv").exists, process)
        second = run(*endless)
        process.kill()
    assert "another run is writing" in second.stderr


def test_resuming_after_each_step_of_an_epoch(tmp_path, whole):
    options = OPTIONS | {"steps": 16}
    monojog.train(whole[0], tmp_path / "whole", **options)
    # Every step of an epoch is among these, its last too.
    for stop in range(8, 16):
        out = tmp_path / str(stop)
        stopped_early(whole[0], out, save_every=stop, **options)
        assert checkpoints(out) == [f"step-{stop:08}"]
        monojog.train(whole[0], out, resume=True, **options)
        assert_same(out, tmp_path / "whole")
