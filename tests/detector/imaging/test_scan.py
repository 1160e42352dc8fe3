import numpy as np
import pytest

from detector.imaging.scan import LOG_MASSES, Scan


@pytest.mark.parametrize(("profile", "dex"), [("pseudo_jaffe", 4), ("nfw", 4.5)])
def test_the_lightest_detectable_halo_is_expected_to_gain_an_evidence_of_50(profile, dex):
    """Δln E = (σ² + 3) / 2 + ln(posterior volume / prior volume), for a halo known to 0.04 dex and 0.05″."""
    at_1e9 = np.array([[3, 10, 25, 0.01, np.nan]])
    expected = at_1e9 * 10 ** (0.7 * (LOG_MASSES[profile][:, None, None] - 9))
    lightest = Scan(profile, 0 * expected, expected).lightest(0.5)
    sigma = (at_1e9 * 10 ** (0.7 * (lightest - 9)))[0, :3]
    occam = np.log((2 * np.pi) ** 1.5 * 0.04 * 0.05**2 / (dex * 4 * 0.5**2))
    np.testing.assert_allclose((sigma**2 + 3) / 2 + occam, 50)
    assert np.isposinf(lightest[0, 3:]).all()
