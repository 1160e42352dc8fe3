"""How good the modeller's lenses and errors are. SIMLENS_DATA names the folder with the real lenses.

real       `simlens model` on survey/ and slacs_wide/, against the published Einstein radii.
others     The JWST ring in its four bands at once, and the Euclid lens.
repeats    Two bands, or two reductions, of the same real lens: their differences in units of the errors.
coverage   Mocks under real conditions: how often the 68% intervals hold the truth. They have no dark haloes, whose
           mass the measured Einstein radius would include and the true one would not.
null       The negative peaks of mocks that are matched to SLACS, against those of `real`.
"""

import argparse
import itertools
import os
import time
import zlib
from pathlib import Path

import numpy as np
from matched_mocks import slacs_like
from records import FOLDER, record, scratch
from scipy import stats

import simlens as sl
from detector.modelling.command import model
from simlens.lens_table import read_lens_table
from simlens.runtime.tables import read_table, write_table

DATA = Path(os.environ["SIMLENS_DATA"])
MEASURED = ("einstein_radius", "slope", "axis_ratio", "shear_1", "shear_2")
KEPT = (*(key + end for key in MEASURED for end in ("", "_error")), "peak_sigma", "negative_peak_sigma")
BLOCK = 20


def is_held_out(name):
    """These lenses were not looked at while the modeller was made."""
    return zlib.crc32(name.encode()) % 3 == 0


def real(options):
    rows, begun = [], time.perf_counter()
    for sample in ("survey", "slacs_wide"):
        table = DATA / sample / "lenses.csv"
        found = read_table(model(input=table, figures=False, out=scratch(f"model-{sample}").folder), [])
        for ours, theirs in zip(found, read_table(table, []), strict=True):
            labels = {"sample": sample, "name": ours.text("name"), "held_out": is_held_out(ours.text("name"))}
            labels |= {"status": ours.text("status"), "published_radius": theirs.number("published_radius")}
            numbers = {key: round(ours.number(key, np.nan), 4) for key in KEPT}
            rows.append(labels | numbers | {"freedoms": ours.label("freedoms")})
    seconds = (time.perf_counter() - begun) / len(rows)
    write_table(FOLDER / "model_real.csv", list(rows[0]), rows)
    for label, some in (("all", rows), ("held out", [row for row in rows if row["held_out"]])):
        ok = [row for row in some if row["status"] == "ok"]
        right = sum(abs(row["einstein_radius"] / row["published_radius"] - 1) <= 0.1 for row in ok)
        peaks = np.array([row["negative_peak_sigma"] for row in ok if row["sample"] == "slacs_wide"])
        values = {"lenses": len(some), "ok_and_right": right, "ok_and_wrong": len(ok) - right}
        values |= {"ok_in_slacs_wide": len(peaks), "negative_peak_over_5": int((peaks > 5).sum())}
        record("model_summary", {"sample": label}, values | {"seconds_a_lens": round(seconds, 2)})


def others(options):
    for folder in ("jwst_ring", "euclid_q1"):
        (row,) = read_table(model(input=DATA / folder / "lenses.csv", out=scratch(f"model-{folder}").folder), [])
        numbers = {key: round(row.number(key, np.nan), 4) for key in KEPT}
        record("model_others", {"name": row.text("name")}, {"status": row.text("status")} | numbers)


def repeats(options):
    bands = read_lens_table(DATA / "survey" / "all_bands.csv")
    names = [row.name for row in bands]
    wide = {row.name: row for row in read_lens_table(DATA / "slacs_wide" / "lenses.csv")}
    rows = [row for row in bands if names.count(row.name) > 1 or row.name in wide]
    rows += [row for name, row in wide.items() if name in names]
    # Rows that share a name would be fitted together, so each call has one row of every lens.
    turns, fits = [sum(one.name == row.name for one in rows[:index]) for index, row in enumerate(rows)], []
    for turn in range(max(turns) + 1):
        some = [row for row, its in zip(rows, turns, strict=True) if its == turn]
        fits += [(row, one) for row, one in zip(some, sl.model_lenses(some), strict=True) if one.status == "ok"]
    pulls = {"bands": [], "reductions": []}
    for (row, ours), (other, theirs) in itertools.combinations(fits, 2):
        if row.name == other.name and ((row.band and other.band) or {row.band, other.band} == {"", "F814W"}):
            # The reductions' axes differ, so the shear's size is compared.
            (first, error), (second, its_error) = _invariants(ours.mass), _invariants(theirs.mass)
            pulls["bands" if row.band and other.band else "reductions"].append(
                (first - second) / np.hypot(error, its_error)
            )
    for kind, values in pulls.items():
        scatter = dict(zip((*MEASURED[:3], "shear"), np.percentile(np.abs(values), 68.3, 0).round(2), strict=True))
        record("model_repeats", {"between": kind}, {"pairs": len(values)} | scatter)


def _invariants(mass):
    shear = np.array([mass.shear_1, mass.shear_2])
    size = np.hypot(*shear)
    errors = [*(mass.errors[key] for key in MEASURED[:3]), np.sqrt(shear @ mass.covariance[4:6, 4:6] @ shear) / size]
    return np.array([mass.einstein_radius, mass.slope, mass.axis_ratio, size]), np.array(errors)


def _modelled(name, make, count):
    """For mocks, by column: whether each is ok, what was fitted and what is true."""

    def block(index):
        mocks = make(index)
        table = sl.model_lenses(mocks).table()
        truth = {f"true_{key}": getattr(mocks.scene.lens, key).numpy() for key in MEASURED}
        return {key: np.array(table[key], float) for key in KEPT} | truth | {"status": np.array(table["status"], "U32")}

    return scratch(name).gather("lenses", count, BLOCK, block)


def coverage(options):
    generator = sl.MockGenerator(conditions="real", subhaloes="none", split=options.split, seed=options.seed)
    found = _modelled(f"coverage-{options.split}-{options.seed}", generator, options.lenses)
    ok = found["status"] == "ok"
    wrong = abs(found["einstein_radius"] / found["true_einstein_radius"] - 1)[ok] > 0.1
    print(*zip(*np.unique(found["status"], return_counts=True), strict=True))
    for key in MEASURED:
        miss, error = (found[key] - found[f"true_{key}"])[ok], found[f"{key}_error"][ok]
        values = {"lenses": len(ok), "ok": ok.sum(), "ok_and_wrong": wrong.sum()}
        values |= {f"within_{n}_sigma": (abs(miss) < n * error).mean().round(3) for n in (1, 2)}
        values |= {"median_error": np.median(error).round(4), "median_bias": np.median(miss).round(4)}
        (record if options.split == "test" else print)("model_coverage", {"parameter": key}, values)


def null(options):
    rows = [row for row in read_table(FOLDER / "model_real.csv", []) if row.text("sample") == "slacs_wide"]
    rows = [row for row in rows if row.text("status") == "ok" and row.text("name") != "J0946+1006"]
    samples = {"real": np.array([row.number("negative_peak_sigma") for row in rows])}
    for label, log_m_hm in (("cold", None), ("warm", 10)):
        found = _modelled(
            f"null-{label}-{options.seed}",
            lambda index, log_m_hm=log_m_hm: slacs_like(index, options.seed, log_m_hm=log_m_hm),
            options.lenses,
        )
        samples[label] = found["negative_peak_sigma"][found["status"] == "ok"]
    for label, peaks in samples.items():
        values = dict(zip(("p16", "median", "p84"), np.percentile(peaks, [16, 50, 84]).round(2), strict=True))
        chance = round(stats.ks_2samp(samples["real"], peaks).pvalue, 3)
        record(
            "model_null",
            {"sample": label},
            {"lenses": len(peaks), **values, "over_5": (peaks > 5).sum(), "p_value": chance},
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (real, others, repeats, coverage, null)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--lenses", type=int, default=500, help="mocks, for coverage and null")
    parser.add_argument("--seed", type=int, default=41)
    parser.add_argument("--split", default="test", help="only the test split's coverage is recorded")
    options = parser.parse_args()
    parts[options.part](options)
