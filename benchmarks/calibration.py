"""Coverage and information of each likelihood, over 500 mock surveys of m1's held-out trials.

Run hidden_population.py m1 first.
"""

import numpy as np
from hidden_population import keys
from map_checks import benchmark_maps, benchmark_sample
from records import record, scratch

from inference.coverage import HeldOut
from sensitivity.commands import ExcessSettings
from sensitivity.excess.experiments import collect
from sensitivity.maps.map import Exposure
from simlens.runtime.settings import parse

if __name__ == "__main__":
    (sample, detector), maps = benchmark_sample(), benchmark_maps()
    results = collect(scratch("excess-m1"), parse(ExcessSettings, keys("m1")).experiments(), sample, detector, maps)
    held_out = HeldOut.of(results, Exposure.of(maps))
    for term in held_out.terms:
        odds, error = np.round(held_out.expected_log_odds(term, 9), 3)
        record("log_odds", {"likelihood": term}, {"cdm_vs_1e9": odds, "error": error})
    for term in held_out.terms:
        for f_sub in (0.01, None) if term in ("excess", "score_model") else (0.01,):
            for lenses in (100, 1000):
                covered, information = np.round(held_out.coverage(term, f_sub, lenses, 500), 3)
                key = {"likelihood": term, "f_sub": "known" if f_sub else "marginalised", "lenses": lenses}
                record("coverage", key, {"covered": covered, "information_nat": information})
