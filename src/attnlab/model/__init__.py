"""The one transformer, its configuration and parts, and saving."""

from attnlab.model.config import Config, Part
from attnlab.model.gpt2 import load_gpt2
from attnlab.model.positions import Digits, Learned, Rotary, Shares
from attnlab.model.readouts import Polynomial, Rational, ReluNetwork
from attnlab.model.saving import load, save
from attnlab.model.trace import Trace
from attnlab.model.transformer import Transformer

__all__ = [
    "Config",
    "Digits",
    "Learned",
    "Part",
    "Polynomial",
    "Rational",
    "ReluNetwork",
    "Rotary",
    "Shares",
    "Trace",
    "Transformer",
    "load",
    "load_gpt2",
    "save",
]
