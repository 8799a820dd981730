import itertools
import shutil
from dataclasses import replace

import numpy as np
import pytest
from framecast_kit import chirp, moving_square, picture, write_video, write_wav
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image as Picture

from framecast import Audio, Image, InputError, Label, Labels, Text, Video
from framecast.codecs.boxes import Boxes
from framecast.codecs.labels import parse_label
from framecast.codecs.text import LONGEST_WORD, draw_word, tokenize
from framecast.codecs.video import Colours, Segment
from framecast.metrics import iou

WORDS = ["cat", "car", "cart", "0", "8", "Cat", "vehicle_turning_left", "vehicle_turning_right"]


def floats(frames):
    return frames / np.float32(255)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sets(st.text("abcIl10O_é猫犬", min_size=1, max_size=12), min_size=1, max_size=40))
def test_every_label_reads_back(labels):
    codec = Label("label").fitted(list(labels))
    assert [codec.decode(floats(codec.encode(label))) for label in labels] == list(labels)


def test_the_longest_label_fits_and_a_longer_one_is_refused():
    ink = draw_word("W" * LONGEST_WORD)
    assert ink.any()
    assert not ink[:, [0, -1]].any()
    with pytest.raises(InputError, match="too long to draw"):
        parse_label("W" * (LONGEST_WORD + 1))
    assert {parse_label(x) for x in (1, 1.0, " 1", "1.0", np.int64(1))} == {"1"}


def test_a_blend_reads_as_its_heaviest_word_where_the_nearest_is_another():
    codec = Label("label").fitted(["3", "5", "6", "8", "9", "1"])
    frames = np.concatenate([floats(codec.encode(word)) for word in codec.vocabulary])
    blend = np.tensordot(np.float32([0.25, 0.15, 0.15, 0.15, 0.15, 0.15]), frames, 1)
    assert codec.vocabulary[((frames - blend) ** 2).sum(axis=(1, 2, 3)).argmin()] != "1"
    assert codec.decode(blend[None]) == "1"


def test_blank_noisy_and_tied_frames_are_unreadable():
    codec = Label("label").fitted(WORDS)
    cat, zero = (floats(codec.encode(word)) for word in ("cat", "0"))
    noise = np.random.default_rng(0).random(cat.shape, np.float32)
    assert [codec.decode(x) for x in (0 * cat, noise, 0 * cat + 1, (cat + zero) / 2)] == [None] * 4
    assert codec.decode(0.7 * cat + 0.05 * noise) == "cat"


@pytest.mark.skipif(not shutil.which("tesseract"), reason="needs tesseract-ocr")
def test_tesseract_reads_words_and_no_blank():
    words = ["airplane", "deer", "7", "vehicle_turning_left", "vehicle_stopping"]
    for vocabulary in (words[:3], words[3:]):
        codec = replace(Label("label").fitted(vocabulary), reader="tesseract")
        frames = [floats(codec.encode(word)) for word in vocabulary]
        assert codec.decode_all(np.array([0 * frames[0], *frames])) == [None, *vocabulary]
    codec = Label("answer", ("deer",), is_open=True, reader="tesseract")
    assert codec.decode(floats(codec.encode("window"))) == "window"
    assert replace(codec, is_open=False).decode(floats(codec.encode("window"))) is None


def test_label_sets_read_back_and_stop_at_the_end_frame():
    sets = [s for n in range(4) for s in itertools.combinations(sorted(WORDS[:4]), n)]
    codec = Labels("labels").fitted(sets)
    for labels in sets:
        frames = np.concatenate([codec.encode(labels), codec.encode(("0",))])
        assert codec.decode(floats(frames)) == labels
    cells = ["b, a", "a;b", '["b", "a"]', "['a', 'b']", ["a", "b", "a"]]
    assert {codec.parse([cell], None) for cell in cells} == {("a", "b")}


def test_more_labels_than_any_in_training_are_counted_and_still_true():
    codec, labels = Labels("labels").fitted([("a", "b"), ("c",)]), ("a", "b", "c")
    frames = codec.encode(labels)
    assert (len(frames), codec.truth(labels, frames)) == (codec.most_frames, labels)
    assert [len(list(codec.changes(x))) for x in (labels, labels[:2])] == [1, 0]


def test_text_keeps_its_end_and_reads_back():
    text, codec = "It's a well-made film, truly.", Text("text", words=6)
    words = ["It", "'", "s", "a", "well", "-", "made", "film", ",", "truly", "."]
    assert tokenize(text) == words
    assert Label("").fitted(words).decode_all(floats(codec.encode(text))[:, None]) == words[-6:]
    assert list(codec.changes(text)) == ["text truncated to its last 6 words"]
    padded = replace(codec, pad=True).encode("two words")
    assert [frame.any() for frame in padded] == [False] * 4 + [True] * 2
    assert np.array_equal(codec.encode("cafe\u0301"), codec.encode("caf\u00e9"))
    assert "missing glyph" in next(codec.changes("好"))
    assert not np.array_equal(codec.encode("好"), codec.encode("坏"))


def test_pictures_as_people_save_them(tmp_path):
    clean, codec = picture(0, (64, 64)), Image("image")
    wanted = np.asarray(clean).transpose(2, 0, 1)[None]
    turned, exif = clean.transpose(Picture.Transpose.ROTATE_90), Picture.Exif()
    exif[0x0112] = 6
    clean.convert("RGBA").save(tmp_path / "alpha.png")
    clean.quantize(256).save(tmp_path / "palette.png")
    clean.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=98)
    turned.save(tmp_path / "phone.jpg", exif=exif, quality=98)
    for value in [*tmp_path.iterdir(), wanted[0], wanted[0] / 255, np.asarray(clean), clean]:
        assert np.abs(codec.encode(value) - wanted.astype(int)).mean() < 5, value
    assert np.abs(codec.encode(turned) - wanted.astype(int)).mean() > 20
    grey = np.asarray(clean.convert("L"))
    Picture.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    assert np.array_equal(codec.encode(tmp_path / "deep.png")[0, 1], grey)
    drawing = np.zeros((64, 64, 4), np.uint8)
    drawing[:32, :, 3] = 255
    assert codec.encode(drawing)[0, 0, [0, -1], 0].tolist() == [0, 255]


def test_audio_is_the_same_at_any_rate_volume_or_channels(tmp_path):
    codec = Audio("audio", rate=8000)
    wanted = codec.encode((chirp(8000), 8000)).astype(int)
    stereo = np.stack([chirp(44100), chirp(44100) / 2], axis=1)
    padded = np.pad(chirp(16000) / 4, 4096)
    for samples, rate in ((stereo, 44100), (padded, 16000)):
        assert (
            np.abs(codec.encode(write_wav(tmp_path / "a.wav", samples, rate)) - wanted).mean() < 3
        )
    assert np.abs(codec.encode((chirp(8000, low=900), 8000)) - wanted).mean() > 15


@pytest.mark.parametrize("hertz", [300, 1000, 3000])
def test_a_tones_pitch_reads_back_from_its_row(hertz):
    tone = np.sin(2 * np.pi * hertz * np.arange(8000) / 16000)
    row = 63 - Audio("audio").encode((tone, 16000))[0, 0, :, 32].argmax()
    mels = np.linspace(*(1127 * np.log1p(np.array([60, 7600]) / 700)), 66)
    assert 700 * np.expm1(mels[row + 1] / 1127) == pytest.approx(hertz, rel=0.07)


@pytest.mark.parametrize("name", ["a.mp4", "a.gif", "frames"])
def test_video_reads_back(tmp_path, name):
    video, _ = moving_square(13, (64, 64))
    value, wanted = Segment(write_video(tmp_path / name, video)), video.transpose(0, 3, 1, 2)
    assert np.abs(Video("video", 4).encode(value) - wanted[::4].astype(int)).mean() < 0.5
    run = Colours("video", 5)
    assert [piece.start for piece in run.pieces(value)] == [0, 5]
    found = run.answered(value, lambda piece: run.decode(floats(run.encode(piece))))
    assert np.abs(found - wanted.astype(int)).mean() < 0.5
    assert len(Video("video", 20).encode(value)) == 20


@settings(max_examples=60, deadline=None, derandomize=True)
@given(*[st.integers(0, 63)] * 2, *[st.integers(1, 64)] * 2)
def test_a_box_reads_back_even_on_a_red_scene(x, y, w, h):
    video = np.random.default_rng(0).integers(0, 256, (1, 64, 64, 3), np.uint8)
    video[:, 10:40, 10:40] = 255, 0, 0
    codec = Boxes("video", frames=1)
    value = codec.parse([video, [[x, y, w, h]]], None)
    assert codec.decode(floats(codec.encode(value))).tolist() == [
        [x, y, min(w, 64 - x), min(h, 64 - y)]
    ]


def test_training_shows_a_box_near_the_true_one_and_no_trace_of_that():
    video, truth = moving_square(20, (64, 64))
    codec = Boxes("video")
    value, rng = codec.parse([video, truth], None), np.random.default_rng(0)
    prompt, answer = replace(codec, first_only=True).encode(value), codec.encode(value)
    shown = codec.shown(value, prompt, answer, rng)
    found = codec.decode(floats(shown))
    assert 0.5 < iou(found, np.array(truth, float)).mean() < 0.9
    assert np.array_equal(shown, codec.encode(replace(value, boxes=found)))
    assert replace(codec, augment=False).shown(value, prompt, answer, rng) is answer


@pytest.mark.parametrize("feed_colour", [False, True])
def test_a_colouriser_is_shown_in_training_what_it_is_fed_later(feed_colour):
    value, codec = Segment(moving_square(10)[0]), Colours("video", feed_colour=feed_colour)
    prompt, answer = replace(codec, grey=True).encode(value), codec.encode(value)
    shown = codec.shown(value, prompt, answer, np.random.default_rng(0))
    assert np.array_equal(floats(shown), codec.fed_back(floats(answer)))
    assert np.ptp(shown, axis=1).any() == feed_colour


def test_boxes_scale_with_the_video_and_are_followed_through_a_long_one():
    video, truth = moving_square(11)
    codec = Boxes("video", frames=4)
    whole = codec.parse([video, truth], None)
    first = replace(codec, first_only=True).encode(whole)
    assert np.isfinite(codec.decode(floats(first))[:, 0]).tolist() == [True, False, False, False]

    def oracle(piece):
        assert iou(piece.boxes[:1], whole.boxes[piece.start :][:1]) > 0.85
        return codec.decode(floats(codec.encode(replace(whole, start=piece.start))))

    found = codec.answered(codec.parse([video, "0,8,12,8"], None), oracle)
    assert iou(found, np.array(truth, float)).min() > 0.85


def test_labels_that_a_reader_could_confuse(caplog):
    assert {parse_label(x) for x in ("\ufefftrue", "true\u200b", True, np.True_)} == {"true"}
    with pytest.raises(InputError, match="is invisible"):
        Label("label").fitted(["a", "\ufeff"])
    assert not caplog.text
    Label("label").fitted(["Yes", "no", "yes"])
    assert "'Yes' and 'yes'" in caplog.text
