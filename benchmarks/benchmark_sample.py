"""Write the benchmark sample, the 100 lenses of seed 0, and print its percentiles beside the population's."""

from pathlib import Path

import numpy as np

from simlens import MassFunction, MockGenerator
from simlens.runtime.tables import write_table


def describe(mocks):
    scene = mocks.scene
    return {
        "z_lens": scene.geometry.z_lens,
        "z_source": scene.geometry.z_source,
        "einstein_radius": scene.lens.einstein_radius,
        "axis_ratio": scene.lens.axis_ratio,
        "source_radius": scene.source.half_light_radius,
        "source_flux": scene.source.flux,
        "signal_to_noise": mocks.signal_to_noise,
        "cdm_subhaloes": scene.host_mass * MassFunction().above(),
    }


if __name__ == "__main__":
    generator = MockGenerator(subhaloes="none")
    sample = generator(100)
    columns, population = describe(sample), describe(MockGenerator(subhaloes="none")(4000))
    rows = [
        {"galaxy": generator.library.names[galaxy]} | {name: f"{values[i]:.5g}" for name, values in columns.items()}
        for i, galaxy in enumerate(sample.scene.source.galaxy)
    ]
    write_table(Path(__file__).parent / "results" / "benchmark_sample.csv", list(rows[0]), rows)
    for name in columns:
        print(name, *(np.percentile(table[name], [16, 50, 84]).round(2) for table in (columns, population)))
    print("mean CDM subhaloes", *(float(table["cdm_subhaloes"].mean()) for table in (columns, population)))
