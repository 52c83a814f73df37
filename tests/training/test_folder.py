"""Runs that stop and go on, on one device and on several. Real signals need real processes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import chex
import jax
import optax
import pytest
from flax import nnx

from attnlab import Config, Transformer, load, tasks, training
from attnlab.cli import main

MODEL = "--task KHop(8,3,1) --width 8 --layers 1 --heads 2 --batch-size 8 --eval-every 0"
# Anna draws new planes at each step, so this has all three kinds of state: weights, moments and randomness.
LONG = f"{MODEL} --attention Anna(2,2) --steps 600 --log-every 5 --checkpoint-every 70"
SHORT = f"{MODEL} --steps 10 --log-every 2 --optimizer sgd --learning-rate 0.3"
TASK = tasks.Parity(4)
CONFIG = Config(vocab=2, outputs=2, length=4, width=4, layers=1, heads=1, mlp_width=0)


def arguments(flags, folder):
    return ["train", *flags.split(), "--out", str(folder)]


def start(flags, folder, **environment):
    command = [sys.executable, "-m", "attnlab", *arguments(flags, folder)]
    return subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.DEVNULL)


def losses(folder):
    return [(r["step"], r["loss"]) for r in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())]


def wait_for(process, folder, records):
    while not (folder / "metrics.jsonl").exists() or (folder / "metrics.jsonl").read_text().count("\n") < records:
        assert process.poll() is None
        time.sleep(0.002)


def test_signals_lose_nothing_and_a_second_process_is_refused(tmp_path, capsys):
    straight, stopped = tmp_path / "straight", tmp_path / "stopped"
    assert main(arguments(LONG, straight)) == 0
    for records, number, status in ((3, signal.SIGINT, 130), (28, signal.SIGKILL, -9), (60, signal.SIGTERM, 143)):
        process = start(LONG, stopped)
        try:
            wait_for(process, stopped, records)  # record 28 is followed at once by a checkpoint
            if number == signal.SIGINT:
                process.send_signal(signal.SIGSTOP)
                assert main(arguments(LONG, stopped)) == 2
                assert "another process" in capsys.readouterr().err
            process.send_signal(number)
            process.send_signal(signal.SIGCONT)
            assert process.wait(120) == status
        finally:
            process.kill()
    assert losses(stopped)[-1][0] < 600
    assert main(arguments(LONG, stopped)) == 0
    chex.assert_trees_all_equal(load(stopped / "model").weights(), load(straight / "model").weights())
    assert losses(stopped) == losses(straight)


def test_four_devices_and_two_processes_give_the_losses_of_one(tmp_path):
    assert main(arguments(SHORT, tmp_path / "one")) == 0
    assert start(f"{SHORT} --devices 4", tmp_path / "four", JAX_NUM_CPU_DEVICES="4").wait(200) == 0
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        cluster = f"--coordinator 127.0.0.1:{free.getsockname()[1]} --processes 2"
    pair = [start(f"{SHORT} {cluster} --process-id {number}", tmp_path / "pair") for number in (0, 1)]
    try:
        assert [process.wait(200) for process in pair] == [0, 0]
    finally:
        for process in pair:
            process.kill()
    for name in ("four", "pair"):
        assert dict(losses(tmp_path / name)) == pytest.approx(dict(losses(tmp_path / "one")), rel=1e-4)
    assert main(arguments(SHORT, tmp_path / "pair")) == 0  # one process opens what two wrote


def test_other_settings_are_refused_and_change_nothing(tmp_path):
    def train(seed=0, task=TASK, rate=0.1, **settings):
        model, settings = Transformer(CONFIG, rngs=nnx.Rngs(seed)), {"steps": 4, "eval_every": 0} | settings
        return training.train(model, task, folder=tmp_path, optimizer=optax.adam(rate), **settings)

    first = train()
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    for message, change in {
        "steps was 4, not 5": {"steps": 5},
        "task.length was 4": {"task": tasks.Parity(3)},
        "starting_weights": {"seed": 1},
        "optimizer": {"rate": 0.2},
    }.items():
        with pytest.raises(ValueError, match=message):
            train(**change)
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    chex.assert_trees_all_equal(train(log_every=1).weights(), first.weights())


def test_a_stored_run_of_format_1_goes_on(tmp_path):
    stored = shutil.copytree(Path(__file__).parent / "stored/v1", tmp_path / "run")
    model, records = load(stored / "start"), []
    settings = {"steps": 4, "eval_every": 0, "log_every": 1, "checkpoint_every": 2}
    resumed = training.train(model, TASK, folder=stored, callback=records.append, **settings)
    assert [record["step"] for record in records] == [3, 4] and len(losses(stored)) == 4
    tokens = TASK.sample(jax.random.key(0), 8).tokens
    chex.assert_trees_all_close(resumed(tokens), training.train(model, TASK, **settings)(tokens), atol=1e-4)
