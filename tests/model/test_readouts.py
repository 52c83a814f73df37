import numpy as np
import pytest
from flax import nnx

from attnlab import Config, Transformer, load, save, tasks, training
from attnlab.model import Polynomial, Rational, ReluNetwork


def test_monomials_are_in_their_stored_order():
    x = np.array([2, 3, 5])
    assert Polynomial(3).monomials(x).tolist()[4:] == [4, 6, 10, 9, 15, 25, 8, 12, 20, 18, 30, 50, 27, 45, 75, 125]
    assert Polynomial(3, mixed=False).monomials(x).tolist() == [1, 2, 3, 5, 4, 9, 25, 8, 27, 125]
    assert (Polynomial(3).terms(3), Polynomial(3, mixed=False).terms(3)) == (20, 10)
    with pytest.raises(ValueError, match="mixed=False"):
        Polynomial(8).terms(64)


@pytest.mark.parametrize("readout", [Polynomial(2), Rational(2), ReluNetwork(16)])
def test_a_readout_is_trained_and_saved(readout, tmp_path):
    task, plain = tasks.Parity(2), {"residual": False, "norm": False, "mlp_width": 0, "positions": None}
    model = Transformer(Config.for_task(task, width=3, layers=1, heads=1, readout=readout, **plain), rngs=nnx.Rngs(0))
    records, strings = [], [[0, 0], [0, 1], [1, 0], [1, 1]]
    trained = training.train(model, task, steps=200, eval_every=0, callback=records.append)
    assert records[-1]["loss"] < records[0]["loss"]
    assert all((x != model.weights()[name]).any() for name, x in trained.weights().items() if "readout" in name)
    save(trained, tmp_path)
    np.testing.assert_array_equal(load(tmp_path)(strings), trained(strings))
