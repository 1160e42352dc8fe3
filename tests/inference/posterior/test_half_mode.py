import json
from contextlib import nullcontext

import numpy as np
import pytest
from astropy.io import fits
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.integrate import quad

from inference.commands import posterior
from inference.forecast import Results
from inference.likelihoods.models import LOG_M_HM
from inference.likelihoods.rate_factor import Measured, RateFactor
from inference.likelihoods.survey import Survey
from inference.posterior.half_mode import Posterior
from sensitivity.maps.map import Exposure, SensitivityMap
from sensitivity.pseudo_mass import PseudoMassFunction, population_counts
from simlens import InputError, MassFunction
from simlens.observing.identity import identity
from simlens.runtime.tables import read_table

AREA = 100 * 0.05**2 / (4 * np.pi)
"""The share of the 2θ_E disc that the test maps cover."""


def mu(log_m_hm, f_sub=0.01, host_mass=1e14):
    """Eq. 2 by quadrature, for a map that reaches 1e9 M☉."""
    half_mode = 0 if log_m_hm is None else 10**log_m_hm
    count = quad(
        lambda t: np.exp(-0.9 * t) * (1 + 1.1 * half_mode / np.exp(t)) ** -0.5,
        np.log(1e9),
        np.log(1e11),
        epsabs=0,
    )[0]
    return f_sub * AREA * host_mass * count / ((1e11**0.1 - 1e6**0.1) / 0.1)


def survey(detected, host_mass=1e14, log_mass=9.0, **header):
    maps = [
        SensitivityMap(str(i), np.full((10, 10), log_mass), 0.05, 1.0, host_mass, header) for i in range(len(detected))
    ]
    return Survey(Exposure.of(maps), np.array(detected, bool))


def write_inputs(folder, detections="name,detected\na,true\nb,false\nc,false\n", log_mass=9.0, **header):
    """What another code would write: three headers, and two columns."""
    cards = fits.Header({"PIXSCALE": 0.05, "THETA_E": 1.0, "MASS2TE": 1e14} | header)
    hdus = [fits.ImageHDU(np.full((10, 10), log_mass), cards, name) for name in "abc"]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(folder / "maps.fits")
    (folder / "found.csv").write_text(detections)
    return {"sensitivity": folder / "maps.fits", "detections": folder / "found.csv", "out": folder / "out"}


def column(path, name):
    return np.array([row.number(name) for row in read_table(path, [name])])


def test_the_posterior_matches_its_closed_form(tmp_path):
    path = posterior(**write_inputs(tmp_path), f_sub=0.01)
    counts = np.array([mu(m) for m in (None, *column(path, "log_m_hm"))])
    log_likelihood = np.log(1 - np.exp(-counts)) - 2 * counts
    odds = log_likelihood[1:] - log_likelihood[0]
    np.testing.assert_allclose(column(path, "log_odds_vs_cdm"), odds, atol=1e-5)
    np.testing.assert_allclose(column(path, "density"), np.exp(odds) / np.trapezoid(np.exp(odds), LOG_M_HM), rtol=1e-4)


def test_f_sub_and_the_excess_are_marginalised():
    def likelihood(amplitude):
        rate = amplitude * mu(9, 1.0) - np.log1p(-0.01)
        return (1 - np.exp(-rate)) * np.exp(-2 * rate)

    lenses, at_9 = survey([1, 0, 0], FPRATE=0.01), 61
    factor = RateFactor(np.full(102, 1.4), np.full(102, 0.3))
    excess = stats.lognorm(np.sqrt(np.log1p((0.3 / 1.4) ** 2)), scale=1.4 / np.sqrt(1 + (0.3 / 1.4) ** 2))
    assert (excess.mean(), excess.std()) == pytest.approx((1.4, 0.3))
    f_sub, e = (law.ppf((np.arange(1000) + 0.5) / 1000) for law in (stats.loguniform(1e-3, 0.1), excess))
    for ours, amplitudes in (
        (lenses.log_likelihood(), f_sub),
        (lenses.log_likelihood(0.01, factor), 0.01 * e),
        (lenses.log_likelihood(None, factor), np.outer(f_sub, e)),
    ):
        assert Posterior(ours).log_likelihood[at_9] == pytest.approx(np.log(likelihood(amplitudes).mean()), abs=2e-3)


def test_no_detection_with_three_expected():
    assert survey([0], host_mass=3e14 / mu(None)).log_likelihood(0.01)[0] == pytest.approx(-3, rel=1e-5)


@given(detected=st.lists(st.booleans(), min_size=1, max_size=5), f_sub=st.floats(1e-3, 0.1))
def test_twice_the_lenses_give_twice_the_log_likelihood_and_one_prior(detected, f_sub):
    once, twice = (Posterior(survey(detected * copies).log_likelihood(f_sub)) for copies in (1, 2))
    np.testing.assert_allclose(twice.log_likelihood, 2 * once.log_likelihood, atol=1e-9)
    assert np.trapezoid(twice.density, LOG_M_HM) == pytest.approx(1)
    np.testing.assert_allclose(twice.density, once.density**2 / np.trapezoid(once.density**2, LOG_M_HM), rtol=1e-5)


def test_intervals_cover_the_truth():
    """Exactly: every count of detections in 60 lenses, weighted by its chance under each of 2,000 truths."""
    truths, exposure = 6 + 5 * (np.arange(2000) + 0.5) / 2000, survey([0] * 60).exposure
    chances = stats.binom(60, [1 - np.exp(-mu(truth)) for truth in truths]).pmf(np.arange(61)[:, None])
    posteriors = [Posterior(Survey(exposure, np.arange(60) < found).log_likelihood(0.01)) for found in range(61)]
    for share in (0.05, 0.5, 0.95):
        below = [truths < one.quantile(share) for one in posteriors]
        assert (chances * below).sum(0).mean() == pytest.approx(share, abs=1e-3)
    mutual_information = stats.entropy(chances.mean(1)) - stats.entropy(chances).mean()
    assert chances.mean(1) @ [one.information for one in posteriors] == pytest.approx(mutual_information, rel=2e-3)


@pytest.mark.parametrize("width", [0.3, 0.5])
def test_a_gaussian_likelihood_gives_its_interval_and_information(width):
    law = stats.norm(8.4, width)
    found = Posterior(np.append(0, law.logpdf(LOG_M_HM))[:, None])
    assert found.interval == pytest.approx(law.interval(0.9), abs=3e-3)
    assert found.information == pytest.approx(np.log(5) - law.entropy(), abs=1e-4)


def test_no_sensitivity_gives_the_prior_and_says_so(tmp_path, caplog):
    path = posterior(**write_inputs(tmp_path, "name,detected\na,false\nb,false\nc,false\n", np.inf))
    np.testing.assert_allclose(column(path, "density"), 0.2)
    assert json.loads((path.parent / "summary.json").read_text())["log_m_hm_90"] is None
    assert "essentially the prior" in caplog.text


def test_a_measured_excess_scales_the_counts(tmp_path):
    (tmp_path / "excess.csv").write_text(
        "experiment,log_m_hm,excess,excess_error\nmass_function,,1.4,0\nmass_function,9,1.2,0\nsingle_halo_control,,7,0\n"
    )
    path = posterior(**write_inputs(tmp_path, "name,detected\na,false\n"), excess=tmp_path / "excess.csv", f_sub=0.01)
    assert column(path, "log_odds_vs_cdm")[60] == pytest.approx(1.4 * mu(None) - 1.2 * mu(9), rel=1e-4)
    assert column(path, "log_odds_vs_cdm_without_population")[60] == pytest.approx(mu(None) - mu(9), rel=1e-4)


def test_noisy_excesses_put_no_structure_into_the_posterior():
    factor = RateFactor.through(
        [Measured(mass, 0.01, value, 0.4) for mass, value in {None: 1.2, 7: 0.8, 8: 1.6, 9: 0.8, 10: 1.6}.items()]
    )
    assert np.ptp(factor.mean) < 0.15
    assert ((factor.error > 0.4 / np.sqrt(5)) & (factor.error < 0.4)).all()


def test_a_large_excess_is_free_to_fade_in_warm_models():
    factor = RateFactor.through([Measured(None, 0.01, 2.2, 0.25), Measured(10, 0.01, 1.0, 0.25)])
    assert factor.mean[0] - factor.mean[81] > 0.9


def test_the_excess_follows_f_sub_where_light_haloes_exist():
    factor = RateFactor.through([Measured(None, 0.01, 1.4, 0), Measured(11, 0.01, 1, 0), Measured(None, 0.03, 2, 0)])
    np.testing.assert_allclose(factor.at(np.array([0.01, 0.03]))[0], [1.4, 2], atol=1e-3)
    assert factor.at(np.array([0.03]))[-1] == pytest.approx(1, abs=0.1)


def test_the_joint_posterior_and_each_lenss_share_add_up_to_the_posterior(tmp_path):
    inputs = write_inputs(tmp_path)
    free, fixed = posterior(**inputs), posterior(**inputs | {"out": tmp_path / "fixed"}, f_sub=0.01)
    joint = column(free.with_name("joint_posterior.csv"), "density").reshape(101, -1)
    np.testing.assert_allclose(joint.mean(1) * 2, column(free, "density"), rtol=1e-4)
    shares = column(fixed.with_name("contributions.csv"), "log_odds_1e9_vs_cdm")
    assert shares.sum() == pytest.approx(column(fixed, "log_odds_vs_cdm")[60], rel=1e-4)
    assert shares[0] < 0 < shares[1]


def test_the_papers_population_term(tmp_path):
    samples = np.array([[1e-5, 9.82, 1.04]])
    PseudoMassFunction(samples, np.ones(1), 100, "any").save(tmp_path / "fit.json")
    path = posterior(
        **write_inputs(tmp_path, "name,detected\na,false\n"),
        pseudo_mass_function=tmp_path / "fit.json",
        f_sub=0.01,
    )
    cold, warm = 1e14 * population_counts(samples, [MassFunction(), MassFunction(log_m_hm=9)])[0]
    assert column(path, "log_odds_vs_cdm")[60] == pytest.approx(mu(None) + cold - mu(9) - warm, rel=1e-4)


def test_a_lens_enters_once_and_only_with_a_verdict_and_a_map(tmp_path):
    rows = "name,band,detected,status\na,I,false,ok\na,V,true,ok\nb,I,,poor_fit\nd,I,true,ok\n"
    path = posterior(**write_inputs(tmp_path, rows))
    summary = json.loads((path.parent / "summary.json").read_text())
    assert (summary["lenses"], summary["detections"]) == (1, 0)
    assert summary["left_out"] == {"B": "poor_fit", "C": "no row in the detections", "d": "no map"}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (
            {"detections": "name,detected,fingerprint\na,true,nn-1\n", "DETECTOR": "nn-2"},
            "different detectors",
        ),
        ({"detections": "name,detected\nz,true\n"}, "No lens has both"),
        ({"detections": "name,detected\na,maybe\n"}, "row 2"),
        ({"detections": "name,detected\na,true\na,false\n"}, "row 3"),
        ({"detections": "name,detected,format_version\na,true,99\n"}, "format 99"),
        ({"log_mass": np.inf}, "A has a detection"),
        ({"MASSDEF": "pseudo-Jaffe total mass"}, "M_max"),
    ],
)
def test_inputs_that_do_not_fit_together_are_refused(tmp_path, keys, cause):
    with pytest.raises(InputError, match=cause):
        posterior(**write_inputs(tmp_path, **keys))
    assert not (tmp_path / "out").exists()


def test_without_a_population_term_no_limit_is_quoted_and_the_message_says_what_to_run(tmp_path, caplog):
    inputs = write_inputs(tmp_path, MASS2TE=3e15) | {"f_sub": 0.01}
    (tmp_path / "excess.csv").write_text("experiment,log_m_hm,excess,excess_error\nmass_function,,1.4,0.01\n")
    paths = posterior(**inputs), posterior(**inputs | {"out": tmp_path / "with"}, excess=tmp_path / "excess.csv")
    bare, whole = (json.loads(path.with_name("summary.json").read_text()) for path in paths)
    assert bare["information_nat"] > 0.5 and whole["log_m_hm_90"][0] > 9
    assert bare["log_m_hm_90"] is bare["thermal_relic_kev_90"] is whole["without_population"]["log_m_hm_90"] is None
    assert "Run `simlens excess`" in caplog.text
    assert [str(Posterior.load(path)) for path in paths] == [bare["message"], whole["message"]]


def test_a_posterior_survives_its_files_and_ignores_anothers_joint(tmp_path):
    free, other = (Posterior(survey(found).log_likelihood()) for found in ([1, 0, 0], [1, 1, 1]))
    free.save(tmp_path / "posterior.csv")
    np.testing.assert_allclose(Posterior.load(tmp_path / "posterior.csv").joint_density, free.joint_density, atol=1e-12)
    Posterior(other.joint[:, 20:21]).save(tmp_path / "posterior.csv")
    assert Posterior.load(tmp_path / "posterior.csv").joint.shape[1] == 1


@pytest.mark.parametrize(
    ("header", "rows", "detections"),
    [
        ({}, "a,V,,psf_not_validated\na,I,true,ok\n", 1),
        ({"BAND": "V"}, "a,I,true,ok\na,V,false,ok\n", 0),
        ({"BAND": "V"}, "a,I,false,ok\na,V,true,ok\n", 1),
    ],
)
def test_a_lens_speaks_through_the_band_of_its_map_or_else_a_usable_one(tmp_path, header, rows, detections):
    path = posterior(**write_inputs(tmp_path, "name,band,detected,status\n" + rows, **header))
    summary = json.loads(path.with_name("summary.json").read_text())
    assert (summary["lenses"], summary["detections"]) == (1, detections)


@pytest.mark.parametrize(
    ("verdict", "joins"),
    [
        (identity("mock", 0.3, 1.2, b"a"), True),
        (identity("mock", 0.3, 1.2, b"other"), False),
        (identity("image", 0.3, 1.2, b"exported"), True),
        (identity("image", 0.3, 1.3, b"exported"), False),
        ("", True),
    ],
)
def test_other_lenses_of_the_same_names_are_refused(tmp_path, verdict, joins):
    inputs = write_inputs(
        tmp_path, f"name,detected,identity\na,false,{verdict}\n", IDENTITY=identity("mock", 0.3, 1.2, b"a")
    )
    with nullcontext() if joins else pytest.raises(InputError, match="different lenses"):
        assert column(posterior(**inputs), "density").size == 101


def test_one_image_under_two_names_counts_once(tmp_path):
    same, other = (identity("image", 0.3, 1.2, pixels) for pixels in (b"a", b"c"))
    path = posterior(
        **write_inputs(tmp_path, f"name,detected,identity\na,true,{same}\nb,true,{same}\nc,false,{other}\n")
    )
    summary = json.loads(path.with_name("summary.json").read_text())
    assert (summary["lenses"], summary["detections"]) == (2, 1)
    assert summary["left_out"] == {"B": "it repeats the image of A"}


def test_a_users_mass_function_sets_the_counts_and_must_be_that_of_the_excess(tmp_path):
    def sharp(mass, half_mode_mass):
        return mass**-2.0 * np.exp(-half_mode_mass / mass)

    inputs = write_inputs(tmp_path, "name,detected\na,false\n") | {"f_sub": 0.01, "mass_function": sharp}
    cold, warm = (0.01 * AREA * 1e14 / np.log(1e5) * 1e-9 * count for count in (0.99, np.exp(-0.01) - np.exp(-1)))
    assert column(posterior(**inputs), "log_odds_vs_cdm")[60] == pytest.approx(cold - warm, rel=1e-4)
    with pytest.raises(InputError, match="another mass function"):
        posterior(**inputs, excess=Results.shipped("m1").excess)
