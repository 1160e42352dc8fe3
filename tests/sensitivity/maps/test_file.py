import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from hypothesis import given
from hypothesis import strategies as st

from sensitivity.maps.file import read_maps, save_maps
from sensitivity.maps.map import SensitivityMap
from simlens import InputError
from tests.sensitivity.oracles import true_map


def test_maps_survive_their_file(sample, tmp_path):
    maps = [true_map(sample, lens) for lens in range(2)]
    save_maps(tmp_path / "maps.fits", maps)
    for stored, one in zip(read_maps(tmp_path / "maps.fits"), maps, strict=True):
        np.testing.assert_allclose(stored.log_mass, one.log_mass, rtol=1e-6)
        assert (stored.name, stored.host_mass) == (one.name, pytest.approx(one.host_mass))
        assert stored.header == pytest.approx(one.header)
    assert fits.getheader(tmp_path / "maps.fits", maps[1].name)["PIXSCALE"] == 0.1


@pytest.mark.parametrize(
    ("value", "header", "cause"),
    [
        (9.0, {"MASS2TE": None}, "MASS2TE"),
        (1e9, {}, "log10"),
        (0.0, {}, "log10"),
        (9.0, {"FORMATV": 99}, "format 99"),
        (9.0, {"FPRATE": "low"}, "FPRATE"),
    ],
)
def test_faulty_maps_are_refused(tmp_path, value, header, cause):
    fits.writeto(
        tmp_path / "maps.fits",
        np.full((3, 3), value),
        fits.Header({"PIXSCALE": 0.05, "THETA_E": 1, "MASS2TE": 1e12} | header),
    )
    with pytest.raises(InputError, match=cause):
        list(read_maps(tmp_path / "maps.fits"))


@given(
    name=st.text(st.characters(exclude_categories=["Cs"]), min_size=1, max_size=90)
    | st.sampled_from(["a' / b", " a&", "%41 "])
)
def test_any_name_and_band_survive_the_file(tmp_path, name):
    save_maps(tmp_path / "maps.fits", [SensitivityMap(name, np.full((2, 2), 9.0), 0.05, 1, 1e12, {"BAND": name})])
    (stored,) = read_maps(tmp_path / "maps.fits")
    assert stored.name == stored.header["BAND"] == name


def test_a_mocks_map_has_a_unit_and_lies_on_its_exported_cutout(sample, tmp_path):
    save_maps(tmp_path / "maps.fits", [one := true_map(sample, 0)])
    header, middle, host = fits.getheader(tmp_path / "maps.fits", 1), len(one.log_mass) // 2, sample.host(0)
    place = WCS(header).pixel_to_world(middle + 10, middle)
    assert (place.ra.wrap_at("180d").arcsec, place.dec.arcsec) == pytest.approx((-host.x - 1, host.y), abs=1e-5)
    assert header["BUNIT"] == "dex(solMass)"
    assert next(read_maps(tmp_path / "maps.fits")).wcs == pytest.approx(one.wcs)
