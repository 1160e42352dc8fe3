"""The troubles of real lenses, drawn into a scene. `conf/conditions/real.yaml` holds their realistic sizes.

Each kind has random numbers of its own, so turning one on changes no other, nor the lens, its haloes or its noise.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from simlens.lensing.knots import Knots
from simlens.lensing.ray_tracing import RIPPLES
from simlens.lensing.satellite import Satellite
from simlens.lensing.scene import Flaws, Scene
from simlens.lensing.sersic import Sersics
from simlens.observing.instrument import Instrument
from simlens.runtime.settings import Range, settings

Randoms = Sequence[np.random.Generator]
Share = Annotated[float, Field(ge=0, le=1)]
_KNOTS = 6
_DISC_THICKNESS = 0.12
"""The axis ratio of a disc that is seen edge-on."""
_WIDEST_FIELD = 20.0
"""Arcsec on a side. A larger image has neighbours only in its middle."""
_SHALLOW = 0.2
"""A single exposure of 420 s, against a whole orbit."""


@settings
class Troubles:
    """How real lenses differ from simple ones. All are off by default, and `conditions="real"` turns all on.

    Each mock draws its own values, evenly up to a limit or within a range, and keeps them in its scene.
    """

    discs: Share = 0.0
    """The share of lens galaxies that have an exponential disc, at any inclination, as well as a bulge."""
    sersic_index: Range[Annotated[float, Field(ge=0.5, le=8)]] = (4.0, 4.0)
    """Of the lens galaxy, or of its bulge."""
    isophote_twist: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """Radians by which its major axis turns per e-fold of radius."""
    light_offset: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """Arcsec between the centres of light and mass."""
    light_ellipticity: Annotated[float, Field(ge=0, le=0.15)] = 0.0
    """The difference between light and mass in (1 − q)/(1 + q) · exp(2iφ)."""
    ripples: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """The galaxy's departures from smooth ellipses, as in `systematics.galaxy_structure`."""
    lopsidedness: Annotated[float, Field(ge=0, le=0.2)] = 0.0
    """The amplitude of the mass's multipole of order 1. Unless it is 0, it replaces `multipoles` for that order."""
    mass_twist: Annotated[float, Field(ge=0, le=0.3)] = 0.0
    """Radians by which the mass's major axis turns per e-fold of radius."""
    axis_ratio_gradient: Annotated[float, Field(ge=0, le=0.2)] = 0.0
    """The change in the mass's axis ratio per e-fold of radius."""
    satellites: Share = 0.0
    """The share of lenses that have a satellite near the ring, with mass and light."""
    knots: Share = 0.0
    """The share of a source's flux that is in compact knots."""
    neighbours: Annotated[float, Field(ge=0, le=0.3)] = 0.0
    """The mean number of unlensed galaxies and stars per arcsec²."""
    psf_size: Range[Annotated[float, Field(ge=-0.3, le=0.5)]] = (0.0, 0.0)
    """The fraction by which the true PSF is wider than the stated one."""
    psf_ellipticity: Annotated[float, Field(ge=0, le=0.3)] = 0.0
    """Each of two components of the true PSF's stretch, which the stated one lacks."""
    noise_scatter: Range[Annotated[float, Field(ge=0.1, le=3)]] = (1.0, 1.0)
    """The pixels' true σ over that of the noise map."""
    sky_level: Annotated[float, Field(ge=0, le=100)] = 0.0
    """The sky that is left in the image, of either sign, in units of the instrument's background σ."""
    sky_slope: Annotated[float, Field(ge=0, le=10)] = 0.0
    """Its slope along each axis, in those units per arcsec."""
    shallow: Share = 0.0
    """The share of images that have a fifth of the instrument's exposure."""
    cosmic_rays: Share = 0.0
    """The share of images that have cosmic rays and hot pixels. The shallow ones are the first to get them."""

    def changed(self) -> list[str]:
        """The keys that are on."""
        return [key for key, field in self.__dataclass_fields__.items() if getattr(self, key) != field.default]


def with_troubles(scene: Scene, troubles: Troubles, camera: Instrument, randoms: Callable[[int], Randoms]) -> Scene:
    """`scene`, which must have its lens galaxies, with `troubles`. `randoms(kind)` gives a generator for each mock."""
    changed = set(troubles.changed())
    for kind, (draw, keys) in enumerate(_KINDS):
        if changed.intersection(keys.split()):
            scene = draw(scene, troubles, camera, randoms(kind))
    return scene


def _uniforms(randoms: Randoms, count: int, *shape: int) -> Tensor:
    """[count, B, *shape] in 0–1."""
    return torch.from_numpy(np.stack([random.random((count, *shape)) for random in randoms], 1))


def _between(low: float, high: float, uniform: Tensor) -> Tensor:
    return low + (high - low) * uniform


def _log_between(low: float, high: float, uniform: Tensor) -> Tensor:
    return low * (high / low) ** uniform


def _up_to(limit: float, uniform: Tensor) -> Tensor:
    """Of either sign."""
    return limit * (2 * uniform - 1)


def _galaxy(scene: Scene, troubles: Troubles, camera: Instrument, randoms: Randoms) -> Scene:
    """A disc holds 30–70% of the light, lies along the mass's major axis, and leaves the bulge smaller."""
    lens, light = scene.lens, scene.light
    assert light is not None
    index, twist, offset, bearing, stretch, turn, chance, share, tilt, disc_size, bulge_size = _uniforms(randoms, 11)
    centre = torch.complex(lens.x, lens.y) + torch.polar(troubles.light_offset * offset, 2 * math.pi * bearing)
    shape = torch.polar((1 - lens.axis_ratio) / (1 + lens.axis_ratio), 2 * lens.position_angle)
    shape = shape + torch.polar(troubles.light_ellipticity * stretch, 2 * math.pi * turn)
    has_disc, radius = chance < troubles.discs, light.half_light_radius
    share = has_disc * _between(0.3, 0.7, share)
    flattening = (_DISC_THICKNESS**2 + (1 - _DISC_THICKNESS**2) * tilt**2).sqrt()
    pairs = {
        "flux": (1 - share, share),
        "half_light_radius": (
            radius * torch.where(has_disc, _between(0.25, 0.6, bulge_size), 1),
            radius * _between(0.8, 1.6, disc_size) * flattening.sqrt(),
        ),
        "index": (_between(*troubles.sersic_index, index), torch.ones_like(index)),
        "axis_ratio": ((1 - shape.abs()) / (1 + shape.abs()), flattening),
        "position_angle": (shape.angle() / 2, lens.position_angle),
        "twist": (_up_to(troubles.isophote_twist, twist), torch.zeros_like(twist)),
        "x": (centre.real, centre.real),
        "y": (centre.imag, centre.imag),
    }
    components = Sersics(**{name: torch.stack(pair, 1) for name, pair in pairs.items()})
    return replace(scene, light=replace(light, components=components))


def _ripples(scene: Scene, troubles: Troubles, camera: Instrument, randoms: Randoms) -> Scene:
    assert scene.light is not None
    ripples = _up_to(troubles.ripples, _uniforms(randoms, 1, 2, len(RIPPLES))[0])
    return replace(scene, light=replace(scene.light, ripples=ripples))


def _lopsidedness(scene: Scene, troubles: Troubles, camera: Instrument, randoms: Randoms) -> Scene:
    amplitude = scene.lens.multipole_amplitude.clone()
    amplitude[:, 0] = troubles.lopsidedness * _uniforms(randoms, 1)[0]
    return replace(scene, lens=replace(scene.lens, multipole_amplitude=amplitude))


def _shape_gradient(scene: Scene, troubles: Troubles, camera: Instrument, randoms: Randoms) -> Scene:
    twist, ratio = _uniforms(randoms, 2)
    gradient = torch.stack([_up_to(troubles.mass_twist, twist), _up_to(troubles.axis_ratio_gradient, ratio)], 1)
    return replace(scene, lens=replace(scene.lens, shape_gradient=gradient))


def _knots(scene: Scene, troubles: Troubles, camera: Instrument, randoms: Randoms) -> Scene:
    """They lie where the galaxy's light does. Their σ is 0.004–0.03″, and their fluxes span a factor of 30."""
    source, side = scene.source, scene.source.stamp.shape[-1]
    place, across, up, size, brightness = _uniforms(randoms, 5, _KNOTS)
    cumulative = source.stamp.flatten(1).double().cumsum(1)
    pixel = torch.searchsorted(cumulative, place * cumulative[:, -1:], right=True)
    offset = torch.complex(source.parity[:, None] * (pixel % side + across - side / 2), pixel // side + up - side / 2)
    offset = offset * torch.polar(source.stamp_scale, source.angle)[:, None]
    weight = _log_between(1, 30, brightness)
    share = troubles.knots * _uniforms(randoms, 1, 1)[0] * weight / weight.sum(1, keepdim=True)
    knots = Knots(share, _log_between(0.004, 0.03, size), offset.real.clone(), offset.imag.clone())
    return replace(scene, source=replace(source, knots=knots))


def _neighbours(scene: Scene, troubles: Troubles, camera: Instrument, randoms: Randoms) -> Scene:
    """Of AB magnitude 20–26, with twice as many in each magnitude as in the one before. One in ten is a star."""
    height, width = (min(side * camera.pixel_scale, _WIDEST_FIELD) for side in (camera.grid.height, camera.grid.width))
    mean = troubles.neighbours * height * width
    slots = math.ceil(mean + 6 * math.sqrt(mean) + 3)  # The same for all mocks, and overrun by under one in 10⁶.
    present = torch.arange(slots) < torch.tensor([random.poisson(mean) for random in randoms])[:, None]
    rank, kind, size, index, ratio, angle, x, y = _uniforms(randoms, 8, slots)
    magnitude, is_star = 20 + _between(1, 2**6, rank).log2(), kind < 0.1
    radius = 0.2 * 10 ** (-0.12 * (magnitude - 24)) * _log_between(0.5, 2, size)
    neighbours = Sersics(
        flux=present * 10 ** (0.4 * (camera.zero_point - magnitude)),
        half_light_radius=torch.where(is_star, 0, radius),
        index=torch.where(is_star, 0.5, _log_between(0.7, 3, index)),
        axis_ratio=torch.where(is_star, 1, _between(0.3, 1, ratio)),
        position_angle=math.pi * angle,
        twist=torch.zeros_like(angle),
        x=_up_to(width / 2, x),
        y=_up_to(height / 2, y),
    )
    return replace(scene, neighbours=neighbours)


def _satellite(scene: Scene, troubles: Troubles, camera: Instrument, randoms: Randoms) -> Scene:
    """0.7–1.6 θ_E from the lens, with 3–15% of its Einstein radius, and light in proportion to the square of that."""
    lens, light = scene.lens, scene.light
    assert light is not None
    chance, strength, distance, bearing, size, index, ratio, angle = _uniforms(randoms, 8)
    strength, distance = _log_between(0.03, 0.15, strength), lens.einstein_radius * _between(0.7, 1.6, distance)
    x, y = lens.x + distance * (2 * math.pi * bearing).cos(), lens.y + distance * (2 * math.pi * bearing).sin()
    tidal_radius, strength = distance * strength.sqrt(), strength * (chance < troubles.satellites)
    glow = Sersics(
        flux=light.flux * strength**2,
        half_light_radius=tidal_radius * _between(0.3, 0.7, size),
        index=_between(1, 3, index),
        axis_ratio=_between(0.6, 1, ratio),
        position_angle=math.pi * angle,
        twist=torch.zeros_like(angle),
        x=x,
        y=y,
    )[:, None]
    if (others := scene.neighbours) is not None:
        glow = Sersics(**{name: torch.cat([first, getattr(others, name)], 1) for name, first in vars(glow).items()})
    satellite = Satellite(strength * lens.einstein_radius, tidal_radius, x, y)
    return replace(scene, lens=replace(lens, satellite=satellite), neighbours=glow)


def _flaws(scene: Scene, troubles: Troubles, camera: Instrument, randoms: Randoms) -> Scene:
    size, plus, cross, scatter, level, across, up, chance, seed = _uniforms(randoms, 9)
    stretch = [_up_to(troubles.psf_ellipticity, one) for one in (plus, cross)]
    sky = [_up_to(troubles.sky_level, level), _up_to(troubles.sky_slope, across), _up_to(troubles.sky_slope, up)]
    flaws = Flaws(
        psf_error=torch.stack([_between(*troubles.psf_size, size), *stretch], 1),
        depth=torch.ones_like(chance).masked_fill(chance < troubles.shallow, _SHALLOW),
        noise_scatter=_between(*troubles.noise_scatter, scatter),
        sky=math.sqrt(camera.background_variance) * torch.stack(sky, 1),
        cosmic_ray_seed=(chance < troubles.cosmic_rays) * (1 + (seed * 2**53).long()),
    )
    return replace(scene, flaws=flaws)


_KINDS = (
    (_galaxy, "discs sersic_index isophote_twist light_offset light_ellipticity"),
    (_ripples, "ripples"),
    (_lopsidedness, "lopsidedness"),
    (_shape_gradient, "mass_twist axis_ratio_gradient"),
    (_knots, "knots"),
    (_neighbours, "neighbours"),
    (_satellite, "satellites"),
    (_flaws, "psf_size psf_ellipticity noise_scatter sky_level sky_slope shallow cosmic_rays"),
)
"""Each draw and the keys that ask for it. Its place here seeds it, so a new one goes last."""
