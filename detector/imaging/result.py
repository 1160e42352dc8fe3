"""All that gravitational imaging found in one image."""

import math
from dataclasses import dataclass, field

import numpy as np

from detector.detections import OK
from detector.fit.mass import STRENGTH
from detector.imaging.mass import deprojected
from detector.imaging.models import FittedLens, SmoothModel
from detector.imaging.scan import Scan
from detector.imaging.verdict import Candidate
from simlens.lensing.grid import to_pixel

SHORTFALL = 0.3
"""Dex from the linear limit to the mass that blind refits detect half the time: see docs/validation.md."""


@dataclass(frozen=True)
class ImageAnalysis:
    """A part is None if the analysis stopped before it, and `status` then says why."""

    status: str
    shape: np.ndarray
    """The image's height and width."""
    smooth: SmoothModel | None = None
    pseudo_jaffe_scan: Scan | None = None
    nfw_scan: Scan | None = None
    candidate: Candidate | None = None
    name: str = ""
    band: str = ""
    identity: str = ""
    fingerprint: str = ""
    wcs: str = ""
    """The image's, as a FITS header."""
    sky_axes: np.ndarray | None = None
    """The rotation from x and y to east and north."""
    stellar_mass: float = math.nan
    """M☉, of the lens galaxy."""
    r_eff_kpc: float = math.nan
    corner: np.ndarray = field(default_factory=lambda: np.zeros(2, int))
    """The x and y of the image's first pixel in the user's file, from which it may have been cut."""

    @property
    def title(self) -> str:
        return f"{self.name} {self.band}".strip()

    @property
    def detected(self) -> bool:
        return self.status == OK and self.candidate is not None and not self.candidate.failed_criteria

    @property
    def lens(self) -> FittedLens:
        """The lens to quote: the smooth model's, unless that has been bent to imitate a subhalo."""
        assert self.smooth is not None
        return self.candidate.host if self.candidate and self.candidate.is_bent else self.smooth.lens

    def pixel(self, position: np.ndarray) -> np.ndarray:
        """0-based x and y in the user's file, of a `position` in arcsec from the middle of the image."""
        assert self.smooth is not None
        return self.corner + to_pixel(position, self.shape[::-1], self.smooth.pixel_scale)  # type: ignore[arg-type]

    def scan(self, profile: str) -> Scan:
        scan = self.nfw_scan if profile == "nfw" else self.pseudo_jaffe_scan
        assert scan is not None
        return scan

    def lightest(self, profile: str) -> np.ndarray:
        """A picture of the lightest log mass that would be detected half the time; NaN outside the searched region."""
        assert self.smooth is not None
        return np.where(self.smooth.region, self.scan(profile).lightest(self.smooth.pixel_scale) + SHORTFALL, np.nan)

    def limits(self, profile: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """`lightest` at these places, in arcsec from the middle of the image."""
        if self.status != OK or self.smooth is None:
            return np.full(x.shape, np.nan)
        up, across = np.array(self.smooth.region.shape) * self.smooth.pixel_scale / 2
        return np.where(
            (abs(x) < across) & (abs(y) < up), self.lightest(profile)[self.smooth.nearest_pixels(x, y)], np.nan
        )

    def cells(self) -> dict[str, object]:
        """Its row of `imaging.csv`, which docs/formats.md describes."""
        row: dict[str, object] = {key: getattr(self, key) for key in ("name", "band", "status", "detected")}
        if (smooth := self.smooth) is not None:
            row |= {key: value for part in (self.lens, smooth) for key, value in vars(part).items() if key in COLUMNS}
            row["lens_x_pixel"], row["lens_y_pixel"] = self.pixel(self.lens.centre)
        if (candidate := self.candidate) is not None:
            best, distance = candidate.best, float(np.hypot(*candidate.best.offset))
            row |= {key: value for key, value in vars(candidate).items() if key in COLUMNS}
            for suffix, halo in (("", best), ("_pseudo_jaffe", candidate.pseudo_jaffe), ("_nfw", candidate.nfw)):
                row[f"delta_log_evidence{suffix}"] = halo.delta_log_evidence
                row[f"log_subhalo_mass{suffix}"] = halo.log_mass
                row[f"log_subhalo_mass{suffix}_error"] = halo.log_mass_error
            row["profile"], row["distance"] = best.profile, distance
            row["x_pixel"], row["y_pixel"] = self.pixel(best.position)
            if best.profile == "pseudo_jaffe":
                factors = deprojected(distance, np.array([0.16, 0.84]))
                row["log_deprojected_mass_16"], row["log_deprojected_mass_84"] = best.log_mass + np.log10(factors)
            if self.sky_axes is not None:
                row["east"], row["north"] = self.sky_axes @ best.offset
            if (sampled := candidate.sampled) is not None:
                row["nested_delta_log_evidence"], row["nested_error"] = sampled.delta_log_evidence, sampled.error
                row["nested_mesh_laplace"], row["nested_log_mass"] = sampled.laplace, sampled.halo[0, STRENGTH]
        rounded = {key: round(value, 4) if isinstance(value, float) else value for key, value in row.items()}
        return rounded | {"fingerprint": self.fingerprint, "identity": self.identity}


COLUMNS = (
    *("name", "band", "status", "einstein_radius", "axis_ratio", "slope", "delta_log_evidence", "detected", "profile"),
    *("log_subhalo_mass", "x_pixel", "y_pixel", "distance", "east", "north", "near_neighbour", "failed_criteria"),
    *("log_subhalo_mass_error", "log_deprojected_mass_16", "log_deprojected_mass_84"),
    *("delta_log_evidence_pseudo_jaffe", "log_subhalo_mass_pseudo_jaffe", "log_subhalo_mass_pseudo_jaffe_error"),
    *("delta_log_evidence_nfw", "log_subhalo_mass_nfw", "log_subhalo_mass_nfw_error"),
    *("delta_log_evidence_multipoles", "delta_log_evidence_free", "correction_sigma"),
    *("nested_delta_log_evidence", "nested_error", "nested_mesh_laplace", "nested_log_mass"),
    *("position_angle", "shear_1", "shear_2", "lens_x_pixel", "lens_y_pixel"),
    *("log_satellite_mass", "source_pixels", "regularisation", "chi_squared_per_cell", "fingerprint", "identity"),
)
