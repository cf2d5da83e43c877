"""Training on each kind of card: on a stand-in and, where there is one, on a real GPU."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from dnc_ext.data import load_digits
from dnc_ext.devices import choose_device
from dnc_ext.errors import DncWarning, InputError, out_of_memory
from dnc_ext.ops import native
from dnc_ext.training import step
from tests.recipes.test_conform import changed, each_recipe, make_step, run, small_model, state
from tests.training.card import Card, Operations

T4, V100 = (7, 5), (7, 0)


@pytest.fixture(scope="module")
def images():
    return load_digits().split(40)[0]


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        self.function(x)
        return x


def pair_of_runs(images, recipe, make=small_model, **options):
    """Eager and captured: (record, weights) of each."""
    for capture in False, True:
        model = make()
        yield run(model, images, recipe, capture=capture, **options), state(model)


@each_recipe
@pytest.mark.parametrize("precision", ["float32", "auto"])
def test_a_graph_without_our_kernels_trains_as_eager_steps_do(
    images, recipe, precision, monkeypatch
):
    Card(monkeypatch, T4)
    options = {"precision": precision, "learning_rate": 0.01, "steps": 3}
    (eager, expected), (graph, found) = pair_of_runs(images, recipe, **options)
    assert (eager.captured, graph.captured) == (False, True)
    assert graph.precision == {"auto": "float16"}.get(precision, precision)
    assert graph.losses == eager.losses
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@each_recipe
def test_drawing_a_batch_never_waits_for_the_device(images, recipe):
    drawing = make_step(small_model(), images, recipe)
    with Operations() as operations:
        drawing.draw(1)
    assert not operations.waits()
    assert len(operations.ran) < 30


def test_a_failed_capture_warns_and_takes_eager_steps_on_the_first_stream(images, monkeypatch):
    card, streams = Card(monkeypatch, T4), []

    def branching():
        return small_model().append(Calling(lambda x: x.any() and streams.append(card.stream)))

    with pytest.warns(DncWarning, match="eager steps") as caught:
        (eager, expected), (fallen, found) = pair_of_runs(
            images, "simclr", branching, precision="auto"
        )
    assert (len(caught), fallen.captured, fallen.losses) == (1, False, eager.losses)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert set(streams[-4:]) == {card.first_stream} == {card.stream}
    assert (card.generator_spoilt, card.sync_mode) == (False, 0)


@pytest.mark.parametrize("during_capture", [False, True])
def test_out_of_memory_is_no_failed_capture(images, monkeypatch, during_capture):
    card = Card(monkeypatch)

    def allocate(x):
        if card.stream is not card.first_stream and card.capturing == during_capture:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    model = small_model().append(Calling(allocate))
    before = state(model)
    with warnings.catch_warnings(action="error"), pytest.raises(torch.OutOfMemoryError):
        run(model, images, "simclr")
    assert card.stream is card.first_stream
    assert not changed(model, before)


def test_out_of_memory_is_known_on_each_device():
    with ThreadPoolExecutor() as pool:  # glibc gives a thread whose request fails another heap
        on_the_cpu = pool.submit(torch.empty, 2**60, dtype=torch.uint8).exception()
    on_mps = RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB)")
    in_cublas = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`")
    assert all(map(out_of_memory, (on_the_cpu, on_mps, in_cublas, MemoryError())))
    assert not out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))


def test_loss_scaling_keeps_gradients_that_float16_would_lose(images, monkeypatch):
    Card(monkeypatch, T4)

    def change(precision):
        model = small_model("norm").append(nn.Linear(64, 64).requires_grad_(False))
        model[-1].weight.mul_(1.5e-3)
        run(model, images, "simclr", steps=1, precision=precision, learning_rate=1e3)
        return model[1].bias.detach()  # from 0, so weight decay adds nothing

    expected = change("float32")
    assert (change("auto") - expected).norm() < 0.2 * expected.norm()
    monkeypatch.setattr(step, "FIRST_LOSS_SCALE", 1.0)
    assert (change("auto") - expected).norm() > 0.8 * expected.norm()


@pytest.mark.parametrize("recipe", ["neighbors", "simclr"])
def test_steps_that_overflow_are_skipped_until_the_scale_fits(images, recipe, monkeypatch):
    Card(monkeypatch, T4)
    monkeypatch.setattr(step, "FIRST_LOSS_SCALE", 2.0**28)
    for steps, moves in (2, False), (20, True):
        model = small_model("norm")
        assert run(model, images, recipe, steps=steps, precision="auto").captured
        assert model[1].bias.isfinite().all()
        assert model[1].bias.any() == moves


@each_recipe
def test_no_float64_which_mps_lacks(images, recipe, monkeypatch):
    model = small_model()
    monkeypatch.setattr(native, "available", lambda device: False)
    run(small_model(), images, recipe, steps=1)  # decodes the float64 digits
    with Operations() as operations:
        run(model, images, recipe, steps=1, rotate=True)
    results = [(func, result) for func, *_, result in operations.ran if torch.is_tensor(result)]
    assert not [func for func, result in results if result.dtype == torch.float64]


@pytest.mark.parametrize(
    ("card", "built", "usable"),
    [
        (V100, "sm_75 sm_80 sm_120 compute_120", False),
        (T4, "sm_75 sm_80", True),
        ((8, 9), "sm_75 sm_86 sm_90a", True),
        ((12, 0), "sm_80 sm_90", False),
        ((12, 0), "sm_80 compute_90", True),
        ((9, 4), "gfx90a gfx942", True),
    ],
)
def test_a_card_that_torch_has_no_code_for_gives_the_cpu(monkeypatch, card, built, usable):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla")
    if usable:
        assert choose_device("auto") == choose_device("cuda") == torch.device("cuda")
        return
    reason = rf"the Tesla has compute capability {card[0]}.{card[1]}, but torch .* built for .*8\.0"
    with pytest.warns(DncWarning, match=f"using the CPU: {reason}"):
        assert choose_device("auto") == torch.device("cpu")
    with pytest.raises(InputError, match=reason):
        choose_device("cuda")


def test_auto_takes_apples_gpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    assert choose_device("auto") == torch.device("mps")


@pytest.mark.gpu
@each_recipe
@pytest.mark.parametrize("kernels", ["ours", "torch's", "float16"])
def test_a_cuda_graph_trains_as_eager_steps_do(images, recipe, kernels, monkeypatch):
    if kernels == "torch's":
        monkeypatch.setattr(native, "available", lambda device: False)
    if kernels == "float16":
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: T4)
    options = {"steps": 60, "precision": "auto", "learning_rate": 0.01}
    (eager, _), (graph, _) = pair_of_runs(images, recipe, lambda: small_model().cuda(), **options)
    assert (eager.captured, graph.captured) == (False, True)
    assert graph.precision == ("float16" if kernels == "float16" else "bfloat16")
    assert graph.losses[:10] == pytest.approx(eager.losses[:10], rel=0.02)
    assert np.mean(graph.losses[-10:]) == pytest.approx(np.mean(eager.losses[-10:]), rel=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("found_early", [True, False])
def test_a_cuda_card_works_on_after_a_failed_capture(images, found_early):
    def wait(x):
        if found_early or torch.cuda.is_current_stream_capturing():
            x.sum().item()

    with pytest.warns(DncWarning, match="eager steps"):
        training = run(small_model().append(Calling(wait)).cuda(), images, "simclr")
    assert (training.captured, len(training.losses)) == (False, 4)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(4, device="cuda").any()
    assert run(small_model().cuda(), images, "simclr").captured


@pytest.mark.gpu
def test_hooks_rule_out_the_cuda_graph(images):
    model, calls = small_model().cuda(), []
    model[4].register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    assert not run(model, images).captured
    assert sum(calls) == 4
