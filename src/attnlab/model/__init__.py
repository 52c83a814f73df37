"""The one transformer, its configuration and parts, and saving."""

from attnlab.model.config import Config, Part
from attnlab.model.gpt2 import load_gpt2
from attnlab.model.positions import Digits, Learned, Rotary
from attnlab.model.saving import load, save
from attnlab.model.trace import Trace
from attnlab.model.transformer import Transformer

__all__ = ["Config", "Digits", "Learned", "Part", "Rotary", "Trace", "Transformer", "load", "load_gpt2", "save"]
