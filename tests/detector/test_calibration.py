import numpy as np
import pytest

from detector.calibration import Calibration, nominal_logit


def test_the_tail_fit_recovers_an_exponential_rate():
    calibration = Calibration.of(np.append(np.random.default_rng(0).exponential(0.8, 297_000), np.full(3000, np.nan)))
    for rate in (0.02, 1e-3, 1e-5):
        assert calibration.threshold(rate) == pytest.approx(-0.8 * np.log(rate / 0.99), rel=0.04)
        assert calibration.rate(calibration.threshold(rate)) == pytest.approx(rate)
    assert (nominal_logit(5), nominal_logit(3)) == pytest.approx((14.37, 5.91), abs=0.005)


def test_a_lens_without_a_score_counts_as_one_that_passes_no_threshold():
    """Half have none, and the rest are the exact quantiles of an exponential."""
    scores = -0.8 * np.log((np.arange(100_000) + 0.5) / 100_000)
    calibration = Calibration.of(np.append(scores, np.full(100_000, np.nan)))
    for rate in (0.02, 1e-3, 1e-5):
        assert calibration.threshold(rate) == pytest.approx(-0.8 * np.log(2 * rate), rel=2e-3)
