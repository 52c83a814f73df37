import numpy as np
import pytest
from scipy.special import softmax

from attnlab.constructions import Affine, Builder

TABLE = np.random.default_rng(0).standard_normal((4, 3))
TOKENS = np.array([[0, 3, 1, 2, 2]])


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: 1 - x / 2,
        lambda x: np.array([1, 2, 3]) * x[::-1] + x.sum(),
        lambda x: (x - [1, 0, 2]) @ TABLE.T,
        lambda x: -x[[2, 0]] - x[1],
    ],
)
def test_vectors_combine_as_in_numpy(formula):
    builder = Builder(4, 5)
    model = builder.build(formula(builder.tokens("x", TABLE)))
    np.testing.assert_allclose(model(TOKENS)[0], [formula(TABLE[token]) for token in TOKENS[0]], atol=1e-5)


def test_heads_then_units_read_and_write_by_name():
    builder = Builder(4, 5, causal=False)
    x, index = builder.tokens("x", TABLE), builder.positions("index", np.arange(5))
    builder.layer()
    similar, mean = builder.attend(x, x, x[:2]), builder.attend(0, 0, [index, 1, x[0]])
    y = builder.write("y", similar + mean[:2] + 1)
    builder.write("y", builder.relu(y - 3) + builder.relu(-index + 2) - 7)
    model = builder.build(Affine.join(y, 5))

    rows = TABLE[TOKENS[0]]
    expected = softmax(rows @ rows.T, 1) @ rows[:, :2] + [3, 2]
    expected += np.maximum(expected - 3, 0) + np.maximum(2 - np.arange(5), 0)[:, None] - 7
    np.testing.assert_allclose(model.trace(TOKENS).read("y")[0], expected, atol=1e-5)
    np.testing.assert_allclose(model(TOKENS)[0], np.c_[expected, np.full(5, 5)], atol=1e-5)
    assert dict(model.directions) == {"x": slice(0, 3), "index": slice(3, 4), "y": slice(4, 6)}
    assert (model.config.heads, model.config.hidden, model.config.precision) == (2, 3, "highest")


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("no direction is named", lambda b, x: b["y"]),
        ("name of its own", lambda b, x: b.direction("x")),
        ("must have shape", lambda b, x: b.positions("p", np.ones(4))),
        ("do not fit", lambda b, x: x + x[:2]),
        ("not affine", lambda b, x: x * x),
        ("cannot multiply", lambda b, x: x @ np.eye(2)),
        ("one size", lambda b, x: b.attend(x, x[0], x)),
        ("only this layer's outputs", lambda b, x: b.write("y", x)),
        ("only this layer's outputs", lambda b, x: (units := b.relu(x), b.layer(), b.write("y", units))),
        ("only directions can be read", lambda b, x: b.relu(b.attend(x, x, x))),
        ("come before", lambda b, x: (b.relu(x), b.attend(x, x, x))),
        ("has size 3, not 1", lambda b, x: b.write("x", b.relu(x[0]))),
        ("no layer yet", lambda b, x: Builder(1, 1).relu(1)),
    ],
)
def test_refusals(message, call):
    builder = Builder(4, 5)
    x = builder.tokens("x", TABLE)
    builder.layer()
    with pytest.raises(ValueError, match=message):
        call(builder, x)
