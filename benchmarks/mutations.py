"""Can the tests fail? Each slip below is made alone, in a temporary copy, and the tests named for it must then fail.

Run `python benchmarks/mutations.py`, or name some slips. The outcomes go to results/mutations.csv.
"""

import csv
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch  # noqa: F401  It is slow to load, so the forked processes inherit it.

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results" / "mutations.csv"


class Slip(NamedTuple):
    """`right` becomes `wrong` in the one place that holds it. The names of the tests that must fail contain `test`."""

    name: str
    right: str
    wrong: str
    test: str


BY_TEST_FILE = {
    "simlens/profiles/test_profiles.py": [
        Slip("truncation_factor", "tau**2 / (tau**2 + 1) ** 2 *", "1 / (tau**2 + 1) *", "haloes_match"),
        Slip("isothermal_host_mass", "radius_ratio ** (1 - slope)", "radius_ratio**-1", "host_mass"),
        Slip(
            "multipole_angle",
            "polar.sin(), axis_ratio * polar.cos()",
            "polar.sin(), polar.cos()",
            "isothermal_multipoles",
        ),
    ],
    "simlens/dark_matter/test_concentration.py": [
        Slip("cold_radius_exponent", "1.607 / 3.607", "1.607 / 3.67", "relations"),
        Slip("moline_factor", "np.sqrt(2 / concentration)", "np.sqrt(1 / concentration)", "relations"),
    ],
    "simlens/lensing/test_cosmology.py": [
        Slip("curvature_sign", "sqrt(-self.curvature)", "sqrt(self.curvature)", "match_astropy"),
        Slip(
            "distances_subtracted",
            "= self.angular_diameter(near, far) /",
            "= (self.angular_diameter(0, far) - lens) /",
            "match_astropy",
        ),
    ],
    "simlens/dark_matter/test_mass_function.py": [
        Slip("half_mode_factor", "1.1 * half_mode_mass", "half_mode_mass", "table_2"),
        Slip("relic_exponent", "(-1 / 3.33)", "(-1 / 3)", "relic"),
    ],
    "simlens/dark_matter/test_subhaloes.py": [
        Slip("warm_concentration", ") ** 0.17", ") ** 0.15", "concentration_options"),
        Slip("scatter_in_e_folds", "10 ** random.normal(", "np.e ** random.normal(", "concentration_options"),
    ],
    "simlens/observing/test_render.py": [
        Slip(
            "read_noise_unsquared",
            "(self.read_noise / self.exposure) ** 2",
            "self.read_noise / self.exposure**2",
            "noise_in_its_units",
        ),
        Slip(
            "galaxy_without_noise",
            "(noise, self._variance(counts,",
            "(noise, self._variance(arcs,",
            "down_to_its_noise",
        ),
        Slip("source_shot_noise", "/ (2 * exposure)", "/ exposure", "total_signal_to_noise"),
        Slip("correlated_variance", "(1 + 2 * spill**2)", "(1 + spill**2)", "correlated_noise"),
    ],
    "detector/imaging/test_evidence.py": [
        Slip("prior_strength", "self.coefficient * factor**0.5", "self.coefficient * factor", "dense_gaussian"),
        Slip("occam_factor_doubled", "dim2=2)).log().sum(1)", "dim2=2)).square().log().sum(1)", "dense_gaussian"),
        Slip(
            "lens_prior_doubled",
            "+ self.offset.square().sum(1))",
            "+ 2 * self.offset.square().sum(1))",
            "gaussian_prior",
        ),
        Slip(
            "shape_unchecked", "free.delta_log_evidence >= WORTH", "best.delta_log_evidence >= WORTH", "each_criterion"
        ),
        Slip("evidence_threshold", "THRESHOLD = 50.0", "THRESHOLD = 40.0", "each_criterion"),
        Slip(
            "any_correction_suffices", "float(min(clump.significance", "float(max(clump.significance", "each_criterion"
        ),
        Slip("deprojection_angle", "shares * np.arccos(", "shares * np.arcsin(", "deprojection"),
    ],
    "detector/fit/test_fit.py": [
        Slip("signal_in_filter_noise", "response[:, 1:].square()", "response.square()", "filters_noise"),
    ],
    "detector/fit/test_parts.py": [
        Slip("ripple_order", "(squared + _CORE**2)) / order**2", "(squared + _CORE**2)) / order", "their_potential"),
        Slip("band_turn_sign", "(1j * angle).exp() + centre", "(-1j * angle).exp() + centre", "bands_rays"),
    ],
    "detector/prepare/test_light_and_noise.py": [
        Slip("whitened_twice", "clip(min=_DEEPEST) ** -0.5", "clip(min=_DEEPEST) ** -1", "whitening"),
    ],
    "detector/test_calibration.py": [
        Slip("unscored_lenses_dropped", "cls(len(scores),", "cls(len(scored),", "without_a_score"),
        Slip("one_sided_sigma", "math.log(2) + float(log_ndtr", "float(log_ndtr", "tail_fit"),
        Slip("tail_median", "np.mean(self.top_scores", "np.median(self.top_scores", "tail_fit"),
    ],
    "detector/imaging/test_scan.py": [
        Slip("prior_volume_sign", "1.5 + math.log(volume", "1.5 - math.log(volume", "lightest_detectable"),
    ],
    "sensitivity/maps/test_completeness.py": [
        Slip("crossing_sign", "[first] - overshoot", "[first] + overshoot", "crosses"),
    ],
    "sensitivity/maps/test_map.py": [
        Slip("exposure_rounds_down", "np.bincount(node + 1,", "np.bincount(node,", "any_limit"),
        Slip("reach_by_length", "one.pixel_scale**2 for one", "one.pixel_scale for one", "several_maps"),
    ],
    "sensitivity/excess/test_measurement.py": [
        Slip("false_positives_in_factor", "(mu, detected - false_positives)", "(mu, detected)", "row_follows"),
        Slip("false_positives_in_control", "found - haloes * self.false_rate,", "found,", "row_follows"),
        Slip("map_errors_added_linearly", "np.linalg.norm(mu * exposure", "np.sum(mu * exposure", "row_follows"),
    ],
    "inference/likelihoods/test_likelihoods.py": [
        Slip(
            "false_chance_as_rate",
            '-np.log1p(-self.exposure.column("FPRATE"))',
            'self.exposure.column("FPRATE")',
            "is_missed",
        ),
        Slip(
            "joint_term_linear",
            "nodes.ravel() ** np.arange(3)",
            "nodes.ravel() ** np.array([0, 1, 1])",
            "highest_event",
        ),
        Slip(
            "mean_host_mass",
            "np.outer(extra, survey.exposure.host_mass)",
            "np.outer(extra, survey.exposure.host_mass.mean())",
            "in_proportion",
        ),
    ],
    "inference/posterior/test_half_mode.py": [
        Slip("lognormal_median", "at(edges)) - width**2 / 2", "at(edges))", "marginalised"),
        Slip(
            "interval_of_95",
            "return self.quantile(0.05), self.quantile(0.95)",
            "return self.quantile(0.025), self.quantile(0.975)",
            "gaussian_likelihood",
        ),
        Slip(
            "f_sub_profiled",
            "logsumexp(self.joint, 1) - np.log(self.joint.shape[1])",
            "self.joint.max(1)",
            "marginalised",
        ),
    ],
    "inference/posterior/test_power_law.py": [
        Slip("jeffreys_sign", "_JEFFREYS = LOG_F", "_JEFFREYS = -LOG_F", "gamma"),
        Slip("mass_error_in_dex", "mass * error * math.log(10)", "mass * error", "error_in_dex"),
    ],
    "simlens/dark_matter/test_population.py": [
        Slip("field_counts_with_h", "(h / 1e3) ** 3", "(1 / 1e3) ** 3", "counts_are"),
        Slip("cone_that_closes", "(einstein_radii - bent) *", "einstein_radii * (1 - bent) *", "counts_are"),
        Slip("warm_by_m_max", "radius * _warmth(m200,", "radius * _warmth(own.mass,", "wider_by"),
    ],
    "simlens/lensing/test_multi_plane.py": [
        Slip("lever_without_expansion", " * (1 + both.z_lens))", ")", "heavy_haloes"),
    ],
    "sensitivity/maps/test_layers.py": [
        Slip("satellites_counted", "+ dark * _below(", "+ _below(", "integrated_over"),
        Slip("warm_haloes_denser", "offset = -np.log10(warm", "offset = np.log10(warm", "integrated_over"),
    ],
}
SLIPS = {slip.name: (file, slip) for file, slips in BY_TEST_FILE.items() for slip in slips}


def copy_project(folder):
    """Laid out as an installation is."""
    for name in (
        "simlens",
        "detector",
        "sensitivity",
        "inference",
        "tests",
        "benchmarks",
        "simlens/conf",
        "simlens/scripts",
    ):
        shutil.copytree(ROOT / Path(name).name, folder / name)
    shutil.copy(ROOT / "pyproject.toml", folder)


def place_of(name, folder):
    file, slip = SLIPS[name]
    package = Path(file).parts[0]
    paths = [path for path in (folder / package).rglob("*.py") for _ in range(path.read_text().count(slip.right))]
    if len(paths) != 1:
        sys.exit(f"{name}: `{slip.right}` occurs {len(paths)} times in {package}. Update the slip to match once.")
    return paths[0]


def run_tests(folder, names):
    """pytest's exit code and its log, from a process of its own."""

    def run():
        os.chdir(folder)
        sys.path.insert(0, str(folder))
        sys.dont_write_bytecode = True  # Cached code can outlive a quick edit that keeps a file's size.
        with (folder / "log").open("w") as log:
            os.dup2(log.fileno(), 1)
        files, words = {f"tests/{SLIPS[name][0]}" for name in names}, [SLIPS[name][1].test for name in names]
        sys.exit(pytest.main(["-xq", "--tb=short", "-k", " or ".join(words), *sorted(files)]))

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    return process.exitcode, (folder / "log").read_text()


def outcome(name, folder):
    slip, path = SLIPS[name][1], place_of(name, folder)
    source = path.read_text()
    path.write_text(source.replace(slip.right, slip.wrong))
    code, log = run_tests(folder, [name])
    path.write_text(source)
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        sys.exit(f"{name}: its tests could not be run.\n{log}")
    failed = next((re.split(r"[\[ ]", line)[1] for line in log.splitlines() if line.startswith("FAILED")), "")
    return {"slip": name, "file": path.relative_to(folder), "caught": bool(failed), "caught_by": failed}


def main(names):
    if unknown := set(names) - set(SLIPS):
        sys.exit(f"There is no slip {min(unknown)}. Choose from {', '.join(SLIPS)}.")
    rows = {row["slip"]: row for row in csv.DictReader(RESULTS.read_text().splitlines())} if RESULTS.exists() else {}
    with tempfile.TemporaryDirectory() as temporary:
        copy_project(folder := Path(temporary))
        for name in names:
            place_of(name, folder)
        code, log = run_tests(folder, names)
        if code:
            sys.exit(f"The tests fail without any slip.\n{log}")
        for name in names:
            rows[name] = outcome(name, folder)
            print(name, rows[name]["caught_by"] or "NOT CAUGHT", flush=True)
    with RESULTS.open("w") as file:
        writer = csv.DictWriter(file, ["slip", "file", "caught", "caught_by"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[name] for name in SLIPS if name in rows)
    return not all(rows[name]["caught"] for name in names)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(SLIPS)))
