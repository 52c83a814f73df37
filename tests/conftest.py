import importlib.metadata
import os
import sys

import jaxtyping
import pytest
from hypothesis import settings

# The tests spend their time compiling. Set XLA_FLAGS, even to nothing, to test optimised code.
FLAGS = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # later ones abort at this flag
    FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", FLAGS)
# Shapes in the annotations are enforced in the inner modules. The outer ones must raise their own errors.
jaxtyping.install_import_hook(
    [f"attnlab.attention.{name}" for name in ("buckets", "codes", "numbering")] + ["attnlab.model.layer"],
    "beartype.beartype",
)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture
def x64():
    import jax

    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """A command adds the folder of a user's file to the path, and the next test's file may have the same name."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
