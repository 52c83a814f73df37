"""The one transformer, its configuration and parts, and saving."""

from attnlab.model.caching import Cache
from attnlab.model.config import Config, Part
from attnlab.model.gpt2 import load_gpt2
from attnlab.model.maps import plot_attention
from attnlab.model.patches import Patch
from attnlab.model.positions import Alibi, Digits, Ids, Learned, Rotary, Shares
from attnlab.model.readouts import Polynomial, Rational, ReluNetwork
from attnlab.model.saving import load, save
from attnlab.model.trace import Trace
from attnlab.model.transformer import Transformer

__all__ = [
    "Alibi",
    "Cache",
    "Config",
    "Digits",
    "Ids",
    "Learned",
    "Part",
    "Patch",
    "Polynomial",
    "Rational",
    "ReluNetwork",
    "Rotary",
    "Shares",
    "Trace",
    "Transformer",
    "load",
    "load_gpt2",
    "plot_attention",
    "save",
]
