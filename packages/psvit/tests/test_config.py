import pytest

from psvit import InputError, PSViTConfig


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image_size": 30}, "multiples of 8"),
        ({"layout": "GS"}, "layout must be one of GS"),
        ({"width": 0, "heads": "2"}, "width must be above 0.*heads must be a whole number"),
        ({"patch_size": 4, "stem_filters": 8}, "multiple of 8, not 4"),
        ({"stem_filters": 8, "stem_depth": 2}, "multiple of 16, not 8"),
        ({"stem_depth": 2}, "needs stem_filters"),
        ({"patch_width": 6}, "patch_width must be a multiple of 4 .* not 6"),
        ({"patch_width": 68}, "at most the width, 64, not 68"),
        ({"widht": 8}, "Did you mean width"),
    ],
)
def test_bad_settings(changes, message):
    with pytest.raises(InputError, match=message):
        PSViTConfig.preset("tiny", **changes)
