"""Training and calibrating a neural detector."""

from detector.neural.train.command import train

__all__ = ["train"]
