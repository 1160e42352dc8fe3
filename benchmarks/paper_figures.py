"""O'Riordan's figures and tables from the shipped results: writes docs/figures/, and prints the tables' rows."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps

from inference.forecast import Results
from inference.likelihoods.models import LOG_M_HM
from inference.likelihoods.pseudo_masses import PseudoMassLikelihood
from inference.likelihoods.rate_factor import RateFactor
from inference.likelihoods.survey import Survey
from inference.posterior.half_mode import AXIS_LABEL, Posterior
from sensitivity.excess.measurement import Excess
from sensitivity.maps.file import read_maps
from sensitivity.maps.map import Exposure, reach
from sensitivity.pseudo_mass import PseudoMassFunction, population_counts
from simlens import MassFunction
from simlens.runtime.results import Figure

FIGURES, MODELS = Path(__file__).parents[1] / "docs" / "figures", ("m1", "m2", "m3")
MASSES, MASS_LABEL = np.linspace(6, 11, 101), "log$_{10}$ M$_\\mathrm{max}$/M$_\\odot$"
PAPER_EXCESS = (1.39, 1.39, 1.36, 1.37, 1.34, 1.31, 1.24, 1.20, 1.14, 1.08, 1.05, 1.02)
PAPER_REACH = {"m1": (0.00313, 0.1202, 0.555), "m2": (0.00035, 0.0198, 0.190), "m3": (0.00049, 0.0097, 0.066)}
WARMTHS = {mass: colormaps["viridis"](i / 4.5) for i, mass in enumerate((None, 7, 8, 9, 10))}

maps = {model: list(read_maps(Results.shipped(model).sensitivity)) for model in MODELS}
exposures = {model: Exposure.of(maps[model]) for model in MODELS}
excesses = {model: Excess.load(Results.shipped(model).excess) for model in MODELS}
pseudos = {m: PseudoMassFunction.load(Results.shipped(m).folder / "pseudo_mass_function.json") for m in MODELS}


def label(log_m_hm):
    return "CDM" if log_m_hm is None else f"M$_\\mathrm{{hm}}$ = 1e{log_m_hm}"


def mass_functions(axes):
    for mass, colour in WARMTHS.items():
        low, middle, high = (
            np.outer(np.percentile(exposures["m1"].host_mass, [16, 50, 84]), MassFunction(0.01, mass).per_dex(MASSES))
            / 10
        )
        axes.semilogy(MASSES, middle, color=colour, label=label(mass))
        axes.fill_between(MASSES, low, high, color=colour, alpha=0.2, lw=0)
    axes.set(xlabel=MASS_LABEL, ylabel="Subhaloes per lens and 0.1 dex", title="Fig. 1: mass functions")


def sensitivities(axes):
    for colour, model in enumerate(MODELS):
        axes.semilogy(MASSES[40:], reach(maps[model], MASSES[40:]), f"C{colour}", label=model)
        axes.plot([9, 10, 11], PAPER_REACH[model], f"C{colour}x", label="Paper" if model == "m3" else None)
        lightest = min(np.nanmin(one.log_mass) for one in maps[model])
        print(f"Table 1, {model}: {lightest:.2f}. Its unrounded reach is in results/hidden_population_{model}.json.")
    axes.set(xlabel=MASS_LABEL, ylabel="Share of the area", ylim=(1e-5, 1), title="Fig. 2: sensitivity")


def excess(axes):
    excesses["m1"].draw(axes)
    axes.plot([5.5, *np.arange(6, 11.1, 0.5)], PAPER_EXCESS, "kx", label="Paper")
    axes.set_ylim(0.95, 1.9)
    axes.set_title("Table 2: m1's excess")
    for row, paper in zip(excesses["m1"].by_half_mode_mass, PAPER_EXCESS, strict=True):
        count = exposures["m1"].host_mass.mean() * MassFunction(0.01, row.log_m_hm).above()
        print(
            f"| {row.log_m_hm or 'CDM'} | {count:.1f} | {row.expected:.2f} | {row.detected:.2f} | {row.excess:.2f} ± "
            f"{row.excess_error:.2f} | {row.collective_excess:.2f} ± {row.collective_excess_error:.2f} | {paper:.2f} |"
        )


def cutoffs(axes, model):
    rows, exposure = [excesses[model].cold, *excesses[model].of_kind("cutoff")], exposures[model]
    functions = [MassFunction(0.01, None, cutoff) for cutoff in MASSES]
    mu, extra = exposure.expected(functions), population_counts(pseudos[model].samples, functions).mean(0)
    axes.plot(MASSES, -np.expm1(-mu).sum(1), "k--", label="Maps")
    axes.plot(MASSES, -np.expm1(-mu - np.outer(extra, exposure.host_mass)).sum(1), "C1", label="With μ$_\\mathrm{pop}$")
    points = np.array([(row.log_m_cutoff or 6, row.detected, row.detected_error) for row in rows]).T
    axes.errorbar(*points, fmt="o", capsize=3, label="Detected")
    axes.set(xlabel="log$_{10}$ of the cutoff", ylabel="Detections in 100 lenses", title=f"Figs 4 and 7: {model}")
    print(f"Table 3, {model}:", pseudos[model].summary())


def pseudo_masses(upper, lower):
    n, centre, width = pseudos["m1"].samples.T[..., None]
    boost = np.median(n * np.exp(-(((MASSES - centre) / width) ** 2)), 0)
    limits = np.concatenate([one.log_mass[np.isfinite(one.log_mass)] for one in maps["m1"]])
    for mass, colour in WARMTHS.items():
        counts = boost * MassFunction(0.01, mass).per_dex(MASSES) * exposures["m1"].host_mass.sum()
        upper.plot(MASSES, counts, color=colour, label=label(mass))
        ratios = np.random.default_rng(0).choice(MASSES, len(limits), p=counts / counts.sum()) - limits
        lower.hist(ratios, np.linspace(-5, 2, 29), density=True, histtype="step", color=colour, label=label(mass))
    upper.set(xlabel=MASS_LABEL, ylabel="μ$_\\mathrm{pop}$ per dex, 100 lenses", title="Fig. 5: pseudo-mass function")
    lower.set(
        xlabel="log$_{10}$ of mass over a random pixel's limit", ylabel="Density", title="Fig. 5: relative masses"
    )


def odds(axes, detections):
    """Detections fall on random lenses, by their chances in CDM."""
    exposure, random = exposures["m1"], np.random.default_rng(0)
    chance = exposure.expected([MassFunction()])[0] + 1e-9
    found = [np.isin(range(100), random.choice(100, detections, False, chance / chance.sum())) for _ in range(30)]
    terms = {
        "Maps alone": None,
        "Measured excess": RateFactor.of(excesses["m1"]),
        "μ$_\\mathrm{pop}$": PseudoMassLikelihood(pseudos["m1"]),
    }
    for colour, (name, term) in enumerate(terms.items()):
        curves = np.exp([Posterior(Survey(exposure, one).log_likelihood(0.01, term)).log_odds_vs_cdm for one in found])
        axes.semilogy(LOG_M_HM, np.median(curves, 0), f"C{colour}", label=name)
        axes.fill_between(LOG_M_HM, curves.min(0), curves.max(0), color=f"C{colour}", alpha=0.15, lw=0)
        print(f"Fig. 6, {detections} detections, {name}: odds for 1e10 {np.median(curves, 0)[80]:.3g}")
    axes.set(xlabel=AXIS_LABEL, ylabel="Odds against CDM", title=f"Fig. 6: {detections} detections in 100")


if __name__ == "__main__":
    figure = Figure(figsize=(13, 14), layout="constrained")
    grid = figure.subplots(4, 3)
    for draw, axes in zip((mass_functions, sensitivities, excess), grid[0], strict=True):
        draw(axes)
    for model, axes in zip(MODELS, grid[1], strict=True):
        cutoffs(axes, model)
    pseudo_masses(*grid[2, :2])
    for colour, model in enumerate(MODELS):
        rows = sorted(
            (row for row in excesses[model].of_kind("mass_function") if not row.log_m_hm), key=lambda row: row.f_sub
        )
        points = np.array([(row.f_sub, row.excess, row.excess_error) for row in rows]).T
        grid[2, 2].errorbar(*points, fmt=f"C{colour}o-", capsize=3, label=model)
    grid[2, 2].set(
        xscale="log",
        xlabel="f$_\\mathrm{sub}$",
        ylabel="Detected / expected",
        title="The CDM excess against f$_\\mathrm{sub}$",
    )
    grid[2, 2].set_xticks([0.003, 0.01, 0.03], ["0.003", "0.01", "0.03"])
    grid[2, 2].minorticks_off()
    odds(grid[3, 0], 0)
    odds(grid[3, 1], 10)
    grid[3, 2].remove()
    for axes in figure.axes:
        axes.legend(fontsize=8)
    figure.savefig(FIGURES / "hidden_population.png", dpi=80)
    pseudos["m1"].plot().savefig(FIGURES / "pseudo_mass_function.png", dpi=70)
