from dataclasses import replace

import numpy as np
import pytest
from astropy.io import fits

from simlens import InputError, MockGenerator, load_instrument
from simlens.observing.instrument import nearest_preset
from tests.simlens.observing.test_psf_file import assert_is_gaussian, gaussian

OPTICS = "{diameter: 2.4, obscuration: 0.33, wavelength: 0.8, blur: 0.045}"
CAMERA = {"pixel_scale": 0.04, "size": 160, "exposure": 2400, "zero_point": 25.9, "sky": 22.2, "read_noise": 8}


def camera(folder, **keys):
    lines = [f"{key}: {value}\n" for key, value in (CAMERA | {"psf": OPTICS} | keys).items()]
    (folder / "camera.yaml").write_text("".join(lines))
    return load_instrument(folder / "camera.yaml")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pixel_scale": 40}, "pixel_scale: 40 .* arcsec"),
        ({"pixel_scale": "1.4e-5"}, "pixel_scale: .* arcsec"),
        ({"wavelength": 814}, "wavelength: 814 .* microns"),
        ({"zero_point": "2.3e10"}, "zero_point: "),
        ({"sky": 0.03}, "sky.*: 0.03 "),
        ({"sky": ""}, "sky has no value"),
        ({"exposure": "2400\nexposure: 100"}, "exposure is given twice"),
        ({"exposure": "02400"}, "exposure is 02400, which YAML reads as 1280"),
        ({"exposure": "1:10"}, "exposure is 1:10"),
        ({"read_noise": "no"}, "read_noise is no"),
        ({"size": "[064, 64]"}, "size is 064"),
        ({"psf": OPTICS.replace("0.8", "8.0e-7")}, "psf.wavelength: "),
        ({"psf": OPTICS.replace("2.4", "240")}, "psf.diameter: 240 .* metres"),
        ({"psf": OPTICS.replace("0.045", "45")}, "psf.blur: 45 "),
        ({"psf": OPTICS.replace("}", ", blur: 0}")}, "psf.blur is given twice"),
    ],
)
def test_a_slip_is_refused_by_its_key(tmp_path, keys, message):
    with pytest.raises(InputError, match=rf"camera\.yaml: {message}"):
        camera(tmp_path, **keys)


@pytest.mark.parametrize(
    "keys",
    [
        {"pixel_scale": 0.004, "psf": "{diameter: 39, obscuration: 0.28, wavelength: 2.2, blur: 0}", "sky": 15},
        {"pixel_scale": 0.4, "psf": "{diameter: 2.5, obscuration: 0, wavelength: 0.62, blur: 1.4}", "exposure": 54},
        {"pixel_scale": 0.11, "wavelength": 25.5, "sky": "null", "exposure": "2e6"},
    ],
)
def test_real_telescopes_pass(tmp_path, keys):
    assert camera(tmp_path, **keys).kernel.sum().item() == pytest.approx(1)


def test_a_psf_file_is_binned_and_centred(tmp_path):
    fits.writeto(tmp_path / "psf.fits", gaussian(64, 4, 0.5, -2.5), fits.Header({"PIXELSCL": 0.01}))
    assert_is_gaussian(camera(tmp_path, psf="psf.fits").kernel, 1, 1e-3)


def test_nearest_preset(hst):
    nearest = [nearest_preset(replace(hst, pixel_scale=scale)) for scale in (0.03, 0.07, 0.08, 0.2)]
    assert nearest == ["hst_acs", "hst_acs", "euclid_vis", "euclid_vis"]


WHOLE_FILE = "pixel_scale: 0.04\nsize: [40, 61]\nexposure: 1e3\nzero_point: 26\nsky: 22\nread_noise: 4\npsf: psf.fits\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_instrument(device, tmp_path, encoding):
    fits.writeto(tmp_path / "psf.fits", np.full((3, 3), 7, ">f4"))
    (tmp_path / "camera.yaml").write_text(WHOLE_FILE, encoding=encoding, newline="\r\n")
    observation = MockGenerator(instrument=tmp_path / "camera.yaml", device=device)(1).observation
    assert observation.image.shape == (1, 40, 61)
    np.testing.assert_allclose(observation.psf.cpu(), np.full((1, 3, 3), 1 / 9), rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (WHOLE_FILE + "exposur: 5\n", "exposur: no such key"),
        (WHOLE_FILE.replace("0.04", "0,04"), "pixel_scale"),
        (WHOLE_FILE.replace("sky: 22\n", ""), "sky"),
        (WHOLE_FILE.replace("40, 61", "40, 99999"), "size"),
        ("a: [", "YAML"),
        ("", "key: value"),
    ],
)
def test_a_faulty_instrument_names_the_cause(tmp_path, text, cause):
    (tmp_path / "camera.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_instrument(tmp_path / "camera.yaml")
