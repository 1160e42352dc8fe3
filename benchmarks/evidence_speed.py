"""One evidence evaluation on J0946+1006, beside PyAutoLens's Delaunay likelihood.

Both get the same image less its lens galaxy, noise, PSF, mask, lens, number of source pixels and 2×2 rays to a pixel.
PyAutoLens needs Python 3.12, so --python names an interpreter that has it and numba.
"""

import argparse
import json
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from records import record
from slacs import SLACS

from detector.fit.description import band_fit, mass_fit
from detector.fit.modeller import fit_model
from detector.fit.settings import ModelSettings
from detector.prepare.cutouts import Hints
from simlens.lens_table.rows import read_lens_table

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True)
    python = parser.parse_args().python
    torch.set_grad_enabled(False)
    (row,) = (row for row in read_lens_table(SLACS) if row.name == "J0946+1006")
    config = ModelSettings(multipoles=0, source_pixels=(300,), regularisation="gradient", supersampling=2)
    smooth = fit_model([(row.load(), Hints())], config).model
    band, lens, cells = band_fit(smooth, 0), mass_fit(smooth, config), smooth.solution.layers[0].cells
    arrays = {
        "image": band.observation.image[0].numpy() - band.galaxy - band.foreground,
        "noise": band.observation.noise[0],
        "psf": band.observation.psf[0],
        "used": smooth.fitted(0) & ~band.observation.mask[0].numpy(),
        "lens": [lens.einstein_radius, lens.slope, smooth.centre.real * 0.05, smooth.centre.imag * 0.05],
    }
    for nodes in (300, 1000):
        best, times = smooth.recut(smooth.views, replace(smooth.detail, nodes=nodes), same_cells=True).solution, []
        for step in 0.01 * best.mass.width * torch.randn(30, *best.parameters.shape):
            begun = time.perf_counter()
            assert replace(best, parameters=best.parameters + step).log_posterior.isfinite()
            times.append(time.perf_counter() - begun)
        with tempfile.TemporaryDirectory() as folder:
            np.savez(Path(folder, "lens.npz"), **arrays, nodes=best.lensed[0].prior.nodes)
            subprocess.run([python, Path(__file__).absolute().with_name("autolens_peer.py")], cwd=folder, check=True)
            peer = json.loads(Path(folder, "times.json").read_text())
        ours, version = 1000 * np.median(times), peer.pop("version")
        values = {"image_pixels": int(arrays["used"].sum()), "cells": cells.x.shape[1], "simlens_ms": round(ours, 1)}
        values |= {f"{mode}_ms": round(1000 * seconds, 1) for mode, seconds in peer.items()}
        values |= {"ratio": round(1000 * min(peer.values()) / ours, 1), "autolens": version}
        record("evidence_speed", {"source_pixels": nodes}, values)
