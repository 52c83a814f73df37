import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from attnlab import load, mpc, save, tasks
from attnlab.attention import Anna, ExactMatch, Softmax

RNG = np.random.default_rng(0)


@dataclasses.dataclass(frozen=True)
class Mail:
    """Each machine sends its signed number to the address that is its input, and a 7 to the next machine."""

    machines: int = 20
    vocab: int = 22
    messages: int = 4
    memory: int = 8
    factor: int = -50_000

    def steps(self):
        def send(me, token):
            return jnp.stack([token - 1, (me + 1) % self.machines]), jnp.stack([me * self.factor, 7])

        return [mpc.Round(send, lambda me, memory, inbox: (inbox.words, inbox.filled))]


def test_many_senders_arrive_in_order_and_every_fault_is_reported():
    good = np.zeros(20, int)
    good[[3, 9, 19]], good[4] = 6, 1
    outputs = mpc.interpret(Mail(), good)
    assert outputs.outputs[0][5].tolist() == [-150_000, -450_000, -950_000, 7]
    assert (outputs.rounds, outputs.fan_in, outputs.load) == (1, 4, 8)
    over, flood, lost = (np.where(np.arange(20) == 0, 6, good), np.full(20, 6), np.where(good == 1, 21, good))
    for inputs, message in ((over, "round 1, machine 5 receives 5"), (flood, "receives 21"), (lost, "4 sends to 20")):
        with pytest.raises(ValueError, match=message):
            mpc.interpret(Mail(), inputs)
    for kernel in (ExactMatch(), Anna(1, 128)):
        trace = mpc.to_transformer(Mail(), kernel).trace(np.stack([good, over, flood, lost]), maps=False)
        np.testing.assert_array_equal(trace.logits[0], np.hstack(outputs.outputs))
        assert np.isnan(trace.logits[1:]).all()
        assert np.argwhere(trace.read("fault")[:2, :, 0]).tolist() == [[1, 5]]
        assert trace.read("fault")[1, 5] == 1


def test_words_past_their_bits_and_false_collisions_are_faults():
    inputs = np.zeros((1, 20), int)
    with pytest.raises(ValueError, match="machine 11 has the word 2200000"):
        mpc.interpret(Mail(factor=200_000), inputs[0])
    assert np.isnan(mpc.to_transformer(Mail(factor=200_000))(inputs)).all()
    assert np.isnan(mpc.to_transformer(Mail(factor=1), Anna(1, 6))(inputs)).all()


@dataclasses.dataclass(frozen=True)
class Twice(Mail):
    """A sound round with unsigned addresses, and then one in which the input is the address."""

    def steps(self):
        sound = mpc.Round(lambda me, x: (me.astype(jnp.uint32)[None], x[None]), lambda me, x, inbox: x)
        return [sound, mpc.Round(lambda me, x: (x[None], x[None]), sound.receive)]


@dataclasses.dataclass(frozen=True)
class Branching(Mail):
    def steps(self):
        return [lambda me, x: x if me else 0]


def test_a_fault_has_the_same_round_in_both():
    inputs = np.arange(1, 21)
    with pytest.raises(ValueError, match="round 2, machine 19 sends to 20"):
        mpc.interpret(Twice(), inputs)
    assert mpc.to_transformer(Twice()).trace(inputs[None], maps=False).read("fault").ravel().tolist() == [0] * 19 + [2]


def least_in_component(matrix):
    labels = connected_components(matrix)[1]
    return np.repeat([np.flatnonzero(labels == label)[0] for label in labels], len(matrix))


def graphs(count):
    for edges in (0, count // 2, count, count**2):
        matrix = np.zeros((count, count), int)
        matrix[*RNG.integers(0, count, (2, edges))] = 1
        yield matrix | matrix.T
    path = np.eye(count, k=1, dtype=int) + np.eye(count, k=-1, dtype=int)
    yield from (path, path[order := RNG.permutation(count)][:, order])


STRINGS = np.vstack([RNG.integers(0, 5, (3, 23)), np.zeros((1, 23), int)])
CASES = [
    (mpc.PrefixSums(23, 5, levels=3), STRINGS, STRINGS.cumsum(1)),
    (mpc.PrefixSums(1, 5), STRINGS[:, :1], STRINGS[:, :1]),
    (mpc.Sort(23, 5, levels=3), STRINGS, np.sort(STRINGS)),
    (mpc.Hops(23, 5, hops=5, levels=2), STRINGS, None),
    (mpc.Components(11), np.triu(matrices := list(graphs(11))).reshape(6, -1), list(map(least_in_component, matrices))),
]


@pytest.mark.parametrize(("protocol", "inputs", "answers"), CASES, ids=[str(case[0]) for case in CASES])
def test_interpreter_and_model_give_the_answer(protocol, inputs, answers):
    answers = tasks.khop_labels(inputs, 5) if answers is None else answers
    execution, model = mpc.interpret(protocol, inputs[-1]), mpc.to_transformer(protocol)
    np.testing.assert_array_equal(execution.outputs, answers[-1])
    np.testing.assert_array_equal(model(inputs)[..., 0], answers)
    assert model.config.layers == 2 * execution.rounds + 2


def test_all_communication_is_attention_and_the_model_is_saved(tmp_path):
    save(mpc.to_transformer(CASES[0][0]), tmp_path)
    model = load(tmp_path)
    np.testing.assert_array_equal(model(STRINGS)[..., 0], STRINGS.cumsum(1))
    deaf = model.with_weights({name: 0 * x for name, x in model.weights().items() if "output" in name})
    np.testing.assert_array_equal(deaf.trace(STRINGS, maps=False).read("memory")[..., 0], STRINGS)
    with pytest.raises(ValueError, match="each of 23 machines"):
        model(STRINGS[:, :9])


@pytest.mark.parametrize(("causal", "hashes"), [(False, 3), (True, 128)])
def test_an_anna_layer_as_a_protocol(causal, hashes):
    q, k = RNG.standard_normal((5, 2, 4), np.float32)[RNG.integers(0, 5, (2, 21))]
    v, mask = RNG.standard_normal((21, 2, 3), np.float32), RNG.random(21) < 0.8
    layer = mpc.AnnaLayer(Anna(3, hashes, seed=2), 21, 2, 4, 3, causal, levels=2 + causal * 4)
    outputs = mpc.interpret(layer, layer.inputs(q, k, v, mask)).outputs[1::2]
    np.testing.assert_allclose(outputs, layer.kernel(q[None], k[None], v[None], causal, mask[None])[0], atol=1e-5)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("holds 8 words", lambda: mpc.interpret(Mail(memory=7), np.zeros(20, int))),
        ("round 1, a machine sends 2 messages", lambda: mpc.to_transformer(Mail(messages=1))),
        ("each of 20 machines", lambda: mpc.interpret(Mail(), [0, 1])),
        ("from 0 to 21", lambda: mpc.interpret(Mail(), np.full(20, 2**32))),
        ("is a float", lambda: mpc.to_transformer(Mail(factor=0.5))),
        ("bits of precision", lambda: mpc.to_transformer(mpc.PrefixSums(4096, 4096))),
        ("ExactMatch", lambda: mpc.to_transformer(Mail(), Softmax())),
        ("jnp.where", lambda: mpc.interpret(Branching(), np.zeros(20, int))),
        ("jnp.where", lambda: mpc.to_transformer(Branching())),
        ("GiB", lambda: mpc.interpret(mpc.Sort(4096, 4096, levels=1), np.zeros(4096, int))),
        ("pass Anna to", lambda: mpc.to_transformer(Mail()).with_attention(Anna())),
        ("frozen dataclass", lambda: mpc.to_transformer(Mail(factor=[1]))),
        ("an instance", lambda: mpc.to_transformer(Mail)),
        ("GiB", lambda: mpc.to_transformer(mpc.Sort(4096, 4096, levels=2))),
    ],
)
def test_refusals(message, call):
    with pytest.raises(ValueError, match=message):
        call()
