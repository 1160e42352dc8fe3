"""Fitting each image only as hard as it needs: quickly for all, finely for suspects, and afresh where doubt remains."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from detector.fit.guess import LensFinder
from detector.fit.smooth import Estimate, SmoothFit, Stage, fit_smooth
from detector.neural.features import STATISTICS, Features
from detector.neural.fit_settings import FitSettings
from detector.prepare.pixels import LARGEST, Pixels
from simlens.observing.observation import Observation
from simlens.runtime.batch import Batch
from simlens.runtime.devices import batch_size, map_chunks

SUMMARY = STATISTICS + 4


@dataclass(frozen=True)
class StagedFit(Batch):
    """All that the fits found out about B images."""

    features: Features
    """Of the fit that counts."""
    suspect: Tensor
    """[B] true where that is a fine one."""
    rival_odds: Tensor
    """[B, 3] the log odds of the first two fits, and of the fine fit that lost, if there was one."""
    expected_centre: Tensor
    """[B, 2] where the fit was told to look."""
    noise_correlation: Tensor
    central_light: Tensor
    """[B, 2] by how many σ the lens's centre is brighter than 0.8 of its Einstein ring, and than 0.7 of any arc."""

    @property
    def summary(self) -> Tensor:
        """[B, SUMMARY] numbers for the network."""
        odds = (self.rival_odds.where(self.rival_odds.isfinite(), 100) / 3).asinh()
        return torch.cat([self.features.statistics, odds, self.suspect[:, None]], 1)


@dataclass(frozen=True)
class StagedFitter:
    """Fits images blind. Those that hold their lens galaxy have it subtracted first."""

    finder: LensFinder
    config: FitSettings

    def __call__(self, observation: Observation, thorough: bool = True) -> StagedFit:
        """Without `thorough`, every image stops after the quick stage."""
        return observation.grouped(observation.has_lens_light, lambda alike: self._fit(alike, thorough))

    def refit(self, alike: Observation) -> tuple[Pixels, SmoothFit]:
        """Fine fits, whole, of a few images that all hold their lens galaxy or of which none does."""
        pixels = self.finder.locate(Pixels.of(alike))[0]
        return pixels, fit_smooth(pixels, self(alike).features.estimate, self.config.fine, self.config.multipoles)

    def _fit(self, observation: Observation, thorough: bool) -> StagedFit:
        device, config = observation.image.device, self.config
        chunks = observation.split(_chunk(observation, 16, 2048))
        parts = list(zip(*map_chunks(self._quick, chunks, device), strict=True))
        pixels, guesses, quick = Pixels.join(parts[0]), torch.cat(parts[1]), Features.join(parts[2])

        def redone(features: Features, chosen: Tensor, fit: Callable[[Tensor], Features]) -> Features:
            if not len(rows := chosen.nonzero()[:, 0]):
                return features
            return features.updated(
                rows, Features.join(map_chunks(fit, rows.split(_chunk(observation, 6, 512)), device))
            )

        suspect = config.suspect.exceeded(quick) & thorough
        second = redone(quick, suspect, lambda rows: self._refined(pixels[rows], quick.estimate[rows], config.second))
        suspect = suspect & config.suspect.exceeded(second)
        fine = redone(second, suspect, lambda rows: self._refined(pixels[rows], second.estimate[rows], config.fine))
        doubted = suspect & config.restart.exceeded(fine)
        again = redone(fine, doubted, lambda rows: self._restarted(pixels[rows], guesses[rows]))
        # Of two fits that are about as good, the one that needs a subhalo less is the fair smooth model.
        lead = fine.misfit - again.misfit
        wins = ~again.failed & (fine.failed | (lead > 1) | ((lead > -1) & (again.log_odds < fine.log_odds)))
        winners = wins.nonzero()[:, 0]
        best = fine.updated(winners, again[winners])
        rivals = torch.stack([quick.log_odds, second.log_odds, fine.log_odds.where(wins, again.log_odds)], 1)
        return StagedFit(
            best, suspect, rivals, pixels.centre, pixels.correlation, _central_light(pixels, best.estimate)
        )

    def _quick(self, observation: Observation) -> tuple[Pixels, Tensor, Features]:
        config = self.config
        pixels, guesses = self.finder.locate(Pixels.of(observation))
        fit = fit_smooth(pixels, Estimate.starting(guesses[:, 0], config.multipoles), config.quick, config.multipoles)
        return pixels, guesses, Features.of(pixels, fit, config.probes)

    def _refined(self, pixels: Pixels, start: Estimate, stages: tuple[Stage, ...]) -> Features:
        return Features.of(pixels, fit_smooth(pixels, start, stages, self.config.multipoles), 2 * self.config.probes)

    def _restarted(self, pixels: Pixels, guesses: Tensor) -> Features:
        """From whichever of the other guesses leads to the best evidence."""
        config, others = self.config, guesses.shape[1] - 1
        image = torch.arange(len(pixels), device=guesses.device)
        each = image.repeat_interleave(others)
        starts = Estimate.starting(guesses[:, 1:].flatten(0, 1), config.multipoles)
        rivals = fit_smooth(pixels[each], starts, config.multistart, config.multipoles, ring=guesses[each, 0])
        evidence = rivals.log_evidence().view(-1, others)
        winner = evidence.where(evidence.isfinite(), -torch.inf).argmax(1)
        return self._refined(pixels, rivals.estimate[image * others + winner], config.final)


def _chunk(observation: Observation, cpu: int, gpu: int) -> int:
    """How many images are fitted at once. A GPU takes fewer of those that are larger than 128² pixels."""
    pixels = min(observation.image[0].numel(), LARGEST**2)
    return batch_size(observation.image.device, cpu, gpu * 128**2 // max(pixels, 128**2))


def _central_light(pixels: Pixels, estimate: Estimate) -> Tensor:
    radius, (x, y) = estimate.lens.einstein_radius[:, None, None], estimate.lens.centre.mT[..., None, None]
    planes = torch.stack([pixels.weight, pixels.weight * pixels.image])
    weight, flux = functional.avg_pool2d(planes, 2, divisor_override=1)
    squared = ((pixels.x[::2] + 0.5 - x) ** 2 + (pixels.y[::2, None] + 0.5 - y) ** 2) / radius**2
    zones = torch.stack([squared < 0.2, (squared - 1).abs() < 0.4])
    total = (weight * zones).sum((2, 3)) + 1e-9
    centre, ring = (flux * zones).sum((2, 3)) / total
    arcs = (flux / (weight + 0.3) * (squared > 0.6)).amax((1, 2))
    return (centre[:, None] - torch.stack([0.8 * ring, 0.7 * arcs], 1)) * total[0, :, None].sqrt()
