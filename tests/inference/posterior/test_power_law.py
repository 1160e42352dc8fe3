import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.integrate import quad

from inference.commands import posterior
from inference.posterior.power_law import SLOPES, Subhalo, abundance
from sensitivity.maps.map import SensitivityMap, save_maps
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


def test_the_density_of_measured_masses_integrates_to_the_expected_count():
    masses = np.geomspace(1e6, 5e10, 300)
    rates = [Subhalo(mass, 0.03 * mass, 1.2, 1e9, 1).rate(4e10) for mass in masses]
    np.testing.assert_allclose(np.trapezoid(rates, masses, axis=0), abundance(1e9, 4e10), rtol=0.02)


@pytest.mark.parametrize(("row", "count"), [("a,false\n", 0), ("a,true,9.5,0.02,30,20,20,20\n", 1)])
def test_the_posterior_on_f_is_a_gamma_distribution(tmp_path, row, count):
    summary = infer(tmp_path, row + "b,false\n")
    expected = 2e11 * abundance(1e9, 4e10)[95]
    assert summary["expected_per_unit_f_at_1.9"] == pytest.approx(expected)
    # The slope's spread of 0.1 widens it a little.
    np.testing.assert_allclose(
        summary["gaussian"]["f"][:3], stats.gamma(count + 0.5, scale=1 / expected).ppf([0.16, 0.5, 0.84]), rtol=0.15
    )
    assert summary["gaussian"]["alpha"][1] == pytest.approx(1.9, abs=0.03)
    if not count:
        assert summary["gaussian"]["log_evidence"] == pytest.approx(np.log(np.sqrt(np.pi / expected) / 2), abs=0.05)


@pytest.mark.parametrize(
    ("rows", "keys", "cause"),
    [
        ("a,false\n", {"header": {"MASSDARK": 1e11, "MASSDEF": "NFW M_max"}}, "pseudo-Jaffe"),
        ("a,false\n", {"header": {}}, "no dark mass"),
        ("a,true\n", {}, "row 2.*log_subhalo_mass"),
        ("a,true,9.9,0.02,30,20,20,20\n", {"heaviest": 4e9}, "heavier than"),
        ("a,false\n", {"f_sub": 0.01}, "takes no f_sub"),
    ],
)
def test_inputs_that_do_not_suit_the_power_law_are_refused(tmp_path, rows, keys, cause):
    with pytest.raises(InputError, match=cause):
        infer(tmp_path, rows, **keys)
    assert not (tmp_path / "out").exists()
