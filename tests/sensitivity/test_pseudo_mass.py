from functools import partial

import numpy as np
import pytest

from sensitivity.excess.measurement import ExcessRow
from sensitivity.maps.map import Exposure
from sensitivity.pseudo_mass import PseudoMassFunction, population_counts
from simlens import MassFunction
from tests.sensitivity.oracles import true_map


def test_eq_7_gives_the_counts_of_the_papers_fit():
    host_mass = 746 / MassFunction().above()
    counts = population_counts(np.array([[4.73e-3, 9.82, 1.04]]), [MassFunction(), MassFunction(log_m_hm=10)])
    np.testing.assert_allclose(100 * host_mass * counts[0], [1.569, 0.408], rtol=5e-3)


def test_the_pseudo_mass_fit_recovers_known_parameters(sample, tmp_path):
    exposure, truth = Exposure.of(true_map(sample, lens) for lens in range(2)), np.array([[5e-3, 9.5, 0.9]])
    functions = [MassFunction(0.01, None, cutoff) for cutoff in np.arange(6, 10.6, 0.5)]
    mu = exposure.expected(functions) + population_counts(truth, functions).T * exposure.host_mass
    row = partial(
        ExcessRow,
        "cutoff",
        None,
        expected=0,
        excess=0,
        excess_error=0,
        collective_excess=0,
        collective_excess_error=0,
        false_positives=0,
        scatter_part=0,
        false_positive_part=0,
        collective_part=0,
        rate_factor=0,
        f_sub=0.01,
        trials=0,
    )
    rows = [
        row(f.log_m_cutoff, detected=count, detected_error=3e-4)
        for f, count in zip(functions, -np.expm1(-mu).sum(1), strict=True)
    ]
    fit = PseudoMassFunction.fit(rows, exposure, "oracle", [0])
    low, high = np.percentile(fit.samples, [16, 84], axis=0)
    assert fit.summary()["converged"]
    assert ((low < truth) & (truth < high)).all()
    assert high[1] - low[1] < 0.5
    fit.save(tmp_path / "fit.json")
    np.testing.assert_array_equal(PseudoMassFunction.load(tmp_path / "fit.json").samples, fit.samples)


def test_a_population_cannot_take_away_more_detections_than_the_maps_expect(sample):
    exposure = Exposure.of(true_map(sample, lens, 0.6) for lens in range(2))
    empty = dict.fromkeys(ExcessRow.__dataclass_fields__, 0) | {"log_m_hm": None, "log_m_cutoff": None, "f_sub": 0.01}
    fit = PseudoMassFunction.fit([ExcessRow(**empty | {"detected_error": 0.01})], exposure, "oracle", [0])
    assert fit.extra_detections.min() == pytest.approx(-exposure.expected([MassFunction()]).sum(), rel=0.05)
