"""Each package's main jobs on a stand-in for a GPU, and the stand-in's own rules."""

import copy
import os
import pkgutil
import shutil
import threading

import gpu_jobs
import numpy as np
import pytest
import torch
from stand_in import HALVED, WIDENED, DeviceFault, stand_in
from torch.utils.checkpoint import checkpoint

import simdata


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A job's work and its result on the CPU, which are made once."""
    made = {}

    def prepared(name):
        if name not in made:
            work = gpu_jobs.prepared(name, folder := tmp_path_factory.mktemp("job"))
            made[name] = folder, work, work("cpu")
        folder, work, wanted = made[name]
        for earlier in folder.glob("cuda*"):
            shutil.rmtree(earlier)
        return work, wanted

    return prepared


@pytest.mark.slow
@pytest.mark.parametrize("name", gpu_jobs.JOBS)
def test_a_job_gives_the_cpus_result_on_each_kind_of_gpu(name, job):
    work, wanted = job(name)
    for kind in ("cuda",) if name in gpu_jobs.NEED_FLOAT64 else ("cuda", "mps"):
        with stand_in(kind) as device:
            gpu_jobs.compared(work(kind), wanted)
        assert device.made > gpu_jobs.LEAST_BYTES, "the job left the device unused"
        if (name, kind) == ("memguard finetune", "cuda"):
            assert device.autocast, "it was not trained in bfloat16"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("memguard audit", "memguard.attacks.language_model.best_tokens"),
        ("probes chats", "probes.methods.readouts.Readout.pool"),
        ("psvit train tiny", "psvit.losses.frame_losses"),
        ("framecast train text-classification", "framecast.generate._finite"),
        ("kernels backends", "psvit_kernels.torch_attention.run"),
    ],
)
def test_a_planted_arange_with_no_device_is_caught(name, target, job, monkeypatch):
    work, real = job(name)[0], pkgutil.resolve_name(target)

    def planted(*arguments, **named):
        tensor = next(x for x in arguments if isinstance(x, torch.Tensor))
        tensor + torch.arange(tensor.shape[-1])
        return real(*arguments, **named)

    monkeypatch.setattr(target, planted)
    with stand_in(), pytest.raises(DeviceFault, match="two devices") as caught:
        work("cuda")
    assert "planted" in [entry.name for entry in caught.traceback]


@pytest.mark.slow
def test_private_training_draws_dropout_from_no_known_seed_on_any_gpu(tmp_path, monkeypatch):
    from memguard_kit import make_model, make_tokenizer, sentences

    import memguard

    for part in (make_model(), make_tokenizer()):
        part.save_pretrained(tmp_path / "base")
    seeds, privacy = [], memguard.Privacy(epsilon=8)

    def stop(*_):
        seeds.append(device.generator.initial_seed())
        raise KeyboardInterrupt

    monkeypatch.setattr("memguard.tuning.privacy.UnitGradients.__call__", stop)
    for name in ("first", "second"):
        with stand_in("mps") as device, pytest.raises(KeyboardInterrupt):
            memguard.finetune(
                tmp_path / "base", sentences([9] * 8), tmp_path / name, privacy=privacy
            )
    assert seeds[0] != seeds[1]


@pytest.mark.slow
def test_a_model_that_is_loaded_for_the_user_fetches_no_kernels(tmp_path):
    """transformers does so only on a GPU, as the model first goes into training or out of it."""
    from memguard_kit import make_model
    from transformers import AutoModel

    import memguard
    from probes.features.loading import load_weights

    make_model("llama").save_pretrained(tmp_path)
    assert not memguard.load_model(tmp_path, device="cpu").use_kernels
    assert not load_weights(AutoModel, str(tmp_path)).use_kernels


def test_simdatas_batches_go_to_a_device(tmp_path):
    """It meets torch only in a `DataLoader`."""
    simulator = simdata.Simulator("pendulum", size=16, frames=3)
    simdata.generate(simulator, tmp_path / "data", clips=10, ood_clips=0, workers=1)
    clips = simdata.ClipDataset(tmp_path / "data")
    with stand_in():
        batch = next(iter(torch.utils.data.DataLoader(clips, 2)))
        moved = {name: x.to("cuda") for name, x in batch.items() if isinstance(x, torch.Tensor)}
        assert np.array_equal(moved["frames"][1].cpu(), clips[1]["frames"])


def outcome(code, kind="cuda"):
    """`g` is on the device and `c` on the CPU, with the indices `gi` and `ci`."""
    with stand_in(kind):
        names = {"g": torch.ones(3, device=kind), "gi": torch.arange(3).to(kind)}
        names |= {"c": torch.ones(3), "ci": torch.arange(3), "torch": torch, "np": np}
        return eval(code, names | {"copy": copy}).device.type


@pytest.mark.parametrize(
    ("code", "place"),
    [
        ("g * c[0]", "cuda"),
        ("c[0] * g", "cuda"),
        ("g[ci]", "cuda"),
        ("g[c > 0]", "cuda"),
        ("g.copy_(c)", "cuda"),
        ("c.copy_(g)", "cpu"),
        ("g.__setitem__(slice(None), c) or g", "cuda"),
        ("g.__setitem__(ci, c[0]) or g", "cuda"),
        ("c.to(g)", "cuda"),
        ("g.new_tensor([1])", "cuda"),
        ("torch.zeros_like(g, device='cpu')", "cpu"),
        ("torch.as_tensor(c, device='cuda') is c or c", "cpu"),
        ("torch.as_tensor(np.ones(2), device='cuda')", "cuda"),
        ("torch.from_numpy(g.cpu().numpy())", "cpu"),
        ("copy.deepcopy(g)", "cuda"),
        ("torch.nn.Linear(3, 1).cuda()(g)", "cuda"),
        ("torch.rand(2, generator=torch.Generator('cuda'), device='cuda')", "cuda"),
        ("g.double()", "cuda"),
    ],
)
def test_it_allows_what_cuda_allows(code, place):
    assert outcome(code) == place


@pytest.mark.parametrize(
    "code",
    [
        "g + c",
        "g[0] + c",
        "c[0].add_(g[0])",
        "torch.cat([g, c])",
        "torch.stack([g[0], c[0]])",
        "g.gather(0, ci)",
        "c[gi]",
        "g.__setitem__(ci, c)",
        "g.numpy()",
        "np.asarray(g)",
        "torch.nn.Linear(3, 1)(g)",
        "g.uniform_(generator=torch.Generator())",
        "torch.rand(2, generator=torch.Generator('cuda'))",
    ],
)
def test_it_refuses_what_cuda_refuses(code):
    with pytest.raises(DeviceFault):
        outcome(code)


@pytest.mark.parametrize("code", ["g.double()", "c.double().to('mps')", "g.sum(dtype=float)"])
def test_apples_has_no_float64(code):
    assert outcome("g.cpu().double()", "mps") == "cpu"
    with pytest.raises(DeviceFault, match="float64"):
        outcome(code, "mps")


def test_the_backward_pass_and_other_threads_are_checked_too():
    places = []
    with stand_in():
        weight = torch.ones(3, device="cuda", requires_grad=True)
        checkpoint(torch.sin, weight, use_reentrant=False).sum().backward()
        thread = threading.Thread(target=lambda: places.append((weight.grad + 1).device.type))
        thread.start()
        thread.join()
        weight.register_hook(lambda grad: grad + torch.arange(3))
        with pytest.raises(DeviceFault):
            weight.sum().backward()
    assert places == ["cuda"]


def test_a_forked_process_cannot_use_it(monkeypatch):
    with stand_in():
        tensor = torch.ones(3, device="cuda")
        monkeypatch.setattr(os, "getpid", lambda: -1)
        with pytest.raises(DeviceFault, match="forked"):
            tensor.sum()


def test_its_draws_are_its_own():
    with stand_in():
        torch.manual_seed(0)
        drawn, on_cpu = torch.rand(3, device="cuda").cpu(), torch.rand(3)
    assert on_cpu.equal(torch.rand(3, generator=torch.Generator().manual_seed(0)))
    assert not drawn.equal(on_cpu)


def test_its_autocast_is_cudas():
    has_rule = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in HALVED | WIDENED:
        overloads = getattr(torch.ops.aten, name).overloads()
        operators = [f"aten::{name}.{one}".removesuffix(".default") for one in overloads]
        known = set(operators) & set(torch._C._dispatch_get_all_op_names())
        assert any(has_rule(operator, "AutocastCUDA") for operator in known), name
    with stand_in(), torch.autocast("cuda", torch.bfloat16):
        product = torch.ones(2, 2, device="cuda") @ torch.ones(2, device="cuda")
        dtypes = product.dtype, product.sum().dtype, (torch.ones(2, 2) @ torch.ones(2)).dtype
    assert dtypes == (torch.bfloat16, torch.float32, torch.float32)
