"""One scene rendered by lenstronomy, JAXtronomy, caustics and paltax, each as fast as it will go.

Every adaptor calls the peer's profile functions directly, which spares it the overhead of its simulator
classes and of cosmology. All shoot 2×2 rays per pixel, average them, convolve and add Gaussian noise.
"""

import importlib.util
import itertools
import math
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from functools import cache, partial
from typing import Any

import numpy as np

Render = Callable[[], np.ndarray]
SUPERSAMPLING = 2
_HALO_FIELDS = ("scale_radius", "alpha_rs", "halo_x", "halo_y")


@dataclass(frozen=True)
class PeerScene:
    """In lenstronomy's EPL, SHEAR and NFW conventions: arcsec, with the image centred on the origin."""

    einstein_radius: float
    slope: float
    axis_ratio: float
    position_angle: float
    """Radians, anticlockwise from +x, which runs along the last array axis."""
    x: float
    y: float
    shear_1: float
    shear_2: float
    halo_x: np.ndarray
    halo_y: np.ndarray
    scale_radius: np.ndarray
    alpha_rs: np.ndarray
    source: np.ndarray
    """A square stamp of surface brightness in counts/s per image pixel, looked up bilinearly."""
    source_pixel_scale: float
    source_x: float
    source_y: float
    size: int
    pixel_scale: float
    psf: np.ndarray
    """Odd-sized, at the pixel scale, summing to 1."""
    sky_sigma: float
    exposure: float


def _unit_rays(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Flat x and y of every ray, in pixels."""
    axis = (np.arange(size * SUPERSAMPLING) + 0.5) / SUPERSAMPLING - size / 2
    x, y = np.meshgrid(axis, axis)
    return x.ravel(), y.ravel()


def _columns(scenes: list[PeerScene]) -> dict[str, np.ndarray]:
    """Every field but the size, stacked in float32."""
    names = [field.name for field in fields(PeerScene) if field.name != "size"]
    return {name: np.array([getattr(scene, name) for scene in scenes], np.float32) for name in names}


def _binned(samples: Any, size: int) -> Any:
    return samples.reshape(size, SUPERSAMPLING, size, SUPERSAMPLING).mean((1, 3))


def _sigma(image: Any, sky_sigma: Any, exposure: Any) -> Any:
    return (sky_sigma**2 + image.clip(0) / exposure) ** 0.5


@cache
def _lenstronomy_models(haloes: int, size: int) -> tuple[Any, tuple[np.ndarray, np.ndarray]]:
    from lenstronomy.LensModel.lens_model import LensModel

    return LensModel(["EPL_NUMBA", "SHEAR"] + ["NFW"] * haloes), _unit_rays(size)


def _lenstronomy_images(scenes: list[PeerScene], seed: list[int] | None) -> np.ndarray:
    from lenstronomy.ImSim.Numerics.convolution import PixelKernelConvolution
    from lenstronomy.LightModel.Profiles.interpolation import Interpol
    from lenstronomy.Util.param_util import phi_q2_ellipticity

    model, (x, y) = _lenstronomy_models(len(scenes[0].halo_x), scenes[0].size)
    random = np.random.default_rng(seed)
    images = []
    for scene in scenes:
        e1, e2 = phi_q2_ellipticity(scene.position_angle, scene.axis_ratio)
        power_law = {"theta_E": scene.einstein_radius, "gamma": scene.slope, "e1": e1, "e2": e2}
        haloes = zip(*(getattr(scene, name).tolist() for name in _HALO_FIELDS), strict=True)
        lenses = [
            power_law | {"center_x": scene.x, "center_y": scene.y},
            {"gamma1": scene.shear_1, "gamma2": scene.shear_2},
            *(dict(zip(("Rs", "alpha_Rs", "center_x", "center_y"), halo, strict=True)) for halo in haloes),
        ]
        rays = model.ray_shooting(x * scene.pixel_scale, y * scene.pixel_scale, lenses)
        samples = Interpol().function(
            *rays,
            scene.source,
            center_x=scene.source_x,
            center_y=scene.source_y,
            scale=scene.source_pixel_scale,
        )
        image = PixelKernelConvolution(scene.psf, "fft").convolution2d(_binned(samples, scene.size))
        if seed is not None:
            image = image + _sigma(image, scene.sky_sigma, scene.exposure) * random.standard_normal(image.shape)
        images.append(image)
    return np.stack(images)


def prepare_lenstronomy(scenes: list[PeerScene], noise: bool = True) -> Render:
    """float64 with the numba EPL. lenstronomy is single-threaded, so a batch gets one process per core."""
    import joblib

    workers = min(joblib.cpu_count(), len(scenes))
    shares = [scenes[len(scenes) * i // workers : len(scenes) * (i + 1) // workers] for i in range(workers)]
    calls = itertools.count()

    def render() -> np.ndarray:
        call = next(calls)
        jobs = [(share, [call, index] if noise else None) for index, share in enumerate(shares)]
        pool = joblib.Parallel(workers)  # Its processes outlive the call, and stay warm.
        return np.concatenate(pool(joblib.delayed(_lenstronomy_images)(*job) for job in jobs))

    return render


def _bilinear(source: Any, coordinates: Any) -> Any:
    from jax.scipy.ndimage import map_coordinates

    return map_coordinates(source, list(coordinates), order=1)


def _jax_image(
    scene: dict[str, Any], x: Any, y: Any, alpha: Any, key: Any, size: int, look_up: Callable, blur: Callable
) -> Any:
    """From the deflection `alpha` at rays (x, y). There is no noise without a `key`."""
    import jax
    import jax.numpy as jnp

    column = (x - alpha[0] - scene["source_x"]) / scene["source_pixel_scale"]
    row = (y - alpha[1] - scene["source_y"]) / scene["source_pixel_scale"]
    samples = look_up(scene["source"], jnp.stack([row, column]) + (len(scene["source"]) - 1) / 2)
    image = blur(_binned(samples, size), scene["psf"])
    if key is None:
        return image
    return image + _sigma(image, scene["sky_sigma"], scene["exposure"]) * jax.random.normal(key, image.shape)


def _prepare_jax(
    scenes: list[PeerScene], noise: bool, smooth: Callable, halo: Callable, look_up: Callable, blur: Callable
) -> Render:
    """One jitted float32 program per scene, built from a peer's four functions, with a thread per core.

    On a CPU that is faster than `vmap`, under which a `switch` takes every branch, and than `lax.map`.
    Haloes are scanned over, so memory does not grow with their number.
    """
    import jax
    import jax.numpy as jnp
    import joblib

    size = scenes[0].size

    @jax.jit
    def one_image(scene: dict[str, Any], rays: Any, seed: int) -> Any:
        x, y = rays * scene["pixel_scale"]

        def add_halo(total: Any, parameters: Any) -> tuple[Any, None]:
            alpha_x, alpha_y = halo(x, y, *parameters)
            return (total[0] + alpha_x, total[1] + alpha_y), None

        haloes = [scene[name] for name in _HALO_FIELDS]
        alpha, _ = jax.lax.scan(add_halo, smooth(x, y, scene), haloes)
        return _jax_image(scene, x, y, alpha, jax.random.key(seed) if noise else None, size, look_up, blur)

    columns = _columns(scenes)
    rows = jax.device_put([{name: column[i] for name, column in columns.items()} for i in range(len(scenes))])
    rays = jnp.asarray(np.array(_unit_rays(size), np.float32))
    seeds = itertools.count()
    pool = ThreadPoolExecutor(joblib.cpu_count())

    def finished(row: dict[str, Any]) -> np.ndarray:
        return np.asarray(one_image(row, rays, next(seeds)))

    return lambda: np.stack([finished(rows[0])] if len(rows) == 1 else list(pool.map(finished, rows)))


def prepare_jaxtronomy(scenes: list[PeerScene], noise: bool = True) -> Render:
    """JAXtronomy has no pixelated source, so JAX's own bilinear look-up stands in."""
    from jaxtronomy.ImSim.Numerics.convolution import PixelKernelConvolution
    from jaxtronomy.LensModel.Profiles.epl import EPLQPhi
    from jaxtronomy.LensModel.Profiles.nfw import NFW
    from jaxtronomy.LensModel.Profiles.shear import Shear

    def smooth(x: Any, y: Any, scene: dict[str, Any]) -> tuple[Any, Any]:
        names = "einstein_radius", "slope", "axis_ratio", "position_angle", "x", "y"
        power_law = EPLQPhi.derivatives(x, y, *(scene[name] for name in names))
        shear = Shear.derivatives(x, y, scene["shear_1"], scene["shear_2"])
        return power_law[0] + shear[0], power_law[1] + shear[1]

    blur = PixelKernelConvolution(convolution_type="fft").convolution2d
    return _prepare_jax(scenes, noise, smooth, NFW.derivatives, _bilinear, blur)


@cache
def _paltax() -> tuple[Callable, Callable, Callable]:
    """paltax's smooth lens and halo, and an FFT convolution."""
    from jax.scipy.signal import fftconvolve

    if "paltax" not in sys.modules:  # Skip its __init__, which imports TensorFlow and the training code.
        specification = importlib.util.find_spec("paltax")
        if specification is None:
            raise ModuleNotFoundError("No module named 'paltax'", name="paltax")
        sys.modules["paltax"] = importlib.util.module_from_spec(specification)
    from paltax.lens_models import EPL, NFW, ShearCart

    def smooth(x: Any, y: Any, scene: dict[str, Any]) -> tuple[Any, Any]:
        names = "einstein_radius", "slope", "axis_ratio", "position_angle", "x", "y"
        power_law = EPL.derivatives(x, y, *(scene[name] for name in names))
        shear = ShearCart.derivatives(x, y, scene["shear_1"], scene["shear_2"], 0.0, 0.0)
        return power_law[0] + shear[0], power_law[1] + shear[1]

    def blur(image: Any, psf: Any) -> Any:
        return fftconvolve(image, psf, mode="same")

    return smooth, NFW.derivatives, blur


def prepare_paltax(scenes: list[PeerScene], noise: bool = True) -> Render:
    """paltax's profiles, with the dm-pix look-up that its source class wraps.

    That class calls `reshape` in a way that JAX has since removed.
    """
    import dm_pix

    smooth, halo, blur = _paltax()
    return _prepare_jax(scenes, noise, smooth, halo, dm_pix.flat_nd_linear_interpolate_constant, blur)


def batched_paltax(scenes: list[PeerScene], device: str, at_once: int, unroll: int) -> Callable[..., Any]:
    """paltax under `vmap`, as is best on a GPU. The call gives [B, size, size] on `device`, once they are ready.

    A scan sums the haloes, `at_once` in each step and with `unroll` steps fused. The caller tunes those two.
    """
    import jax

    platform, _, number = device.partition(":")
    size, halo, seeds = scenes[0].size, _paltax()[1], itertools.count()
    arrays = _columns(scenes), np.array(_unit_rays(size), np.float32)
    columns, rays = jax.device_put(arrays, jax.devices(platform)[int(number or 0)])
    haloes = [
        columns.pop(name).reshape(len(scenes), len(scenes[0].halo_x) // at_once, at_once) for name in _HALO_FIELDS
    ]

    @jax.jit
    @partial(jax.vmap, in_axes=(0, 0, None))
    def halo_sum(haloes: Any, pixel_scale: Any, rays: Any) -> Any:
        def add(total: Any, some: Any) -> tuple[Any, None]:
            alpha = jax.vmap(partial(halo, *(rays * pixel_scale)))(*some)
            return (total[0] + alpha[0].sum(0), total[1] + alpha[1].sum(0)), None

        return jax.lax.scan(add, tuple(jax.numpy.zeros_like(rays)), haloes, unroll=unroll)[0]

    def render(noise: bool = True) -> Any:
        alpha = halo_sum(haloes, columns["pixel_scale"], rays) if len(scenes[0].halo_x) else None
        return _paltax_images(size)(columns, rays, alpha, next(seeds) if noise else None).block_until_ready()

    return render


@cache
def _paltax_images(size: int) -> Callable:
    """All but the haloes. It is a program of its own, since it is slow to compile and every tuning shares it."""
    import jax

    smooth, _, blur = _paltax()

    def one_image(scene: dict[str, Any], rays: Any, of_haloes: Any, key: Any) -> Any:
        x, y = rays * scene["pixel_scale"]
        alpha = smooth(x, y, scene)
        if of_haloes is not None:
            alpha = alpha[0] + of_haloes[0], alpha[1] + of_haloes[1]
        return _jax_image(scene, x, y, alpha, key, size, _bilinear, blur)

    @jax.jit
    def images(columns: dict[str, Any], rays: Any, of_haloes: Any, seed: int | None) -> Any:
        keys = None if seed is None else jax.random.split(jax.random.key(seed), len(columns["x"]))
        return jax.vmap(one_image, (0, None, 0, 0))(columns, rays, of_haloes, keys)

    return images


def _caustics_halo_parameters(scale_radius: np.ndarray, alpha_rs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mass and reference density that give these NFW haloes at concentration 1 and 1,000 Mpc."""
    from caustics.constants import G_over_c2, arcsec_to_rad

    radius = 1000 * arcsec_to_rad * scale_radius.astype(float)
    mass = alpha_rs * arcsec_to_rad * radius * (math.log(2) - 0.5) / (4 * G_over_c2 * (1 - math.log(2)))
    return mass.astype(np.float32), (3 * mass / (800 * math.pi * radius**3)).astype(np.float32)


def prepare_caustics(scenes: list[PeerScene], noise: bool = True) -> Render:
    """caustics' functional interface in float32, under vmap in chunks that stay in the cache.

    Where there is a C++ compiler, a population is summed under `torch.compile`, which is much faster.
    """
    import torch
    from caustics import func
    from caustics.utils import interp2d
    from scipy.fft import next_fast_len

    size, half = scenes[0].size, len(scenes[0].psf) // 2
    arrays = _columns(scenes)
    arrays["mass"], arrays["density"] = _caustics_halo_parameters(arrays["scale_radius"], arrays["alpha_rs"])
    columns = {name: torch.from_numpy(array) for name, array in arrays.items()}
    rays = torch.from_numpy(np.array(_unit_rays(size), np.float32))
    padded = [next_fast_len(size + half, real=True)] * 2
    one, distance = torch.tensor(1.0), torch.tensor(1000.0)
    # Terms of the EPL series for 1e-6 at the batch's flattest lens, and never more than caustics' default.
    flattening = max(max((1 - scene.axis_ratio) / (1 + scene.axis_ratio) for scene in scenes), 1e-3)
    terms = min(18, math.ceil(math.log(1e-6) / math.log(flattening)))

    def halo_sum(x: Any, y: Any, haloes: Any) -> tuple[Any, Any]:
        halo_x, halo_y, mass, density = haloes[:, :, None]
        alpha = func.physical_deflection_angle_nfw(halo_x, halo_y, mass, one, density, distance, x, y, s=1e-8)
        return alpha[0].sum(0), alpha[1].sum(0)

    def one_image(scene: dict[str, Any]) -> Any:
        x, y = rays * scene["pixel_scale"]
        shape = [scene[name] for name in ("x", "y", "axis_ratio", "position_angle", "einstein_radius")]
        parts = [
            func.reduced_deflection_angle_epl(*shape, scene["slope"] - 1, x, y, terms, chunk_size=1),
            func.reduced_deflection_angle_external_shear(0.0, 0.0, scene["shear_1"], scene["shear_2"], x, y),
        ]
        haloes = torch.stack([scene[name] for name in ("halo_x", "halo_y", "mass", "density")])
        chunks = (halo_sum(x, y, haloes[:, start : start + chunk]) for start in range(0, haloes.shape[1], chunk))
        source_x, source_y = x - scene["source_x"], y - scene["source_y"]
        for alpha_x, alpha_y in itertools.chain(parts, chunks):
            source_x, source_y = source_x - alpha_x, source_y - alpha_y
        reach = scene["source_pixel_scale"] * len(scene["source"]) / 2
        image = _binned(interp2d(scene["source"], source_x / reach, source_y / reach), size)
        spectrum = torch.fft.rfft2(image, padded) * torch.fft.rfft2(scene["psf"], padded)
        return torch.fft.irfft2(spectrum, padded)[half : half + size, half : half + size]

    compiled = len(scenes[0].halo_x) > 16 and shutil.which("g++") is not None
    chunk = 50 if compiled else 1
    if compiled:
        torch.compiler.config.recompile_limit = 64  # Every image size and remainder is one more program.
        halo_sum = torch.compile(halo_sum, dynamic=False)

    @torch.inference_mode()
    def render() -> np.ndarray:
        if compiled or len(scenes) == 1:
            rows = ({name: column[index] for name, column in columns.items()} for index in range(len(scenes)))
            images = torch.stack([one_image(row) for row in rows])
        else:
            images = torch.vmap(one_image, chunk_size=4)(columns)
        if noise:
            sky_sigma, exposure = columns["sky_sigma"][:, None, None], columns["exposure"][:, None, None]
            images += _sigma(images, sky_sigma, exposure) * torch.randn_like(images)
        return images.numpy()

    return render


PEERS: dict[str, Callable[..., Render]] = {
    "lenstronomy": prepare_lenstronomy,
    "jaxtronomy": prepare_jaxtronomy,
    "caustics": prepare_caustics,
    "paltax": prepare_paltax,
}
"""`prepare(scenes, noise=True)` returns a call that gives [B, size, size]. Scenes share all shapes."""
