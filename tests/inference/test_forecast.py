from dataclasses import replace

import numpy as np
import pytest

import simlens as sl
from inference.forecast import Results, forecast
from inference.likelihoods.rate_factor import RateFactor
from inference.simulated_surveys import SimulatedSurveys
from sensitivity.excess import Excess
from sensitivity.maps import Exposure, read_maps
from simlens import MassFunction
from simlens.runtime.tables import read_table


@pytest.mark.parametrize(("instrument", "model"), [("hst_acs", "m2"), ("euclid_vis", "euclid_m2")])
def test_a_forecast_scales_the_measured_counts(tmp_path, instrument, model):
    rows = read_table(forecast(instrument=instrument, lenses=1000, out=tmp_path), ["lenses", "detections"])
    results = Results.shipped(model)
    cold = Excess.load(results.excess).cold
    assert [row.number("lenses") for row in rows] == [10, 30, 100, 300, 1000]
    assert rows[-1].number("detections") == pytest.approx(10 * cold.detected, abs=30 * cold.detected_error)
    assert rows[-1].number("information_nat_f_sub_known") > rows[0].number("information_nat_f_sub_known")
    mu = Exposure.of(read_maps(results.sensitivity)).expected([MassFunction()])
    assert -np.expm1(-mu).sum() == pytest.approx(cold.expected, rel=0.01)


def test_a_forecast_says_that_it_is_ideal_and_gives_the_real_rate_beside_it(tmp_path, caplog):
    result = sl.Forecast.load(forecast(lenses=10, out=tmp_path))
    real = sl.SensitivityMaps.load(Results.shipped("m2").folder.with_name("slacs") / "sensitivity.fits.gz")
    assert {one.header["IMAGES"] for one in real} == {"observed images"}
    assert result.real_detections_per_lens == pytest.approx(real.expected().mean(), rel=0.02)
    assert result.real_detections_per_lens < result.rows[0].detections / 10 / 3
    assert "for ideal mocks" in caplog.text and "real SLACS lenses" in caplog.text
    assert sl.forecast_surveys(sl.shipped_trials("m2"), lenses=10) == result


def test_a_forecast_without_a_measured_excess_quotes_no_limit():
    trials = sl.shipped_trials("m1")
    unmeasured = replace(trials.excess, rows=[replace(row, rate_factor=np.nan) for row in trials.excess.rows])
    big = [
        SimulatedSurveys.simulate(
            Exposure.of(trials.maps), 3000, MassFunction(), RateFactor.of(excess), np.random.default_rng(0)
        ).row
        for excess in (trials.excess, unmeasured)
    ]
    assert big[0].log_m_hm_below_f_sub_known < 10.5 and big[1].log_m_hm_below_f_sub_known is None
