import numpy as np
import pytest
from astropy.coordinates import SkyCoord

from tests.simlens.lens_table.test_lens_table import GOOD, STEP, save, table

EQUATORIAL = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRPIX1": 31, "CRPIX2": 20.5, "CRVAL1": 150, "CRVAL2": 40}
NORTH_UP = {"CDELT1": -STEP, "CDELT2": STEP}
EAST_LEFT = np.diag([-1, 1])


def turned(degrees):
    """Equation 189 of Calabretta & Greisen (2002), for a negative CDELT1."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[-cos, -sin], [-sin, cos]])


def row_with(folder, header):
    save(folder / "a.fits", header)
    return table(folder, GOOD)[0]


@pytest.mark.parametrize(
    ("header", "axes"),
    [
        (NORTH_UP, EAST_LEFT),
        (NORTH_UP | {"CROTA2": 120}, turned(120)),
        ({"CD1_1": 0.6 * STEP, "CD2_2": 0.6 * STEP, "PC1_1": -STEP, "PC2_2": STEP}, EAST_LEFT),
        (NORTH_UP | {"CTYPE1": "DEC--TAN", "CTYPE2": "RA---TAN", "CRVAL1": 40}, [[0, 1], [-1, 0]]),
        (NORTH_UP | {"CPDIS1": "Lookup", "D2IMDIS1": "Lookup", "D2IMEXT": "a", "DP1": "EXTVER: 1"}, EAST_LEFT),
        (NORTH_UP | {"A_ORDER": 2, "B_ORDER": 2, "A_0_2": 0.1, "B_2_0": 0.1}, EAST_LEFT),
        (NORTH_UP | {"CTYPE3": "FREQ", "CRVAL3": 1e9, "DATE-OBS": "01/02/98"}, EAST_LEFT),
    ],
)
def test_scale_and_orientation(tmp_path, header, axes):
    row = row_with(tmp_path, EQUATORIAL | header)
    assert row.load().pixel_scale.item() == pytest.approx(0.05)
    np.testing.assert_allclose(row.sky_axes, axes, atol=1e-5)
    assert row.wcs.pixel_to_world(30, 19.5).ra.deg == pytest.approx(40 if "CRVAL1" in header else 150)


def test_galactic_axes_are_turned_to_the_equator(tmp_path):
    row = row_with(tmp_path, EQUATORIAL | NORTH_UP | {"CTYPE1": "GLON-TAN", "CTYPE2": "GLAT-TAN"})
    lens, pole = SkyCoord([150, 0], [40, 90], unit="deg", frame="galactic").icrs
    np.testing.assert_allclose(row.sky_axes, turned(-lens.position_angle(pole).deg), atol=1e-5)


def test_a_scale_alone_is_no_place_on_the_sky(tmp_path):
    row = row_with(tmp_path, NORTH_UP | {"CROTA2": 30})
    assert row.wcs is None
    np.testing.assert_allclose(row.sky_axes, turned(30), atol=1e-5)


@pytest.mark.parametrize("header", [{}, EQUATORIAL | NORTH_UP | {"CUNIT1": "kg"}, {"CDELT1": 0, "CDELT2": 0}])
def test_a_missing_or_broken_wcs_is_none(tmp_path, header):
    row = row_with(tmp_path, header)
    assert row.wcs is row.sky_axes is None
    (tmp_path / "a.fits").unlink()
    assert row.wcs is row.sky_axes is None
