"""What a user may choose about the modeller."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from simlens.runtime.settings import PathText, settings

Form = Literal["gradient", "curvature", "adaptive_gradient", "adaptive_curvature"]
Regularisation = Literal["best", Form]


@dataclass(frozen=True)
class Detail:
    """How finely an image is fitted."""

    ring: float
    """Pixels are binned until the Einstein radius is under so many."""
    cells: tuple[int, int, int]
    """The most of each: see `Cells.choose`."""
    nodes: int
    """The most that a source may have."""
    regularisation: Regularisation = "best"


@dataclass(frozen=True)
class Effort:
    rings: int
    """Einstein radii that are tried."""
    starts: int
    """For each."""
    finalists: int
    medium: Detail
    """Of the fits that choose between those."""
    fine: Detail


EFFORTS = {
    "quick": Effort(1, 10, 1, Detail(24, (220, 100, 70), 200), Detail(36, (320, 170, 150), 400)),
    "normal": Effort(3, 20, 2, Detail(30, (300, 150, 120), 300), Detail(52, (500, 280, 340), 700)),
    "thorough": Effort(4, 60, 4, Detail(40, (400, 220, 200), 450), Detail(70, (750, 450, 700), 1400)),
}


@settings
class ModelSettings:
    """The smooth model, and how hard the modeller works on it."""

    effort: Literal["quick", "normal", "thorough"] = "normal"
    """More effort tries more starts, and keeps more pixels apart."""
    multipoles: Annotated[float, Field(ge=0, le=0.1)] = 0.01
    """The amplitude of multipoles that every lens is allowed. Real lenses have them, and they would pass for subhaloes.
    The evidence may ask for more, unless this is 0, which keeps the lens elliptical."""
    regularisation: Regularisation = "best"
    """The source. `best` is splines of many sizes, whose prior the evidence adapts place by place. Any other is the
    Delaunay mesh of Vegetti et al., smoothed in that way."""
    source_pixels: Annotated[tuple[Annotated[int, Field(ge=30, le=4000)], ...], Field(min_length=1)] | None = None
    """The most splines or mesh points that a source may have. Of several, the evidence picks one. None leaves it
    to `effort`."""
    supersampling: Annotated[int, Field(ge=1, le=4)] | None = None
    """Rays along the side of a cell. None is 2, or 3 for pixels over 0.07″."""
    cosmology: PathText = "Planck15"
