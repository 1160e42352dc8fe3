"""One evidence evaluation on J0946+1006, beside PyAutoLens's Delaunay likelihood.

Both get the same image less its lens galaxy, noise, PSF, mask, lens, number of source pixels and 2×2 rays to a pixel.
PyAutoLens needs Python 3.12, so --python names an interpreter that has it and numba.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from records import record
from slacs import SLACS

from detector.fit import macro
from detector.imaging.smooth import ModelSettings, fit_cutout, remeshed
from detector.prepare.cutouts import Hints
from simlens.lens_table.rows import read_lens_table

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True)
    python = parser.parse_args().python
    torch.set_grad_enabled(False)
    (row,) = (row for row in read_lens_table(SLACS) if row.name == "J0946+1006")
    smooth = fit_cutout(
        row.load(), Hints(), ModelSettings(multipoles=0, source_pixels=(300,), regularisation="gradient")
    )[0]
    cutout, cells, lens = smooth.cutout, smooth.cutout.cells, macro.as_lens(smooth.parameters[None])
    x, y = (torch.tensor(axis)[..., None] for axis in cutout.grid)
    fitted = (((x - cells.x).abs() < cells.side / 2) & ((y - cells.y).abs() < cells.side / 2)).any(-1)
    arrays = {
        "image": cutout.observation.image[0].numpy() - cutout.background,
        "noise": cutout.observation.noise[0],
        "psf": cutout.observation.psf[0],
        "used": fitted & ~cutout.observation.mask[0],
        "lens": [lens.einstein_radius.item() * 0.05, lens.slope.item(), lens.x.item() * 0.05, lens.y.item() * 0.05],
    }
    for nodes in (300, 1000):
        best, times = remeshed(smooth, nodes=nodes), []
        for step in 0.01 * torch.randn(30, 8, dtype=torch.float64):
            begun = time.perf_counter()
            assert np.isfinite(best.moved(step).log_evidence)
            times.append(time.perf_counter() - begun)
        with tempfile.TemporaryDirectory() as folder:
            np.savez(Path(folder, "lens.npz"), **arrays, nodes=best.plane.mesh.nodes)
            subprocess.run([python, Path(__file__).absolute().with_name("autolens_peer.py")], cwd=folder, check=True)
            peer = json.loads(Path(folder, "times.json").read_text())
        ours, version = 1000 * np.median(times), peer.pop("version")
        values = {"image_pixels": int(arrays["used"].sum()), "cells": cells.x.shape[1], "simlens_ms": round(ours, 1)}
        values |= {f"{mode}_ms": round(1000 * seconds, 1) for mode, seconds in peer.items()}
        values |= {"ratio": round(1000 * min(peer.values()) / ours, 1), "autolens": version}
        record("evidence_speed", {"source_pixels": nodes}, values)
