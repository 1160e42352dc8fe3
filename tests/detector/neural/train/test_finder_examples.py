import pytest
import torch

from detector.fit import macro
from detector.neural.train import finder_examples
from simlens import Lens


@pytest.mark.parametrize("diagonal", [False, True])
def test_mirroring_moves_the_finders_labels_with_its_images(device, diagonal):
    mean, width = macro.prior(torch.ones(1, device=device), 0)
    lens = Lens.of(1.2, slope=2.1, axis_ratio=0.6, position_angle=0.4, x=0.1, y=-0.2, shear_1=0.03, shear_2=-0.05)
    axis = torch.linspace(-2, 2, 12, device=device)

    def picture(label):
        return macro.trace(mean + width * label, axis[None, None], axis[None, :, None]).norm(dim=1, keepdim=True)

    label = (macro.as_parameters(lens, 1).to(device) - mean) / width
    mirrored = finder_examples.mirror({"thumbnail": picture(label), "lens": label}, diagonal)
    torch.testing.assert_close(mirrored["thumbnail"], picture(mirrored["lens"]), atol=1e-5, rtol=0)
