"""Every command that writes: `kill -9`, two runs at once, `--overwrite`, an input as `--out`."""

import os
import shutil

import framecast_kit
import memguard_kit
import numpy as np
import probes_chats
import probes_kit
import psvit_kit
import pytest
import transformers
from killing import held, run
from public_surface import PROGRAMS, commands

from probes.demos import write_treebank

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs kill -9")
SST, UD = (
    " ".join(f"--{split} trees/{split}.{kind}" for split in ("train", "dev", "test"))
    for kind in ("txt", "conllu")
)
PSVIT, FRAMECAST = (" ".join(kit.flags(kit.QUICK)) for kit in (psvit_kit, framecast_kit))
# In an order in which each finds what the ones before it wrote. Each has a folder that it reads.
COMMANDS = {
    "memguard audit": ("gpt notes/notes.txt --report-only", "notes"),
    "memguard plant": ("notes/notes.txt", "notes"),
    "memguard scrub": ("notes/notes.txt", "notes"),
    "memguard clean": ("memguard-audit notes/notes.txt", "memguard-audit"),
    "memguard diff": ("memguard-audit memguard-audit", "memguard-audit"),
    "memguard finetune": ("gpt notes/notes.txt --epochs 2 --batch-size 4 --report-only", "gpt"),
    "memguard repair": (
        "memguard-finetune/model notes/notes.txt --forget line:1 --report-only",
        "memguard-finetune",
    ),
    "memguard compare": ("gpt notes/notes.txt --epochs 1 --seeds 1", "gpt"),
    "memguard demo": ("--model gpt", "gpt"),
    "probes ancestors": (f"bert {SST} --levels leaf --layers 3 --seeds 1", "trees"),
    "probes classify": (f"bert {SST} --layers 3 --seeds 1", "bert"),
    "probes classify sweep": (f"bert other-bert {SST} --layers 3 --seeds 1", "other-bert"),
    "probes classify chats": ("chat --data chats/chats.jsonl --layers 1", "chats"),
    "probes apply": ("probes-classify-chats chats/chats.jsonl", "probes-classify-chats"),
    "probes steer": (
        "probes-classify-chats --strengths 1 --random-directions 1 --new-tokens 2",
        "probes-classify-chats",
    ),
    "probes structure": (f"bert {UD} --layers 3 --ranks 2", "trees"),
    "probes heads": ("bert --dev trees/dev.conllu --test trees/test.conllu --min-arcs 5", "bert"),
    "probes parse": ("probes-structure the film is good", "probes-structure"),
    "probes compare": (
        "probes-classify probes-classify-sweep/runs/2-other-bert",
        "probes-classify",
    ),
    "probes vision": ("vit pictures --shots 1 --show 1", "pictures"),
    "probes finetune": (f"bert {SST} --epochs 1 --checkpoints 1", "bert"),
    "probes demo": ("--model bert", "bert"),
    "simdata generate": ("moon --clips 10 --size 16 --frames 8 --workers 1", None),
    "simdata check": ("simdata-generate", "simdata-generate"),
    "simdata preview": ("simdata-generate", "simdata-generate"),
    "simdata preview .gif": ("simdata-generate", None),
    "simdata demo": ("", None),
    "psvit train": (f"set --steps 2 {PSVIT}", "set"),
    "psvit evaluate": ("psvit-train set --steps 2", "psvit-train"),
    "psvit predict .npy": ("psvit-train clips.npy --steps 2", "clips.npy"),
    "psvit predict": ("psvit-train set --steps 2", "set"),
    "psvit probe": ("psvit-train set --parameter rate", "set"),
    "psvit inspect": ("psvit-train set", "psvit-train"),
    "psvit intervene": ("psvit-train set --steps 2 --clips 2", "set"),
    "psvit export": ("psvit-train", "psvit-train"),
    "psvit demo": ("--minutes 0.02", None),
    "framecast preview": ("image-classification pictures", "pictures"),
    "framecast train": (f"image-classification pictures {FRAMECAST}", "pictures"),
    "framecast evaluate": ("framecast-train pictures", "framecast-train"),
    "framecast predict .json": ("framecast-train pictures/cat/0.png", "framecast-train/run.json"),
    "framecast attention": ("framecast-train pictures/cat/0.png", "pictures"),
    "framecast export": ("framecast-train", "framecast-train"),
    "framecast demo": ("--minutes 0.02", None),
}


def out_of(name):
    return name.replace(" .", ".").replace(" ", "-")


def line(name, out=None):
    return f"{' '.join(name.split()[:2])} {COMMANDS[name][0]} --out {out or out_of(name)}"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def results(folder):
    """Without what was moved aside, and logs, whose names hold the time."""
    return {
        name: data
        for name, data in contents(folder).items()
        if not {"earlier", "tensorboard"} & set(name.split(os.sep))
    }


def write_inputs(home):
    (home / "notes").mkdir()
    (home / "notes/notes.txt").write_text("\n".join(memguard_kit.sentences([40] * 12)))
    probes_kit.save((memguard_kit.make_model(), memguard_kit.make_tokenizer()), home / "gpt")
    for seed, name in enumerate(("bert", "other-bert")):
        probes_kit.save(probes_kit.tiny(seed=seed), home / name)
    probes_kit.save(probes_chats.chat_model(), home / "chat")
    (home / "chats").mkdir()
    probes_chats.write_lines(home / "chats/chats.jsonl", probes_chats.labelled(40))
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "patch_size": 8}
    config = transformers.ViTConfig(num_hidden_layers=1, image_size=16, **sizes)
    transformers.ViTModel(config).save_pretrained(home / "vit")
    write_treebank(home / "trees", 0, {"train": 40, "dev": 20, "test": 20})
    framecast_kit.class_folders(home / "pictures", each=12)
    psvit_kit.write_set(home / "set", {"train": 12, "val": 4, "test": 4})
    np.save(home / "clips.npy", psvit_kit.drifting())


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    write_inputs(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROBES_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OMP_NUM_THREADS", "1")
        yield folder


@pytest.fixture(scope="module")
def prepare(home):
    """Runs the commands whose results a command reads."""

    def prepared(name):
        for earlier in COMMANDS:
            is_read = any(word.split("/")[0] == out_of(earlier) for word in line(name).split()[:-1])
            if is_read and not (home / out_of(earlier)).exists():
                prepared(earlier)
                assert run(line(earlier), home).code == 0

    return prepared


def test_every_command_with_an_out_is_listed():
    writing = {
        f"{package} {name}"
        for package in PROGRAMS
        for name, command in commands(package).items()
        if any("--out" in option.opts for option in command.params)
    }
    assert writing == {" ".join(name.split()[:2]) for name in COMMANDS}


@pytest.mark.very_slow
@pytest.mark.parametrize("name", [name for name, (_, read) in COMMANDS.items() if read])
def test_an_input_is_refused_as_out(name, home, prepare):
    prepare(name)
    before = contents(home)
    for out in (COMMANDS[name][1], ".")[: 1 if "." in name else 2]:
        ended = run(f"{line(name, out)} --overwrite", home)
        assert (ended.code, "the input" in ended.errors) == (2, True), ended.errors
    assert contents(home) == before


@pytest.mark.very_slow
@pytest.mark.parametrize("name", COMMANDS)
def test_a_kill_or_a_second_run_loses_nothing(name, home, prepare):
    prepare(name)
    place = home / f"killed-{out_of(name)}"
    command = line(name, f"{place.name}/{out_of(name)}")
    whole = run(command, home)
    assert whole.code == 0, whole.errors
    expected = results(place)
    assert expected

    # KILL_EVERYWHERE tries each moment, which is slow.
    moments = range(1, whole.renames + 1)
    for moment in moments if os.getenv("KILL_EVERYWHERE") else {moments[len(moments) // 2]}:
        shutil.rmtree(place)
        with held(command, home, moment):
            before = contents(place)
            second = run(f"{command} --overwrite", home)
            assert (second.code, "in use by another run" in second.errors) == (2, True)
            assert before.keys() <= contents(place).keys()
        again = run(command, home)
        assert again.code == 0, (moment, again.errors)
        found = results(place)
        assert found.keys() == expected.keys(), moment
        for file in expected:
            # The demos train for a time, and not for a number of steps.
            if file.endswith(("model.safetensors", ".npy", ".csv")) and "demo" not in name:
                assert found[file] == expected[file], (moment, file)

    mine = (place if "." in name else place / out_of(name)) / "train-00000.txt"
    mine.write_text("mine")
    before = contents(place)
    assert run(f"{command} --overwrite", home).code == 0
    assert mine.read_text() == "mine"
    moved = {data for file, data in contents(place).items() if "earlier" in file.split(os.sep)}
    assert set(before.values()) - moved == {b"mine"}
