"""Lenses in whole archive frames, and what a row says beyond its pixels."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from astropy.io import fits

import simlens as sl
from detector.imaging.result import ImageAnalysis
from detector.prepare.cutouts import load_row
from simlens.runtime.errors import InputError
from tests.simlens.lens_table.test_lens_table import GOOD, IMAGE, PSF, SIGMA, STEP, save, table

TAN = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 150, "CRVAL2": 2, "CDELT1": -STEP, "CDELT2": STEP}


def in_frame(plane, shape, left, top):
    frame = np.zeros(shape, np.float32)
    frame[top : top + plane.shape[0], left : left + plane.shape[1]] = plane
    return frame


def test_a_lens_is_cut_from_a_whole_frame_in_little_memory(tmp_path):
    shape = 2100, 4096
    save(tmp_path / "a.fits", TAN, SCI=in_frame(IMAGE, shape, 3000, 700), ERR=in_frame(SIGMA, shape, 3000, 700))
    places = {"lens_x_pixel": 3030.2, "lens_y_pixel": 719.9, "image_pixels": "(3010 720) (3050 725)"}
    row, unplaced, blank, far = table(
        tmp_path,
        GOOD | places,
        GOOD | {"name": "b"},
        GOOD | {"name": "c", "lens_x_pixel": 50, "lens_y_pixel": 50},
        GOOD | places | {"name": "d", "satellite_x_pixel": 30, "satellite_y_pixel": 20},
    )
    row.read()
    tracemalloc.start()
    image = row.read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * 4 * np.prod(shape)
    (left, top), (observation, hints) = image.corner, load_row(row)
    assert observation.image.shape[1] == observation.image.shape[2] == 2 * (3030 - left) + 1
    np.testing.assert_array_equal(observation.image[0, 700 - top :, 3000 - left :][:40, :61], IMAGE)
    assert (~observation.mask).sum() == IMAGE.size
    np.testing.assert_allclose([hints.centre, *hints.images], [(0.2, -0.1), (-20, 0), (20, 5)], atol=1e-9)
    np.testing.assert_allclose(hints.sky_axes, [[-1, 0], [0, 1]], atol=1e-4)
    for faulty, message in (unplaced, "Give lens_x_pixel"), (blank, "no pixel near lens_x_pixel"), (far, "too far"):
        with pytest.raises(InputError, match=message):
            faulty.load()


@pytest.mark.parametrize("form", ["plain", "gzip", "tiles", "int16", "degenerate axes"])
def test_beyond_the_edge_of_a_frame_is_masked(tmp_path, form):
    image, noise = (in_frame(plane, (500, 600), 539, 0) for plane in (IMAGE, SIGMA))
    unit = fits.ImageHDU(image[None] if form == "degenerate axes" else image, name="SCI")
    if form == "tiles":
        unit = fits.CompImageHDU(image, name="SCI", compression_type="GZIP_1", quantize_level=0)
    elif form == "int16":
        unit.scale("int16", bscale=1 / 64, bzero=2)
    name = "a.fits.gz" if form == "gzip" else "a.fits"
    units = [fits.PrimaryHDU(), unit, fits.ImageHDU(noise, name="ERR"), fits.ImageHDU(PSF, name="PSF")]
    fits.HDUList(units).writeto(tmp_path / name)
    (row,) = table(tmp_path, GOOD | {"file": name, "pixel_scale": 0.05, "lens_x_pixel": 570, "lens_y_pixel": 20})
    found = row.read()
    assert found.corner == (410, -140) and found.observation.image.shape == (1, 321, 321)
    np.testing.assert_array_equal(found.observation.image[~found.observation.mask], IMAGE.ravel())
    assert not found.observation.mask[0, 140:180, 129:190].any()


def test_a_small_cutout_is_left_alone_unless_its_lens_is_off_centre(tmp_path):
    save(tmp_path / "a.fits")
    near, off, outside = table(
        tmp_path, *(GOOD | {"name": f"at {x}", "lens_x_pixel": x, "lens_y_pixel": 20} for x in (35, 10, 61))
    )
    assert near.read().corner == (0, 0) and near.load().image.shape == (1, 40, 61)
    assert off.read().corner == (-40, 0) and load_row(off)[1].centre == (0, 0)
    with pytest.raises(InputError, match=r"row 4: the pixel \(61, 20\) is outside the image"):
        outside.load()


def test_detectors_report_pixels_of_the_file(tmp_path, monkeypatch):
    class Brightest(sl.Detector):
        threshold, false_positive_rate, fingerprint = 0, 0, "brightest"

        def __call__(self, observation):
            y, x = np.unravel_index([int(observation.image.argmax())], observation.image.shape[1:])
            return sl.Detections(np.ones(1), np.ones(1, bool), np.array(["ok"]), x, y)

    image, noise = (in_frame(plane, (500, 600), 400, 100) for plane in (IMAGE, SIGMA))
    image[125, 440] = 1
    save(tmp_path / "a.fits", TAN, SCI=image, ERR=noise)
    rows = table(tmp_path, GOOD | {"lens_x_pixel": 430, "lens_y_pixel": 120, "lens_light": "subtracted"})
    (verdict,) = sl.find_subhaloes(rows, Brightest())
    assert (verdict.x_pixel, verdict.y_pixel) == (440, 125)

    def analysed(self, observation, hints):
        return ImageAnalysis("ok", np.array(observation.image.shape[1:]), SimpleNamespace(pixel_scale=0.05))

    monkeypatch.setattr(sl.ImagingDetector, "analyse", analysed)
    np.testing.assert_allclose(sl.ImagingDetector().analyse_row(rows[0]).pixel(np.array([0.5, 0.25])), [440, 125])


def test_redshifts_are_required_unless_a_caller_can_do_without(tmp_path):
    save(tmp_path / "a.fits")
    (path := tmp_path / "t.csv").write_text("name,file\na,a.fits\n")
    with pytest.raises(InputError, match="no column z_lens, z_source"):
        sl.read_lens_table(path)
    (row,) = sl.read_lens_table(path, require_redshifts=False)
    assert row.read(require_redshifts=False).observation.z_lens.isnan()
    with pytest.raises(InputError, match="no column z_lens"):
        row.load()
    path.write_text("name,file,zl,zs\na,a.fits,0.25,\nb,a.fits,0.25,1.5\nc,a.fits,2,1\n")
    for required in (True, False):
        half, both, wrong = sl.read_lens_table(path, required)
        known = half.read(require_redshifts=False).observation
        assert known.z_lens == 0.25 and known.z_source.isnan() and both.load().z_source == 1.5
        with pytest.raises(InputError, match="must exceed z_lens"):
            wrong.read(require_redshifts=False)


@pytest.mark.parametrize(
    "cell", ["(4 5.5) (30 6)", "(4, 5.5), (30, 6)", "(4,5.5)(30,6)", "(4 5,5); (30 6)", "[[4, 5.5], [30, 6]]"]
)
def test_positions_of_images(tmp_path, cell):
    given, empty = table(tmp_path, GOOD | {"image_pixels": cell}, GOOD | {"image_pixels": "n/a"})
    assert given.image_pixels == ((4, 5.5), (30, 6)) and empty.image_pixels is None


@pytest.mark.parametrize("cell", ["(4 5)", "4 5 30 6", "45", "(4 5) (4 5)", "(4 5 6) (1 2)", "(4 5) (3 6) 7 8"])
def test_positions_that_cannot_be_read(tmp_path, cell):
    with pytest.raises(InputError, match=r"row 2: image_pixels is .* two or more"):
        table(tmp_path, GOOD | {"image_pixels": cell})[0].load()


F814W = {"PHOTFLAM": 7.0331885e-20, "PHOTPLAM": 8044.99}


@pytest.mark.parametrize(
    ("header", "primary", "cells", "expected"),
    [
        ({"BUNIT": "ELECTRONS/S"} | F814W, {"EXPTIME": 100}, {}, 25.947),
        ({"BUNIT": "ELECTRONS"}, {"EXPTIME": 100} | F814W, {}, 30.947),
        ({"BUNIT": "ELECTRONS"} | F814W, {}, {}, None),
        ({"BUNIT": "MJy/sr"}, {}, {"pixel_scale": 0.03}, 28.0865),
        ({"BUNIT": "10.0*nanoJansky"} | F814W, {}, {}, 28.9),
        ({"MAGZERO": 24.6}, {}, {}, 24.6),
        ({"MAGZERO": 24.6}, {}, {"zero_point": 0}, 0),
        ({"BUNIT": "electron/s", "PHOTFLAM": "unknown"}, {}, {}, None),
    ],
)
def test_zero_points(tmp_path, header, primary, cells, expected):
    save(tmp_path / "a.fits", TAN | header)
    for keyword, value in primary.items():
        fits.setval(tmp_path / "a.fits", keyword, value=value)
    assert table(tmp_path, GOOD | cells)[0].read().zero_point == pytest.approx(expected, abs=1e-3)


def test_euclids_zero_point(real_data):
    assert sl.read_lens_table(real_data / "euclid_q1/lenses.csv")[0].read().zero_point == 24.6
