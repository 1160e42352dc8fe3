from dataclasses import replace

import numpy as np
import pytest
import torch
from astropy.io import fits

import simlens as sl
from simlens.observing.psf import telescope_psf

BANDS = "F115W", "F150W", "F277W", "F444W"


@pytest.mark.parametrize("name", ["roman_wfi", "hst_wfc3_uvis", "hst_wfc3_ir", *(f"jwst_{b.lower()}" for b in BANDS)])
def test_a_preset_makes_mocks_that_a_catalogue_renders_again(name, tmp_path):
    mocks = sl.MockGenerator(instrument=name, device="cpu", log_m_cutoff=8)(1)
    mocks.save(tmp_path / "mocks.h5")
    again = sl.Mocks.load(tmp_path / "mocks.h5")
    clean = again.renderer("cpu").image(again.scene)
    torch.testing.assert_close(clean, sl.Renderer(sl.load_instrument(name), "cpu").image(mocks.scene))
    assert float(((mocks.observation.image - clean) / mocks.observation.noise).std()) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("band", BANDS)
def test_jwsts_presets_are_like_the_real_ring(real_data, band):
    camera, folder = sl.load_instrument(f"jwst_{band.lower()}"), real_data / "jwst_ring" / band
    core, sky = fits.getdata(folder / "psf.fits")[5:-5, 5:-5], fits.getdata(folder / "data.fits")[:40, :40]
    assert float(camera.kernel.max()) == pytest.approx(core.max() / core.sum(), rel=0.2)
    assert camera.background_variance**0.5 == pytest.approx(sky.std(), rel=0.2)


@pytest.mark.parametrize("from_file", [False, True])
def test_an_undersampled_psf_shows_where_in_its_pixel_a_star_lies(scene, tmp_path, device, from_file):
    camera = replace(sl.load_instrument("roman_wfi"), size=21)
    optics, fine = camera.psf, 12
    pattern = telescope_psf(0.11 / fine, optics.diameter, optics.obscuration, optics.wavelength, optics.blur, 21 * fine)
    if from_file:
        fits.writeto(tmp_path / "psf.fits", pattern, fits.Header({"OVERSAMP": fine}))
        camera = replace(camera, psf=str(tmp_path / "psf.fits"))
    shift = 5
    expected = np.roll(pattern, shift, 1).reshape(21, fine, 21, fine).sum((1, 3)) / pattern.sum()
    stamp = torch.zeros_like(scene.source.stamp)
    stamp[:, *[slice(stamp.shape[1] // 2 - 1, stamp.shape[1] // 2 + 1)] * 2] = 0.25
    values = {"stamp_scale": 0.01, "x": 0.11 * shift / fine, "y": 0, "flux": 1}
    star = replace(scene.source, stamp=stamp, **{key: torch.tensor([float(one)]) for key, one in values.items()})
    unlensed = replace(scene, lens=sl.Lens.of(1e-5, x=1), source=star)
    binned_first = replace(camera, psf=tuple(map(tuple, camera.kernel.tolist())))
    images = (sl.Renderer(one, device).image(unlensed)[0].cpu().numpy() for one in (camera, binned_first))
    ours, coarse = (np.abs(image / image.sum() - expected).max() / expected.max() for image in images)
    assert ours < 0.05 < 0.15 < coarse
