import numpy as np
import pytest
from astropy import constants, units
from astropy.cosmology import FlatLambdaCDM, LambdaCDM, Planck15, w0waCDM
from lenstronomy.Cosmo.lens_cosmo import LensCosmo

from simlens import InputError, distances


@pytest.mark.parametrize(
    "cosmology",
    [Planck15, LambdaCDM(70, 0.3, 0.5), LambdaCDM(70, 0.4, 0.8), w0waCDM(73, 0.25, 0.75, -0.9, 0.2)],
)
def test_distances_match_astropy(cosmology):
    geometry, (lens, source) = (
        distances(cosmology).geometry(0.37, 2.1),
        cosmology.angular_diameter_distance([0.37, 2.1]),
    )
    between = LensCosmo(0.37, 2.1, cosmology).dds * units.Mpc
    critical = constants.c**2 / (4 * np.pi * constants.G) * source * lens / between * units.arcsec.to("rad") ** 2
    assert float(geometry.critical_density) == pytest.approx(critical.to_value("solMass"), rel=1e-6)
    assert float(geometry.kpc_per_arcsec) == pytest.approx(1 / cosmology.arcsec_per_kpc_proper(0.37).value, rel=1e-6)


def test_a_cosmology_from_a_file_and_bad_redshifts(tmp_path):
    FlatLambdaCDM(73, 0.25, name="mine").write(tmp_path / "mine.ecsv")
    assert distances(str(tmp_path / "mine.ecsv")).hubble_constant == 73
    with pytest.raises(InputError, match="Planck18"):
        distances("Plank15")
    with pytest.raises(InputError, match="z_lens < z_source"):
        distances().geometry(1.0, 0.5)
