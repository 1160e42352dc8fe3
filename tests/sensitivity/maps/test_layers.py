"""Counts that include field haloes, against haloes that are drawn one by one and judged by a known rule."""

from dataclasses import replace

import numpy as np
import pytest

import simlens as sl
from detector.detections import Detections
from sensitivity.excess.trials import Design, Experiment, Trials
from sensitivity.maps import Exposure
from sensitivity.maps.layers import OFFSETS, cell_centres
from sensitivity.samples.sample import LensSample
from simlens.dark_matter import galaxies
from simlens.dark_matter.concentration import r_max
from simlens.dark_matter.population import draw_haloes
from simlens.mocks.settings import SkySettings
from simlens.runtime.seeds import generators
from tests.sensitivity.oracles import Oracle, true_threshold

COLD, WARM = sl.MassFunction(), sl.MassFunction(0.02, 9.0)


def margins(scene):
    """[B, haloes] dex above a threshold that rises away from the ring and behind the lens, and falls with density."""
    lens, own, field = scene.lens, scene.subhaloes, scene.field_haloes
    density = np.log10(r_max(own.mass.numpy() + 1) / own.radius.numpy())
    distance = ((own.x - lens.x[:, None]).hypot(own.y - lens.y[:, None]) / lens.einstein_radius[:, None]).numpy()
    each = [np.log10(own.mass.numpy() + 1) + 1.5 * density - true_threshold(distance)]
    bent, lens = (1 - field.planes.lever).clamp(min=0)[..., None], lens[:, None, None]
    distance = ((field.x - lens.x).hypot(field.y - lens.y) / lens.einstein_radius + bent).numpy()
    strength = np.log10(field.mass.numpy() + 1) + 1.5 * np.log10(field.concentration.numpy() / 12) - bent.numpy()
    each.append((strength - 0.6 - true_threshold(distance)).reshape(len(scene), -1))
    if own.collapsed is not None:
        each = [one + 0.7 * some.collapsed.flatten(1).numpy() for one, some in zip(each, (own, field), strict=True)]
    return np.hstack(each)


class RuledSample(LensSample):
    def judge(self, detector, scene, seeds, fresh_noise=False):
        score = np.full(len(scene), -9.0) if scene.field_haloes is None else margins(scene).max(1, initial=-9)
        return Detections(score, score > 0, np.full(len(scene), "ok"), 0 * score, 0 * score)


def drawn(sample, function, count):
    """Populations that hold no obvious satellite. Haloes that the rule never finds are left out, for speed."""
    model, line = (
        sample.under(replace(function, log_m_cutoff=function.log_m_cutoff or 7.7)),
        sample.sightlines[[0] * count],
    )
    haloes = draw_haloes(generators([(i,) for i in range(count)]), line, model, model.parameters(count))
    return haloes.without_satellites(line, model), line, model


def direct(sample, function, count=4000):
    haloes, line, model = drawn(sample, function, count)
    scene = haloes.placed(sample.scene[[0] * count], line, model, model.parameters(count), False)
    assert not galaxies.noticed(scene, line.flux_noise)[1].any()
    return (margins(scene) > 0).sum(1)


@pytest.fixture(scope="module", params=["standard", "sidm"])
def mapped(request):
    population = {"z_lens": (0.4, 0.5), "z_source": (1.8, 2)}
    sample = RuledSample.drawn(
        SkySettings(instrument="euclid_vis", dark_matter=request.param, population=population), 1
    )
    return sample, sl.map_sensitivity(sample, Oracle(), calls=400)


@pytest.mark.parametrize("function", [COLD, WARM])
def test_maps_count_what_whole_populations_hold(mapped, function):
    sample, maps = mapped
    found = direct(sample, function)
    assert found.sum() > 200 and 0.1 < maps.expected(replace(function, f_sub=0)) / maps.expected(function) < 0.9
    assert maps.expected(function)[0] == pytest.approx(found.mean(), rel=0.25)


@pytest.mark.parametrize("function", [COLD, WARM, sl.MassFunction(0.3, None, 10.3)])
def test_layers_are_integrated_over_redshift_and_concentration(mapped, function):
    (sample, (one,)), (centres, inside), count = mapped, cell_centres(), 6000

    def rule(kind, plane, offset, distance):
        return 9.2 - 0.5 * kind + 0.1 * plane - 1.5 * offset + distance

    kind, plane, offset = np.indices(one.layers.log_mass.shape[:3])[..., None, None]
    cube = np.where(inside, rule(kind, plane, OFFSETS[offset], np.abs(centres)), np.nan)
    exact = replace(one, layers=replace(one.layers, log_mass=cube))
    haloes, line, _ = drawn(sample, function, count)
    own, log_mass = haloes.plane == line.lens_plane, np.log10(haloes.mass)
    log_m200 = np.where(own, np.interp(log_mass, np.linspace(7, 11.5, 10), one.layers.subhalo_log_m200), log_mass)
    offset = haloes.offset - 0.17 * np.log10(1 + 60 * 10 ** ((function.log_m_hm or -99) - log_m200))
    distance = np.hypot(haloes.x - line.hosts.x[0], haloes.y - line.hosts.y[0]) / line.radius()[0, haloes.plane]
    found = (log_mass > rule(haloes.collapsed, haloes.plane, offset, distance)) & (log_mass > function.lowest)
    expected = Exposure.of([exact]).above([function], np.zeros(1)).ravel() * count
    for counted, mean in zip([found[own].sum(), found[~own].sum()], expected, strict=True):
        assert abs(counted - mean) < 3.5 * mean**0.5 < 0.25 * mean


@pytest.mark.parametrize("function", [COLD, WARM])
def test_stratified_trials_give_the_chance_of_plain_populations(mapped, function):
    sample, maps = mapped
    experiment, found = Experiment("mass_function", function, 1200), direct(sample, function, 8000) > 0
    count, error = Trials(experiment, **Design(experiment, sample, maps).run(Oracle(), range(1200))).count()
    assert abs(count - found.mean()) < 3 * np.hypot(error, found.std() / len(found) ** 0.5) < 0.35 * count


def test_layers_are_stored_and_maps_of_two_models_are_never_joined(mapped, tmp_path):
    from astropy.io import fits

    sample, maps = mapped
    maps.save(tmp_path / "maps.fits")
    loaded = sl.SensitivityMaps.load(tmp_path / "maps.fits")
    assert (
        loaded.expected(WARM) == pytest.approx(maps.expected(WARM))
        and loaded[0].dark_matter == sample.dark_matter.label
    )
    with fits.open(tmp_path / "maps.fits") as hdus:
        assert [hdu.data.ndim for hdu in hdus[1:]] == [2]
        fits.HDUList([fits.PrimaryHDU(), hdus[1]]).writeto(tmp_path / "cut.fits")
    with pytest.raises(sl.InputError, match="lost its layers"):
        sl.SensitivityMaps.load(tmp_path / "cut.fits")
    with pytest.raises(sl.InputError, match="different dark-matter models"):
        sl.infer_half_mode_mass([sl.Verdict(maps[0].name, "ok", False, dark_matter="paper")], maps)
    with pytest.raises(sl.InputError, match="different dark-matter models"):
        sl.run_trials(sample, maps, Oracle(), haloes={"light": False})


@pytest.mark.parametrize("f_sub", [None, 0.02])
def test_the_likelihood_scales_only_subhaloes_with_f_sub(mapped, f_sub):
    from scipy import integrate, stats

    from inference.likelihoods.models import f_sub_edges, model_index
    from inference.likelihoods.rate_factor import Measured, RateFactor
    from inference.likelihoods.survey import Survey

    maps, factor = mapped[1], RateFactor.through([Measured(None, 0.01, 1.5, 0.3)])
    survey = Survey(Exposure.of(maps).select([0, 0]), np.array([True, False]), copies=np.array([12, 60]))
    row, edges = model_index(8), f_sub_edges(f_sub)
    joint, width = survey.log_likelihood(f_sub, factor)[row], np.log1p((factor.error / factor.mean)[row] ** 2) ** 0.5
    prior = stats.lognorm(width, scale=factor.mean[row] * np.exp(-(width**2) / 2))
    for place in {0, len(joint) // 2}:
        (mu,) = maps.expected(sl.MassFunction(np.sqrt(edges[place] * edges[place + 1]), 8))
        grid = np.linspace(1e-3, 8, 4001)
        chance = integrate.simpson(prior.pdf(grid) * (-np.expm1(-grid * mu)) ** 12 * np.exp(-60 * grid * mu), x=grid)
        assert joint[place] == pytest.approx(np.log(chance), abs=0.01)


def test_trials_count_detections_among_the_lenses_that_are_kept():
    zeros, place = np.zeros(1000), np.arange(1000)
    trials = Trials(None, zeros, zeros, zeros + 5, zeros, place < 100, zeros, place < 800)
    assert trials.among_kept()[0] == pytest.approx(5 * 100 / 800)


def test_only_field_haloes_need_the_cosmology_that_a_catalogue_lacks(tmp_path):
    from astropy.cosmology import FlatLambdaCDM

    sl.MockGenerator(astropy_cosmology=FlatLambdaCDM(70, 0.3), subhaloes="none")(1).save(tmp_path / "mocks.h5")
    sample = LensSample.stored(sl.Catalogue(tmp_path / "mocks.h5"), None)
    with pytest.raises(sl.InputError, match="their file does not hold"):
        sample.population(0, COLD, np.random.default_rng(0))
    papers = replace(sample, dark_matter=sl.DarkMatter("paper"))
    assert papers.population(0, COLD, np.random.default_rng(0)).shape[0] == 4
