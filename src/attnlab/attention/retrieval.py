"""The retrieval job: a task that softmax and ANNA both do, so that their speeds can be compared."""

import dataclasses

import numpy as np
from jax.typing import ArrayLike

DIM, COSINE, RECALLED, TO_CENTRE = 64, 0.99, 0.7, 0.9
# At this scale softmax puts nearly all its weight on the neighbour.
SOFTMAX_SCALE = 30.0


@dataclasses.dataclass(frozen=True)
class Retrieval:
    """Random unit keys with Gaussian values. Each query lies near one key, by default at cosine 0.99."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    wanted: np.ndarray

    @classmethod
    def draw(cls, length: int, causal: bool, seed: int = 0, cosine: float = COSINE, clusters: int = 0) -> "Retrieval":
        """One head of one sequence, in float32. If `causal`, no query's key comes after it.

        With `clusters`, each key lies at a cosine of about 0.9 from one of that many centres.
        """
        rng = np.random.default_rng(seed)
        k, v, aside = (rng.standard_normal((length, DIM), np.float32) for _ in range(3))
        k = _unit(k)
        if clusters:
            centres = _unit(rng.standard_normal((clusters, DIM), np.float32))
            k = _unit(TO_CENTRE * rng.choice(centres, length) + (1 - TO_CENTRE**2) ** 0.5 * k)
        wanted = rng.integers(0, np.arange(length) + 1 if causal else length, length)
        aside -= (aside * k[wanted]).sum(-1, keepdims=True) * k[wanted]
        q = cosine * k[wanted] + (1 - cosine**2) ** 0.5 * _unit(aside)
        return cls(q[None, :, None], k[None, :, None], v[None, :, None], wanted)

    def recall(self, out: ArrayLike) -> float:
        """The share of outputs with a cosine above 0.7 to their key's value."""
        cosines = (_unit(np.asarray(out).reshape(-1, DIM)) * _unit(self.v[0, self.wanted, 0])).sum(-1)
        return float((cosines > RECALLED).mean())


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-30)
