"""Measuring a map together with its layers, from verdicts on haloes of every redshift and concentration.

One `Completeness` covers them all. Its ladder is of *equivalent* masses: that of the median subhalo which deflects as
strongly. That only puts the layers on a common scale. How much easier or harder each kind of halo really is to
detect is learned from its own verdicts.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy.spatial import KDTree

from detector.detections import Detector
from sensitivity.maps.adaptive import MapSearch, log_prediction, representative
from sensitivity.maps.completeness import Completeness, Sites
from sensitivity.maps.layers import BLIND, CELLS, OFFSETS, MapLayers, cell_centres
from simlens.dark_matter import field, galaxies
from simlens.dark_matter.halo_list import HaloList, subhalo_m200
from simlens.dark_matter.mass_function import LOG_MASS_RANGE, MassFunction
from simlens.lensing.halo_field import AngularHaloes
from simlens.lensing.multi_plane import angular
from simlens.lensing.ray_tracing import Plan, smooth_deflection
from simlens.lensing.scene import Scene
from simlens.profiles.haloes import R_MAX_PER_SCALE

_LADDER = np.linspace(7, 13, 31)
_MASSES = np.linspace(3, 17, 57)
"""Own masses, at which each layer's equivalent ones are found."""
_SCALES = np.geomspace(0.003, 20, 14)
"""Arcsec: the scale radii at which the detector predicts."""
_PRIOR = {
    "field halo": (-0.7, 1.0),
    "in front": (-2.0, 2.0),
    "behind": (-2.5, 2.0),
    "behind, squared": (-2.5, 2.0),
    "concentration": (-0.3, 0.7),
    "collapsed": (0.0, 2.5),
}
"""The mean and width, in logits, of what each property adds to the detector's prediction.

The means are about those that `m1` gives on lenses with training galaxies.
"""


class LayeredSearch(MapSearch):
    """Its sites are the map's pixels, and then the cells of each layer."""

    variance_per_count = 1e-3

    def _completeness(self, detector: Detector) -> Completeness:
        model, self.line = self.sample.dark_matter, self.sample.sightlines[[self.lens]]
        self.shape = 1 + (model.name == "sidm"), self.line.plane_count, len(OFFSETS)
        self.kind, self.plane, self.offset = np.indices(self.shape).reshape(3, -1)
        self.median = int(np.ravel_multi_index((0, self.line.lens_plane, 1), self.shape))
        self.empty = self._described(np.empty(0))
        self.log_mass, strength, scale = self._ladders()
        top = np.where(self.plane == self.line.lens_plane, LOG_MASS_RANGE[1], field.LOG_MASS[-1])
        self.last_step = (self.log_mass <= top[:, None] + 0.1).sum(1).clip(min=1) - 1

        typical = np.exp(np.interp(np.log(_SCALES), *np.log([scale[self.median], strength[self.median]])))
        response = self._predicted(detector, typical, _SCALES)
        unit = np.zeros((1, len(self.x))) if response is None else np.log(response / typical[:, None] + 1e-30)
        centres, inside = cell_centres()
        self.cells, radius = centres[inside], self.line.radius()[0]
        pixels = [self._seen_at(plane, unit[len(unit) // 2]) for plane in range(self.line.plane_count)]
        self.layer = np.r_[np.full(len(self.x), self.median), np.arange(len(self.plane)).repeat(len(self.cells))]
        pixel = np.concatenate([np.arange(len(self.x)), *(pixels[plane] for plane in self.plane)])
        offsets = np.r_[self.place * self.host.einstein_radius, np.outer(radius[self.plane], self.cells).ravel()]
        self.position = complex(self.host.x, self.host.y) + offsets

        prediction = np.outer(_LADDER - 10, np.ones(len(pixel)))
        if response is not None:
            place = np.interp(np.log(scale), np.log(_SCALES), np.arange(len(_SCALES)))[self.layer].T
            node = place.astype(int).clip(max=len(_SCALES) - 2)
            at_scale = unit[node, pixel] + (unit[node + 1, pixel] - unit[node, pixel]) * (place - node)
            prediction = log_prediction(np.exp(at_scale) * strength[self.layer].T)
        lever = self.line.planes.lever.numpy()[0, self.plane]
        in_front, behind = (1 - 1 / lever).clip(min=0), (1 - lever).clip(min=0)
        properties = self.plane != self.line.lens_plane, in_front, behind, behind**2, self.offset - 1, self.kind
        features = np.column_stack(properties).astype(np.float32)[self.layer]
        self.above = self._numbers_above()
        return Completeness(
            prediction, self.place, _LADDER, Sites(pixel, features, *zip(*_PRIOR.values(), strict=True))
        )

    def _haloes(self, layer: np.ndarray, log_mass: np.ndarray, position: np.ndarray) -> HaloList:
        """Dark ones, all in one image."""
        zero, shape = np.zeros(len(layer)), OFFSETS[self.offset[layer]]
        where = zero.astype(int), self.plane[layer]
        return HaloList(*where, 10**log_mass, position.real, position.imag, shape, zero, self.kind[layer] > 0)

    def _ladders(self) -> list[np.ndarray]:
        """[layers, steps] the own log mass, strength and scale of haloes whose equivalent masses are `_LADDER`."""
        layer, log_mass = (axis.ravel() for axis in np.meshgrid(np.arange(len(self.plane)), _MASSES, indexing="ij"))
        scene = self.sample.populated([self.lens], [self._haloes(layer, log_mass, 0 * log_mass)])
        assert scene.subhaloes is not None and scene.field_haloes is not None
        kinds = list[np.ndarray]()
        for own, outside in zip(
            AngularHaloes.by_profile(scene.subhaloes, scene.geometry), angular(scene.field_haloes), strict=True
        ):
            both = AngularHaloes.join([outside[: self.line.lens_plane], own, outside[self.line.lens_plane :]])
            # The prediction is for NFW haloes. A collapsed one is like a very small one, and others like theirs.
            scale = both.scale * (1 if kinds else own.profile.radius_per_scale / R_MAX_PER_SCALE)
            values = torch.stack([both.strength, scale]).unflatten(2, (self.shape[0], -1))[:, :, len(kinds)]
            kinds.append(values.reshape(2, -1, len(_MASSES)).log().numpy())
        strength, scale = np.concatenate(kinds, 1)
        pull = np.maximum.accumulate(strength - scale, 1)
        wanted = np.interp(_LADDER, _MASSES, pull[self.median])
        log_mass = np.array([np.interp(wanted, pull[layer], _MASSES) for layer in range(len(pull))])
        rows = ([np.interp(log_mass[i], _MASSES, table[i]) for i in range(len(table))] for table in (strength, scale))
        return [log_mass, *map(np.exp, rows)]

    def _seen_at(self, plane: int, response: np.ndarray) -> np.ndarray:
        """The pixel in which each cell of `plane` is seen. Of several images, it is the most sensitive."""
        scene, radius = self.sample.scene[self.lens].to("cpu", torch.float64), self.line.radius()[0, plane]
        bent, plan = max(0, 1 - float(self.line.planes.lever[0, plane])), Plan.of(scene)
        x, y = (torch.from_numpy(axis)[None, None] for axis in (self.x, self.y))
        across, up = (part.numpy().ravel() for part in smooth_deflection(scene.lens, x, y, plan.terms, plan.harmonics))
        crossing = (self.place * self.host.einstein_radius - bent * (across + 1j * up)) / radius
        points, cells = (np.column_stack([one.real, one.imag]) for one in (crossing, self.cells))
        pixel = KDTree(points).query(cells)[1]
        if bent:
            distance, cell = KDTree(cells).query(points)
            order = np.flatnonzero(distance < 2 / CELLS)
            order = order[response[order].argsort(stable=True)[::-1]]
            reached, first = np.unique(cell[order], return_index=True)
            pixel[reached] = order[first]
        return pixel

    def _numbers_above(self) -> np.ndarray:
        """[layers, steps] the haloes in one cell that are heavier than each step, in CDM at f_sub = 0.01."""
        tails = [self.empty.tail(plane, MassFunction(), self.host.mass) for plane in range(self.line.plane_count)]
        above = [np.interp(log_mass, *tails[plane]) for plane, log_mass in zip(self.plane, self.log_mass, strict=True)]
        shares = self.empty.kind_shares[self.kind] * self.empty.band_shares[self.offset]
        return np.array(above) * shares[:, None] / len(self.cells)

    def _by_layer(self, limits: np.ndarray) -> np.ndarray:
        """[layers, draws, cells]."""
        return limits[:, len(self.x) :].reshape(len(limits), len(self.plane), -1).swapaxes(0, 1)

    def _counts(self, limits: np.ndarray) -> np.ndarray:
        layers = zip(self._by_layer(limits), np.log(self.above + 1e-30), strict=True)
        return np.hstack([np.exp(np.interp(own, _LADDER, above)) for own, above in layers])

    def _shares(self, limits: np.ndarray) -> np.ndarray:
        """A quarter of the calls go to the map itself."""
        groups = super()._counts(limits[:, : len(self.x)]).mean(0) + 1e-30, self._counts(limits).mean(0)
        shares = [0.85 * counts / counts.sum() + 0.15 / len(counts) for counts in groups]
        return np.r_[0.25 * shares[0], 0.75 * shares[1]]

    def _scene(self) -> Scene:
        layer = self.layer[self.site]
        self.step = np.minimum(self.step, self.last_step[layer])
        haloes = self._haloes(layer, self.log_mass[layer, self.step], self.position[self.site])
        return self.sample.populated([self.lens] * len(layer), [haloes[np.array([i])] for i in range(len(layer))])

    def _layers(self, draws: np.ndarray) -> MapLayers:
        cube, inside = np.full((len(self.plane), CELLS, CELLS), np.nan, np.float32), cell_centres()[1]
        for layer, limits, log_mass in zip(cube, self._by_layer(draws), self.log_mass, strict=True):
            own = np.interp(representative(limits, _LADDER[-1] + 0.1), _LADDER, log_mass, right=math.inf)
            layer[inside] = np.where(own < BLIND, own, np.inf)
        return replace(self.empty, log_mass=cube.reshape(*self.shape, CELLS, CELLS))

    def _described(self, log_mass: np.ndarray) -> MapLayers:
        model, line = self.sample.dark_matter, self.line
        collapsed, nodes = model.collapsed_fraction or 0.0, 10**field.LOG_MASS
        return MapLayers(
            log_mass,
            np.array([1 - collapsed, collapsed][: self.shape[0]]),
            line.lens_plane,
            line.planes.redshift.numpy()[0],
            line.radius()[0],
            line.log_per_dex[0].round(5),
            model.field_amplitude or 0.0,
            np.log10(subhalo_m200(nodes, np.zeros(len(nodes), int), line, model)).round(5),
            line.radius(galaxies.SATELLITE_REACH)[0] * bool(model.haloes.light),
            line.log_m200_at(galaxies.OBVIOUS)[0],
            model.haloes.scatter or 0.0,
            bool(model.haloes.warm_concentrations),
        )
