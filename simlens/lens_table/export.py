"""Observations, such as mocks, written as a lens table and its FITS cutouts."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from astropy.io import fits

from simlens.lens_table.rows import REQUIRED_COLUMNS
from simlens.observing.observation import Observation
from simlens.runtime.errors import InputError
from simlens.runtime.storage import atomic, file_stem
from simlens.runtime.tables import write_table


def write_lens_table(
    folder: str | Path, observation: Observation, names: Sequence[str], unit: str = "electron/s"
) -> Path:
    """Write one FITS file per image into `folder`, and a `lenses.csv` that lists them, whose path is returned.

    `names` gives each image a different name. `unit` is the images' flux unit, recorded as BUNIT; the default
    is that of mocks. Each file has SCI, ERR, PSF and MASK extensions, and a WCS with north up that is centred
    on RA = Dec = 0.
    """
    if len(names) != len(observation) or len(set(names) - {""}) != len(names):
        raise InputError(f"{len(observation)} images need {len(observation)} different names, none empty.")
    observation = observation.map(lambda tensor: tensor.detach().cpu())
    rows = []
    for index, name in enumerate(names):
        file = f"{file_stem(index, name)}.fits"
        _write_cutout(Path(folder) / file, observation[index], name, unit)
        rows.append(
            {
                "name": name,
                "file": file,
                "z_lens": observation.z_lens.numpy()[index],
                "z_source": observation.z_source.numpy()[index],
                "lens_light": "present" if observation.has_lens_light[index] else "subtracted",
            }
        )
    table = Path(folder) / "lenses.csv"
    write_table(table, [*REQUIRED_COLUMNS, "lens_light"], rows)
    return table


def _write_cutout(path: Path, single: Observation, name: str, unit: str) -> None:
    height, width = single.image.shape[1:]
    degrees = float(single.pixel_scale) / 3600
    wcs = fits.Header({"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 0.0, "CRVAL2": 0.0})
    wcs.update(CRPIX1=(width + 1) / 2, CRPIX2=(height + 1) / 2, CDELT1=-degrees, CDELT2=degrees)
    flux = wcs + fits.Header({"BUNIT": unit})
    extensions = [
        fits.PrimaryHDU(header=fits.Header({"OBJECT": name.encode("unicode_escape").decode("ascii")})),
        fits.ImageHDU(single.image[0].numpy(), flux, name="SCI"),
        fits.ImageHDU(single.noise[0].numpy(), flux, name="ERR"),
        fits.ImageHDU(single.psf[0].numpy(), name="PSF"),
        fits.ImageHDU(single.mask[0].numpy().astype(np.uint8), wcs, name="MASK"),
    ]
    with atomic(path) as scratch:
        fits.HDUList(extensions).writeto(scratch, overwrite=True)
