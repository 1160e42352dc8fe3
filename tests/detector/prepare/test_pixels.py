from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detector.prepare.pixels import Pixels
from simlens import Lens, LensLight, Renderer
from simlens.observing.render import Systematics


@pytest.mark.parametrize(("correlation", "stated"), [(0, 1), (0.3, 1), (0, 2)])
def test_the_noise_is_measured(device, scene, hst, correlation, stated):
    observation = Renderer(hst, device, systematics=Systematics(noise_correlation=correlation)).observe(scene[[0] * 4])
    pixels = Pixels.of(replace(observation, noise=stated * observation.noise))
    assert float(pixels.correlation.mean()) == pytest.approx(correlation, abs=0.04)
    assert float(pixels.image[:, :12].std()) == pytest.approx(1 / (1 + 4 / 3 * correlation), rel=0.07)


@given(x=st.floats(-0.5, 0.5), y=st.floats(-0.5, 0.5), axis_ratio=st.floats(0.5, 1), radius=st.floats(0.5, 2))
def test_the_lens_galaxy_is_found_and_subtracted_without_its_arcs(device, scene, hst, x, y, axis_ratio, radius):
    lens = Lens.of(1.1, axis_ratio=axis_ratio, position_angle=1.0, x=x, y=y)
    source = replace(scene.source, x=scene.source.x + x, y=scene.source.y + y)
    lit = replace(scene, lens=lens, source=source, light=LensLight.of(2500 * radius, radius))
    structure = Systematics(galaxy_structure=0.15)
    raw, clean = (
        Pixels.of(Renderer(hst, device, keep_lens_light=keep, systematics=structure).observe(lit))
        for keep in (True, False)
    )
    np.testing.assert_allclose(raw.centre[0].cpu() * 0.05, [x, y], atol=0.02)
    assert float(((raw.image - clean.image) ** 2 * raw.weight).mean()) < 0.1, "a tenth of the noise's variance"
    arcs = clean.image * clean.weight.sqrt() > 5
    assert float(raw.image[arcs].sum() / clean.image[arcs].sum()) == pytest.approx(1, abs=0.06)
