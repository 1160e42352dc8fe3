from dataclasses import replace

import numpy as np
import pytest

from sensitivity.samples.sample import LensSample
from sensitivity.samples.selection import SampleSettings
from simlens import InputError, load_instrument
from simlens.commands import mock
from simlens.mocks.settings import SkySettings


def test_a_catalogue_gives_the_same_sample_as_its_keys(device, tmp_path):
    keys = {"seed": 3, "multipoles": 0.01}
    path = str(mock(n=3, out=tmp_path, device=str(device), **keys))
    stored, drawn = (
        SampleSettings(input=path, lenses=2, device=str(device)).select().lenses,
        LensSample.drawn(SkySettings(**keys), 2, str(device)),
    )
    assert [one.identity for one in stored.lenses] == [one.identity for one in drawn.lenses]
    assert stored.names == drawn.names
    np.testing.assert_allclose(
        stored.lenses[0].renderer.image(stored.scene).cpu(),
        drawn.lenses[0].renderer.image(drawn.scene).cpu(),
        atol=1e-5,
    )
    with pytest.raises(InputError, match="instrument cannot be set"):
        SampleSettings(instrument="euclid_vis", input=path).select()


def test_a_longer_exposure_sees_the_same_sources_deeper():
    hst = load_instrument("hst_acs")
    deep = replace(hst, exposure=10 * hst.exposure, read_noise=10**0.5 * hst.read_noise)
    usual, deeper = (
        SampleSettings(instrument=one, lenses=3, device="cpu").select().lenses for one in ("hst_acs", deep)
    )
    np.testing.assert_allclose(deeper.scene.source.flux, usual.scene.source.flux, rtol=1e-4)
    ratios = [one.lenses[0].renderer.signal_to_noise(one.scene) for one in (deeper, usual)]
    np.testing.assert_allclose(ratios[0] / ratios[1], 10**0.5, rtol=0.01)
