"""stored/gpt2 is a random GPT-2 that Hugging Face's transformers saved, with the logits that it gave."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from attnlab import load_gpt2

STORED = Path(__file__).parent / "stored/gpt2"
LOGITS = json.loads((STORED / "logits.json").read_text())


def rewritten(folder, prefix="transformer.", drop=(), **settings):
    tensors = {name.replace("transformer.", prefix): x for name, x in load_file(STORED / "model.safetensors").items()}
    save_file({name: x for name, x in tensors.items() if name not in drop}, folder / "model.safetensors")
    config = json.loads((STORED / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    return folder


@pytest.mark.parametrize("prefix", ["transformer.", "", "module._orig_mod.transformer."])
@pytest.mark.parametrize("head", ["tied", "untied"])
def test_logits_match(tmp_path, prefix, head):
    tied = {"drop": ["lm_head.weight"], "tie_word_embeddings": True} if head == "tied" else {}
    np.testing.assert_allclose(
        load_gpt2(rewritten(tmp_path, prefix, **tied))(LOGITS["tokens"]), LOGITS[head], atol=1e-4
    )


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("lacks 'lm_head.weight'", {"drop": ["lm_head.weight"]}),
        ("lacks 'h.1.mlp.c_fc.bias'", {"drop": ["transformer.h.1.mlp.c_fc.bias"]}),
        ("not those of 1 layers", {"n_layer": 1}),
        ("not that of a plain GPT-2", {"model_type": "llama"}),
    ],
)
def test_refusals(tmp_path, message, change):
    with pytest.raises(ValueError, match=message):
        load_gpt2(rewritten(tmp_path, **change))


def test_a_missing_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(ValueError, match="neither a folder nor"):
        load_gpt2(tmp_path / "absent")
