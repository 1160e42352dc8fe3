"""The significance that a subhalo would have about the true smooth lens, were the response linear.

The subhalo's signal comes from the true source's gradient. The source, on a 20² grid with the regularisation that the
evidence prefers, and the lens, with the fit's priors, are marginalised.
"""

from dataclasses import replace

import torch
from torch.nn import functional

from detector.fit import macro
from detector.fit.matched_filter import templates
from detector.fit.projection import Projection
from detector.fit.smooth import Estimate, Stage, fit_smooth
from detector.prepare.pixels import Pixels
from simlens import Renderer, Subhaloes
from simlens.lensing.halo_field import AngularHaloes

STAGES = (
    Stage(cells=(176, 64, 56), source_size=14, steps=2, loosening=0.2),
    Stage(cells=(256, 140, 220), source_size=20, steps=1, loosening=1),
)


def true_gradient(mock, instrument, cells):
    """[1, 2, P] of the source, before the PSF, in sky noise per pixel."""
    scene, step = mock.scene[[0] * 4], 0.02
    shift = step * instrument.pixel_scale * torch.tensor([[-1.0, 1, 0, 0], [0, 0, -1, 1]])
    source = replace(scene.source, x=scene.source.x + shift[0], y=scene.source.y + shift[1])
    sharp = Renderer(replace(instrument, psf=((1.0,),)), "cpu").image(replace(scene, source=source))
    slopes = (sharp[::2] - sharp[1::2]) / (2 * step * mock.observation.noise.median())
    places = torch.stack([2 * cells.x / sharp.shape[2], 2 * cells.y / sharp.shape[1]], -1)
    return functional.grid_sample(slopes[None], places[:, None], align_corners=False)[:, :, 0]


@torch.no_grad()
def significance(mock, instrument, places, masses, levels):
    """[levels of multipole, masses, N] for a batch of one, at `places` [N, 2] in Einstein radii from the lens."""
    pixels, truth = Pixels.of(mock.observation), macro.as_parameters(mock.scene.lens, instrument.pixel_scale)
    fit = fit_smooth(pixels, Estimate.starting(truth, 0), STAGES, 0)
    cells, truth = fit.lensed.cells, Estimate.starting(truth, 1)
    fit = replace(fit, estimate=truth, gradient=true_gradient(mock, instrument, cells))
    landing, slopes = macro.linearised(truth.parameters, cells.x, cells.y)
    moves = torch.cat([slopes, macro.multipole_moves(truth.parameters, cells.x, cells.y)], 1)
    offset = landing - (landing * fit.lensed.placed.share[:, None]).sum(2, keepdim=True)
    affine = functional.pad(offset, [0, 0, 0, 1], value=float(fit.lensed.placed.radius))
    free = 3 * (affine[:, :, None] * fit.lensed.gradient[:, None]).flatten(1, 2)

    haloes = AngularHaloes.of(Subhaloes.of(masses, 0, 0), mock.scene.geometry).to("cpu", torch.float32)
    radius = float(mock.scene.lens.einstein_radius)
    scales, strengths = haloes.scale[0] / radius, haloes.strength[0] / radius**2
    shapes = templates(fit, places.repeat(len(masses), 1)[None], scales.repeat_interleave(len(places)))
    results = []
    for level in levels:
        width = macro.prior(pixels.pixel_scale, level)[1]
        lens = (moves[:, : width.shape[1]] * fit.lensed.gradient[:, None]).sum(2) * width[..., None]
        responses = torch.cat([lens, free], 1) @ cells.blur
        projection = Projection.of(fit.lensed.inversion, cells.data, responses, torch.zeros(responses.shape[:2]))
        results.append(projection.test(shapes)[1].view(len(masses), -1) * strengths[:, None])
    return torch.stack(results)
