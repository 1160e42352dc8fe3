"""Seeds, and the independent streams of random numbers under one seed."""

from enum import IntEnum
from typing import Annotated

from pydantic import Field

Seed = Annotated[int, Field(ge=0, lt=2**32)]


class Stream(IntEnum):
    """Independent uses of random numbers under one seed."""

    LENS = 1
    SUBHALOES = 2
    NOISE = 3
    MAP = 4
    TRIAL = 5
    SURVEY = 6
    CHAIN = 7
    NEIGHBOUR = 8
    LADDER = 9
