import numpy as np
import pytest

from detector.calibration import Calibration, nominal_logit


def test_the_tail_fit_recovers_an_exponential_rate():
    calibration = Calibration.of(np.append(np.random.default_rng(0).exponential(0.8, 297_000), np.full(3000, np.nan)))
    for rate in (0.02, 1e-3, 1e-5):
        assert calibration.threshold(rate) == pytest.approx(-0.8 * np.log(rate / 0.99), rel=0.04)
        assert calibration.rate(calibration.threshold(rate)) == pytest.approx(rate)
    assert (nominal_logit(5), nominal_logit(3)) == pytest.approx((14.37, 5.91), abs=0.005)
