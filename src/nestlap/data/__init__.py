"""Data frames in, clean arrays out."""

from nestlap.data.columns import numeric, tidy
from nestlap.data.encoder import Encoder
from nestlap.data.frames import as_frame
from nestlap.data.grammar import quoted
from nestlap.data.levels import Levels, canonical

__all__ = ["Encoder", "Levels", "as_frame", "canonical", "numeric", "quoted", "tidy"]
