"""Pickles from version 0.1.0 look for these classes here."""

from .._formats.checkpoint.model import Checkpoint, GroupRecord

__all__ = ["Checkpoint", "GroupRecord"]
