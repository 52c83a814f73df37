"""Each kind of attention as a call on the retrieval job. Names carry their sizes, as in "ANNA 8x24"."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from attnlab.attention import Anna
from attnlab.attention.retrieval import DIM, SOFTMAX_SCALE, Retrieval
from attnlab.results import cost
from benchmarks.harness import timed

TORCH, JAX = "PyTorch", "JAX"


def time_kernel(
    kernel: str, length: int, seed: int, causal: bool = False, backward: bool = False, batch: int = 1, **job: Any
) -> dict[str, Any]:
    """`batch` sequences have four heads each, unless there is one. `job` goes to `Retrieval.draw`."""
    heads, (family, _, sizes) = 4 if batch > 1 else 1, kernel.partition(" ")
    jobs = [Retrieval.draw(length, causal, seed + number, **job) for number in range(batch * heads)]
    q, k, v = (np.reshape([getattr(each, x) for each in jobs], (batch, heads, length, DIM)) for x in "qkv")
    build = _in_torch if family in (TORCH, "Reformer", "Performer") else _in_jax
    numbers = [int(size) for size in sizes.split("x") if size]
    call, setup = cost.median_seconds(lambda: build(family, numbers, (q, k, v), seed, causal, backward), 1)
    cost.reset_peak()
    held = cost.peak_gib()
    out, seconds = timed(call)
    extra = 1024 * (cost.peak_gib() - held)
    out = np.asarray(out).swapaxes(1, 2) if build is _in_jax else out.detach().float().cpu().numpy()
    recall = np.mean([each.recall(own) for each, own in zip(jobs, out.reshape(-1, length, DIM), strict=True)])
    compiling = setup * (build is _in_jax)
    return {"seconds": seconds, "recall": float(recall), "compile_seconds": compiling, "peak_mib": extra}


def time_floor(length: int, tables: int, hashes: int) -> float:
    """The seconds of ANNA's hashing product in cache-sized blocks, and of reading q, k and v and writing once."""
    x, planes = np.random.default_rng(0).standard_normal((3, length, DIM), np.float32), np.ones((tables * hashes, DIM))
    arrays, planes = jax.device_put((list(x), planes.astype(np.float32)))
    size = 2048 if jax.default_backend() == "cpu" else length

    def product(blocks: Any) -> Any:
        def step(_: Any, block: Any) -> tuple[Any, Any]:
            whole = jax.numpy.matmul(planes, block, precision="highest")
            return whole, whole[0, 0]

        return jax.lax.scan(step, jax.numpy.zeros((len(planes), size)), blocks)

    blocks, multiply, add = jax.device_put(x[:2].reshape(-1, DIM, size)), jax.jit(product), jax.jit(sum)
    return timed(lambda: jax.block_until_ready(multiply(blocks)))[1] + timed(lambda: add(arrays).block_until_ready())[1]


def _in_jax(family: str, sizes: list[int], arrays: Any, seed: int, causal: bool, backward: bool) -> Callable[[], Any]:
    attend: Any = functools.partial(jax.nn.dot_product_attention, is_causal=causal, scale=SOFTMAX_SCALE)
    if family != JAX:
        attend = functools.partial(Anna(sizes[0], sizes[1], seed), causal=causal)

    def function(q: Any, k: Any, v: Any) -> Any:
        if not backward:
            return (attend(q, k, v),)
        out, back = jax.vjp(attend, q, k, v)
        return out, back(v)

    inputs = jax.block_until_ready(jax.device_put([x.swapaxes(1, 2) for x in arrays]))
    compiled = jax.jit(function).lower(*inputs).compile()
    return lambda: jax.block_until_ready(compiled(*inputs))[0]


def _in_torch(family: str, sizes: list[int], arrays: Any, seed: int, causal: bool, backward: bool) -> Callable[[], Any]:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    torch.manual_seed(seed)
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    flash = device == "cuda" and family == TORCH
    dtype = torch.bfloat16 if flash else torch.float32
    q, k, v = (torch.from_numpy(x).to(device, dtype).requires_grad_(backward) for x in arrays)
    attend: Any = functools.partial(
        torch.nn.functional.scaled_dot_product_attention, q, k, v, is_causal=causal, scale=SOFTMAX_SCALE
    )
    if family == "Reformer":
        from reformer_pytorch import LSHAttention

        # It has one input for queries and keys, so the queries follow the keys, with values of zero.
        lsh = LSHAttention(bucket_size=sizes[1], n_hashes=sizes[0]).to(device)
        both, values = torch.cat([k, q], 2)[0] * SOFTMAX_SCALE * DIM**0.5, torch.cat([v, 0 * v], 2)[0]

        def attend() -> Any:
            return lsh(both, values)[0][:, q.shape[2] :]

    if family == "Performer":
        from performer_pytorch import FastAttention

        fast, gain = FastAttention(DIM, sizes[0]).to(device), (sizes[1] * DIM**0.5) ** 0.5  # features x scale
        attend = functools.partial(fast, gain * q, gain * k, v)

    def call() -> Any:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if flash else contextlib.nullcontext():
            out = attend()
        if backward:
            torch.autograd.grad(out, (q, k, v), v)
        if device == "cuda":
            torch.cuda.synchronize()
        return out

    return call
