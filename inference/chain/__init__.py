"""The whole chain, from lenses to a posterior and its report."""

from inference.chain.command import run

__all__ = ["run"]
