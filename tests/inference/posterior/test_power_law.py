import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.integrate import quad

from detector.detection_table import MeasuredHalo, Verdict, Verdicts
from inference.commands import posterior
from inference.posterior.power_law import SLOPES, PowerLawPosterior, Subhalo, abundance, infer_power_law
from sensitivity.maps.file import save_maps
from sensitivity.maps.map import SensitivityMap
from simlens import InputError

HEADER = "name,detected,log_subhalo_mass,log_subhalo_mass_error,x_pixel,y_pixel,lens_x_pixel,lens_y_pixel\n"


def infer(folder, rows, header=None, **keys):
    header = {"MASSDARK": 1e11} if header is None else header
    save_maps(
        folder / "maps.fits", [SensitivityMap(name, np.full((41, 41), 9.0), 0.05, 1, 1e12, header) for name in "ab"]
    )
    (folder / "found.csv").write_text(HEADER + rows)
    inputs = {"sensitivity": folder / "maps.fits", "detections": folder / "found.csv", "out": folder / "out"}
    return json.loads(posterior(**inputs, mass_function="power_law", **keys).with_name("summary.json").read_text())


@given(index=st.sampled_from([0, 50, 95, 100, 150]), low=st.floats(7, 10))
def test_counts_match_quadrature_at_every_slope(index, low):
    def moment(power, start, stop):
        return quad(lambda t: np.exp((power - SLOPES[index]) * t), np.log(start), np.log(stop), epsabs=0)[0]

    assert abundance(10**low, 4e10)[index] == pytest.approx(moment(1, 10**low, 4e10) / moment(2, 4e6, 4e9), rel=1e-6)


def test_nothing_is_expected_where_the_map_lies_above_the_heaviest():
    assert not abundance(5e9, 4e9).any()


def detectable(distance):
    """[slopes] per unit dark mass and f, by quadrature over the line of sight, for a map at 1e9 M☉."""
    depth = np.linspace(0, np.arccos(distance / 100), 2001)
    return np.trapezoid(abundance(1e9 / np.cos(depth), 4e10), depth) / depth[-1]


def test_the_density_of_measured_masses_integrates_to_the_expected_count():
    pixels = 24
    log_mass = np.full((61, 61), np.inf)
    log_mass[30, 30 + pixels] = 9
    one = SensitivityMap("a", log_mass, 0.05, 1, 1e12, {"MASSDARK": 1.0, "AREA": 0.05**2})
    mu = infer_power_law([Verdict("a", "ok", False)], [one]).expected
    masses = np.geomspace(8e8, 5e10, 150)
    rates = [Subhalo(mass, 0.03 * mass, 0.05 * pixels, 1e9, 1).rate(4e10) for mass in masses]
    np.testing.assert_allclose(np.trapezoid(rates, masses, axis=0) / mu, 1, rtol=0.02)
    np.testing.assert_allclose(mu, detectable(0.05 * pixels), rtol=0.01)


def test_the_posterior_survives_its_file(tmp_path):
    summary = infer(tmp_path, "a,true,9.5,0.02,30,20,20,20\nb,false\n")
    loaded = PowerLawPosterior.load(tmp_path / "out" / "posterior.csv")
    assert (str(loaded), loaded.lenses, loaded.detections) == (summary["message"], 2, 1)
    assert loaded.log_evidence("uniform") == pytest.approx(summary["uniform"]["log_evidence"])


def test_the_pseudo_jaffe_mass_counts_even_where_another_profile_won(tmp_path):
    header = HEADER.replace(
        "name,detected,", "name,detected,log_subhalo_mass_pseudo_jaffe,log_subhalo_mass_pseudo_jaffe_error,"
    )
    (tmp_path / "found.csv").write_text(header + "a,true,9.5,0.02,10.9,0.2,30,20,20,20\n")
    verdicts = Verdicts.load(tmp_path / "found.csv")
    verdicts.save(tmp_path / "again.csv")
    assert verdicts[0].halo == Verdicts.load(tmp_path / "again.csv")[0].halo == MeasuredHalo(9.5, 0.02, 20, 20)


@pytest.mark.parametrize(("row", "count"), [("a,false\n", 0), ("a,true,9.5,0.02,30,20,20,20\n", 1)])
def test_the_posterior_on_f_is_a_gamma_distribution_at_each_slope(tmp_path, row, count):
    summary = infer(tmp_path, row + "b,false\n")
    expected = 2e11 * detectable(0.8)
    assert summary["expected_per_unit_f_at_1.9"] == pytest.approx(expected[95], rel=0.005)
    rate = Subhalo(10**9.5, 0.02 * np.log(10) * 10**9.5, 0.5, 1e9, 1).rate(4e10)
    by_slope = stats.norm(1.9, 0.1).pdf(SLOPES) * rate**count / expected ** (count + 0.5)
    found = summary["gaussian"]
    below = [np.average(stats.gamma(count + 0.5).cdf(f * expected), weights=by_slope) for f in found["f"]]
    np.testing.assert_allclose(below, [0.16, 0.5, 0.84, 0.95], atol=3e-3)
    cumulative = (by_slope.cumsum() - by_slope / 2) / by_slope.sum()
    np.testing.assert_allclose(found["alpha"], np.interp([0.16, 0.5, 0.84, 0.95], cumulative, SLOPES), atol=1e-3)
    if not count:
        evidence = np.sqrt(np.pi) / 2 * np.trapezoid(by_slope, SLOPES)
        assert found["log_evidence"] == pytest.approx(np.log(evidence), abs=5e-3)


def test_a_detections_error_in_dex_becomes_one_in_solar_masses(tmp_path):
    (tmp_path / "found.csv").write_text(HEADER + "a,true,9.5,0.02,26,28,20,20\n")
    where = SensitivityMap("a", np.full((41, 41), 9.0), 0.05, 1, 1e12, {"MASSDARK": 1e11})
    halo = Subhalo.of(Verdicts.load(tmp_path / "found.csv")[0], where)
    assert (halo.mass, halo.distance, halo.lightest) == pytest.approx((10**9.5, 0.5, 1e9))
    assert halo.error == pytest.approx((10**9.52 - 10**9.48) / 2, rel=1e-3)


@pytest.mark.parametrize(
    ("rows", "keys", "cause"),
    [
        ("a,false\n", {"header": {"MASSDARK": 1e11, "MASSDEF": "NFW M_max"}}, "pseudo-Jaffe"),
        ("a,false\n", {"header": {}}, "no dark mass"),
        ("a,true\n", {}, "in a needs log_subhalo_mass"),
        ("a,true,9.9,0.02,30,20,20,20\n", {"heaviest": 4e9}, "heavier than"),
        ("a,false\n", {"f_sub": 0.01}, "takes no f_sub"),
    ],
)
def test_inputs_that_do_not_suit_the_power_law_are_refused(tmp_path, rows, keys, cause):
    with pytest.raises(InputError, match=cause):
        infer(tmp_path, rows, **keys)
    assert not (tmp_path / "out").exists()
