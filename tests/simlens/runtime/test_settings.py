"""What a user is told about a bad key."""

import pytest

from simlens.mocks.generator import MockSettings
from simlens.runtime.errors import InputError
from simlens.runtime.settings import parse

CAMERA = {"pixel_scale": 0.1, "size": 16, "exposure": 100, "zero_point": 26, "sky": 22, "read_noise": 4, "psf": [[1]]}
OPTICS = {"diameter": 2.4, "obscuration": 0.3, "wavelength": 0.8, "blur": 0.01}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"size": 2049}, "size: Input should be less than or equal to 2048"),
        ({"size": [64, 4]}, "size.1: Input should be greater than or equal to 8"),
        ({"size": [64]}, "size.1: Field required"),
        ({"size": "large"}, "size: Input should be a valid integer or a valid tuple"),
        ({"size": 64.5}, "size: Input should be a valid integer, got a number with a fractional part"),
        ({"instrument": CAMERA | {"size": 2049}}, "instrument.size: Input should be less than or equal to 2048"),
        ({"instrument": CAMERA | {"gain": 2}}, "instrument.gain: no such key"),
        (
            {"instrument": CAMERA | {"psf": OPTICS | {"obscuration": 1}}},
            "instrument.psf.obscuration: Input should be less than 1",
        ),
        (
            {"instrument": CAMERA | {"psf": {key: OPTICS[key] for key in OPTICS if key != "blur"}}},
            "instrument.psf.blur: Field required",
        ),
        (
            {"instrument": CAMERA | {"sky": None, "read_noise": 0}},
            "instrument: an instrument needs some noise: give it a sky or a read_noise",
        ),
        (
            {"instrument": 1.5},
            "instrument: Input should be a dictionary or an instance of Instrument or a valid string",
        ),
        (
            {"haloes": {"scatter": -1}, "colour": "red"},
            "haloes.scatter: Input should be greater than or equal to 0; colour: no such key",
        ),
    ],
)
def test_a_bad_value_gets_one_sentence_even_where_its_key_takes_several_forms(keys, message):
    with pytest.raises(InputError) as caught:
        parse(MockSettings, keys)
    assert str(caught.value) == message
