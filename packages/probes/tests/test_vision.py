"""Maps come from the right tokens, and accuracy from the class folders."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from probes_kit import (
    blobs,
)
from sklearn.neighbors import KNeighborsClassifier

import probes
from probes.features.options import FeatureSettings
from probes.readers.images import find_images, read_image
from probes.studies.vit import VisionModel, mass_mask, soft_neighbours

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
SIZES |= {"patch_size": 4, "intermediate_size": 16, "initializer_range": 0.3}


def tiny_vit(folder, model_type="vit", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | changes)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    return model


def paint(folder, colours, count=12):
    random = np.random.default_rng(0)
    for name, colour in colours.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = np.clip(random.normal(colour, 12, (16, 16, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


@pytest.mark.parametrize(
    ("model_type", "changes", "leading"),
    [("vit", {}, 1), ("dinov2_with_registers", {"num_register_tokens": 3}, 4)],
)
def test_maps_are_the_class_tokens_attention_to_patches(model_type, changes, leading, tmp_path):
    model = tiny_vit(tmp_path / "vit", model_type, **changes)
    (tmp_path / "vit/preprocessor_config.json").write_text(
        '{"image_mean": [0, 0, 0], "image_std": [2, 2, 2]}'
    )
    file = paint(tmp_path / "images", {"a": (90, 120, 200)}, 1) / "a/0.png"
    result = probes.vision(tmp_path / "vit", file, dtype="float32")
    pixels = torch.tensor(np.array(Image.open(file))).permute(2, 0, 1)[None] / 510
    expected = model(pixels, output_attentions=True).attentions[-1][0, :, 0, leading:]
    assert result.arrays["maps"][0] == pytest.approx(
        expected.detach().view(2, 4, 4).numpy(), abs=1e-5
    )
    assert not result.scores


@pytest.mark.parametrize("model_type", ["vit", "dinov2", "clip_vision_model"])
def test_the_last_class_token_is_normed_once(model_type, tmp_path):
    model = tiny_vit(tmp_path / "vit", model_type)
    for name, weight in model.named_parameters():
        weight.data += torch.rand(weight.shape) * ("norm" in name)
    model.save_pretrained(tmp_path / "vit")
    images = find_images(paint(tmp_path / "images", {"a": (90, 120, 200)}, 3))
    viewer = VisionModel(tmp_path / "vit", None, FeatureSettings(dtype="float32"))
    pixels = torch.tensor(np.stack([Image.open(path) for path in images.paths])) / 255
    pixels = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    own = model(pixels.permute(0, 3, 1, 2))
    expected = own.pooler_output if "clip" in model_type else own.last_hidden_state[:, 0]
    torch.testing.assert_close(viewer.class_tokens(images, "digest").layer(2), expected)


def test_few_labels_separate_real_classes_and_not_false_ones(tmp_path):
    tiny_vit(tmp_path / "vit")
    real = paint(tmp_path / "real/test", {"red": (200, 30, 30), "blue é": (30, 30, 200)}).parent
    (real / "test/red/notes.txt").write_text("not an image")
    result = probes.vision(
        tmp_path / "vit", real, shots=[1, 11], show=1, size=24, out=tmp_path / "out"
    )
    assert result.best("1-shot").value == result.best("1-shot", condition="pixels").value == 1
    assert result.best("1-shot", condition="majority").value == 0.5
    assert result.arrays["maps"].shape == (1, 2, 6, 6)
    assert any("Left out: 11 shots" in note for note in result.notes)
    assert any("1 files are not images" in note for note in result.notes)
    assert (tmp_path / "out/figures/maps-1.svg").exists()
    false = paint(tmp_path / "false", {"a": (99, 99, 99), "b": (99, 99, 99)}, 60)
    assert probes.vision(tmp_path / "vit", false, shots=[3]).best("3-shot").value == pytest.approx(
        0.5, abs=0.12
    )


def test_the_same_weights_under_another_config_get_their_own_features(tmp_path):
    images = find_images(paint(tmp_path / "images", {"a": (90, 120, 200)}, 2))
    found = []
    for heads in (2, 4):
        tiny_vit(tmp_path / "vit", num_attention_heads=heads)
        viewer = VisionModel(tmp_path / "vit", None, FeatureSettings(dtype="float32"))
        found.append(viewer.class_tokens(images, "digest").layer(2))
    assert not torch.allclose(*found, atol=1e-3)


def test_images_as_people_save_them(tmp_path):
    upright = np.zeros((8, 8, 3), np.uint8)
    upright[:4] = 255
    exif = Image.Exif()
    exif[0x0112] = 3  # upside down
    Image.fromarray(upright[::-1]).save(tmp_path / "10.PNG", exif=exif)
    Image.fromarray(upright[..., 0].astype(np.uint16) * 128).save(tmp_path / "2.png")
    Image.new("RGBA", (20, 8), (0, 0, 0, 0)).save(tmp_path / "3.png")
    (tmp_path / "._2.png").write_bytes(b"a Mac's leavings")
    deep, clear, turned = (np.asarray(read_image(path, 8)) for path in find_images(tmp_path).paths)
    assert (deep.max(), clear.min()) == (127, 255)
    assert np.array_equal(turned, upright)


def test_bad_images_are_named_before_the_model_loads(tmp_path):
    folder = paint(tmp_path / "images", {"a": (0, 0, 0), "b": (9, 9, 9)}, 2)
    with pytest.raises(probes.InputError, match="has 2 images, too few"):
        probes.vision(tmp_path / "no model", folder)
    (folder / "a/1.png").write_bytes((folder / "a/1.png").read_bytes()[:60])
    with pytest.raises(probes.InputError, match=r"1\.png: cannot read it as an image"):
        probes.vision(tmp_path / "no model", folder)
    (folder / "b/0.png").rename(folder / "stray.png")
    with pytest.raises(probes.InputError, match=r"stray\.png is in no class folder"):
        probes.vision(tmp_path / "no model", folder)


def test_soft_neighbours_match_a_weighted_scikit_learn_vote():
    rows, target = blobs()
    rows, labels = (rows.train - 50) / rows.train.std(0), target.labels.train
    theirs = KNeighborsClassifier(30, metric="cosine", weights=lambda d: np.exp(-d / 0.1)).fit(
        rows[:30], labels[:30]
    )
    ours = soft_neighbours(rows, labels, torch.arange(30), torch.arange(30, 600))
    assert ours.tolist() == theirs.predict(rows[30:600]).tolist()


def test_a_mask_is_the_fewest_patches_that_hold_the_mass():
    maps = torch.tensor([[[0.05, 0.25], [0.15, 0.05]]])  # the other half went to the class token
    assert mass_mask(maps, 0.6).tolist() == [[[False, True], [True, False]]]
    assert [int(mass_mask(maps, share).sum()) for share in (0.4, 0.85, 1.0)] == [1, 3, 4]


def test_split_folders_are_not_classes_and_32_bit_pixels_are_not_clipped(tmp_path):
    for name in ("train/cat", "train/dog", "Val/cat"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(tmp_path / name / "1.png")
    with pytest.raises(probes.InputError, match="splits, not classes"):
        find_images(tmp_path)
    assert find_images(tmp_path / "train").labels == ["cat", "dog"]
    Image.fromarray(np.full((8, 8), 0.5, np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(probes.InputError, match=r"a.tif.*32-bit"):
        read_image(tmp_path / "a.tif", 8)
