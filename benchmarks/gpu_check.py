"""The command that `make gpu-check` runs: does attnlab work on this machine's GPU, and how fast is it there?

Without a GPU it runs the same stages on the CPU, at small sizes. Each stage has a process of its own. The checks spend
their time compiling, so they run side by side. The benchmark then has the machine to itself.
"""

import contextlib
import dataclasses
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
import tyro
from flax import nnx

from attnlab import Config, Transformer, tasks, training
from attnlab._util import files
from attnlab._util.machine import describe_machine
from attnlab.attention import Anna, Kernel, Softmax
from attnlab.attention.backends.selection import describe_backend
from attnlab.attention.retrieval import Retrieval
from attnlab.cli import display
from benchmarks.attention import ANNA, BACKWARD, CAUSAL, FORWARD, LARGE_ANNA
from benchmarks.contenders import JAX, TORCH, time_kernel

ROOT = Path(__file__).parents[1]
KERNEL_TESTS = [f"tests/attention/test_{name}.py" for name in ("cudnn", "contract", "backends")]
# These tests reach every kernel's route for long inputs, with few programs to compile.
CHOSEN_TESTS = (
    "test_cudnn or (test_backends and accelerator) or weights_times_values or later_tokens or masked_keys or nan_value "
    "or those_of_the_forward_pass or decoding_gives"
)
CONSTRUCTIONS = ["khop-construction", "khop-long", "match2-construction", "parity-heads", "universal-sparse"]
GPU_JOBS = [(FORWARD, 2**n) for n in (12, 14, 16, 20)] + [(CAUSAL, 2**16), (CAUSAL, 2**20), (BACKWARD, 2**16)]
CPU_JOBS = [(FORWARD, 2**10), (FORWARD, 2**12)]
TURNS = 3
# The time limits, in seconds, of the checks and of the benchmark. Together they stay under ten minutes.
CHECK_SECONDS, BENCHMARK_SECONDS = 400, 170
KERNEL_CONTRACT = "kernel contract"
# The kernels that are trained, with lengths at which a GPU sorts the buckets and can call cuDNN.
TRAINED: dict[str, tuple[Kernel, int]] = {"Anna": (Anna(4, 4), 256), "Softmax": (Softmax(), 2048)}
OUTPUT_LINES = 40


@dataclasses.dataclass
class GpuCheck:
    """Check attnlab on this machine's GPU, and write OUT/gpu-check.json. The exit status is 1 if a stage fails."""

    out: Path = Path("results")

    def run(self) -> int:
        files.require_writable(self.out)
        # The stages' processes share the GPU with this one, and with PyTorch.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        on_gpu = jax.default_backend() == "gpu"
        report: dict[str, Any] = describe_machine() | {"ran_on_gpu": on_gpu, "cpu_backend": describe_backend()}
        report |= {"stages": [], "timings": [], "passed": False}
        path = self.out / "gpu-check.json"

        def add(stage: dict[str, object]) -> None:
            display.console().print(f"{stage['name']}: {stage['outcome']} after {stage['seconds']:.0f} s")
            report["stages"].append(stage)
            files.write_atomically(path, files.json_bytes(report))

        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
            running = [pool.submit(run_stage, *check, scratch, CHECK_SECONDS) for check in checks(on_gpu, scratch)]
            for finished in as_completed(running):
                add(finished.result())
            add(run_stage("benchmark", call("time_attention", scratch), scratch, BENCHMARK_SECONDS))
            timings = Path(scratch, "timings.jsonl")
            report["timings"] = list(map(json.loads, timings.read_text().splitlines())) if timings.exists() else []
        report["passed"] = all(stage["outcome"] == "passed" for stage in report["stages"])
        files.write_atomically(path, files.json_bytes(report))
        where = report["device"] if on_gpu else "the CPU, since JAX finds no GPU"
        display.console().print(f"This ran on {where}. The report is {path}", soft_wrap=True)
        return int(not report["passed"])


def checks(on_gpu: bool, scratch: str) -> list[tuple[str, list[str]]]:
    """Return the name of each check, and the arguments for Python that run it."""
    tests = ["-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "12", *KERNEL_TESTS, "-k", CHOSEN_TESTS]
    constructions = ["-m", "attnlab", "reproduce", *CONSTRUCTIONS, "--scale", "smoke", "--out", scratch]
    return [
        (KERNEL_CONTRACT, tests if on_gpu else [*tests, "-m", "not slow"]),
        ("exact constructions", constructions),
        *((f"training and resume, {name}", call("check_resume", scratch, name)) for name in TRAINED),
        ("training without determinism", call("check_without_determinism")),
    ]


def call(function: str, *arguments: str) -> list[str]:
    return ["-c", f"import sys; from benchmarks.gpu_check import {function}; {function}(*sys.argv[1:])", *arguments]


def run_stage(name: str, arguments: list[str], scratch: str, limit: float) -> dict[str, object]:
    """Run Python with these arguments, from an empty compilation cache, and end it and its workers at the limit."""
    environment = {"XLA_FLAGS": "", **os.environ, "JAX_COMPILATION_CACHE_DIR": tempfile.mkdtemp(dir=scratch)}
    if name == KERNEL_CONTRACT:  # The tests compare with float32 references. Constructions set their own precision.
        environment["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen([sys.executable, "-u", *arguments], cwd=ROOT, env=environment, stdout=log, stderr=log)
        try:
            outcome = "failed" if process.wait(limit) else "passed"
        except psutil.TimeoutExpired:
            outcome = "timed out"
            for each in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()
        log.seek(0)
        output = log.read().splitlines()[-OUTPUT_LINES:]
    return {"name": name, "outcome": outcome, "seconds": time.perf_counter() - start, "output": output}


def train_small_model(name: str, callback: Callable[[dict[str, float]], None], **settings: Any) -> Transformer:
    kernel, length = TRAINED[name]
    task = tasks.KHop(length=length if jax.default_backend() == "gpu" else 16, max_hops=1)
    model = Transformer(Config.for_task(task, width=32, layers=2, heads=2, attention=kernel), rngs=nnx.Rngs(0))
    settings |= {"steps": 60, "log_every": 10, "eval_every": 0, "bfloat16": True}
    return training.train(model, task, callback=callback, **settings)


def check_without_determinism() -> None:
    """Require nearly the same losses without determinism, where a GPU takes softmax and its gradient from cuDNN."""

    def losses(deterministic: bool) -> list[float]:
        records: list[dict[str, float]] = []
        train_small_model("Softmax", records.append, deterministic=deterministic)
        return [record["loss"] for record in records]

    np.testing.assert_allclose(losses(deterministic=False), losses(deterministic=True), rtol=0.01)


def check_resume(folder: str, name: str) -> None:
    """Train with a folder and default settings, once straight and once interrupted, and require the same weights."""
    straight_losses, resumed_steps = [], []

    def train(run: str, callback: Callable[[dict[str, float]], None]) -> Transformer:
        return train_small_model(name, callback, folder=Path(folder, name, run), checkpoint_every=20)

    def interrupt(record: dict[str, float]) -> None:
        if record["step"] == 30:
            raise InterruptedError

    straight = train("straight", lambda record: straight_losses.append(record["loss"]))
    with contextlib.suppress(InterruptedError):
        train("stopped", interrupt)
    resumed = train("stopped", lambda record: resumed_steps.append(record["step"]))
    if resumed_steps != [30, 40, 50, 60]:
        sys.exit(f"the run did not resume from step 20: it logged the steps {resumed_steps}")
    if not straight_losses[-1] < straight_losses[0]:
        sys.exit(f"the loss did not fall: {straight_losses}")
    for weight_name, weight in straight.weights().items():
        np.testing.assert_array_equal(
            resumed.weights()[weight_name], weight, f"the resumed run differs in {weight_name}"
        )


def time_attention(folder: str) -> None:
    """Time ANNA and its peers in turns. Each job is saved at once, so that a time limit loses only the later ones."""
    for mode, length in GPU_JOBS if jax.default_backend() == "gpu" else CPU_JOBS:
        kernel, task = LARGE_ANNA if length > 2**16 else ANNA, Retrieval.draw(length, mode == CAUSAL, 0)
        options: dict[str, Any] = {"seed": 0, "causal": mode == CAUSAL, "backward": mode == BACKWARD, "given": task}
        turns = [{name: time_kernel(name, length, **options) for name in (kernel, TORCH, JAX)} for _ in range(TURNS)]
        speedups = [min(turn[TORCH]["seconds"], turn[JAX]["seconds"]) / turn[kernel]["seconds"] for turn in turns]
        row = {"mode": mode, "length": length, "kernel": kernel, "turns": turns, "times_fastest_peer": speedups}
        with Path(folder, "timings.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")
        if (recall := turns[0][kernel]["recall"]) < 0.9:
            sys.exit(f"{kernel} has a recall of only {recall:.3f} at {length:,} tokens")


if __name__ == "__main__":
    sys.exit(display.refusing(tyro.cli(GpuCheck).run))
