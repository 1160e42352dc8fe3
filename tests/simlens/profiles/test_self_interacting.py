import numpy as np
import pytest
import torch
from scipy.integrate import quad

from simlens import NFW
from simlens.profiles.haloes import MASS_AT_R_MAX
from simlens.profiles.self_interacting import Collapsed, Cored


def in_cylinder(density, radius):
    """Over 4π ρ_s r_s³: whole shells inside, and the caps of those outside."""
    caps = quad(lambda r: density(r) * r**2 * (1 - np.sqrt(1 - (radius / r) ** 2)), radius, np.inf, limit=200)[0]
    return quad(lambda r: density(r) * r**2, 0, radius)[0] + caps


@pytest.mark.parametrize("profile", [Cored(), Cored(20)])
@pytest.mark.parametrize("x", [0.03, 0.7, 9.0])
def test_a_cored_halo_is_its_density_projected(profile, x):
    projected = profile.projected_mass(torch.tensor([x], dtype=torch.float64))
    assert float(projected) * MASS_AT_R_MAX == pytest.approx(in_cylinder(profile.density, x), rel=1e-4)


def test_a_core_moves_mass_outwards_and_keeps_it():
    x = torch.tensor([0.05, 10.0], dtype=torch.float64)
    inner, outer = Cored().projected_mass(x) / NFW().projected_mass(x)
    assert inner < 0.65 and outer == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("concentration", [5.0, 30.0])
def test_a_collapsed_halo_keeps_its_mass_within_r200(concentration):
    def shape(r):
        return (r**2 + 0.05**2) ** -1.5

    cold = np.log1p(concentration) - concentration / (1 + concentration)
    amplitude = cold / quad(lambda r: shape(r) * r**2, 0, concentration, points=[0.1])[0]
    ours = Collapsed.mass_factor(torch.tensor(concentration)) * Collapsed().projected_mass(torch.tensor(0.2 / 0.05))
    assert float(ours) * MASS_AT_R_MAX == pytest.approx(amplitude * in_cylinder(shape, 0.2), rel=1e-5)
