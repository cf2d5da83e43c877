"""What each process of test_distributed.py does: `python -m tests.training.two_ranks OUT`."""

import contextlib
import io
import logging
import signal
import sys
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from timm.layers import BatchNormAct2d
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dnc_ext import distributed, progress
from dnc_ext.adapt import prepare, save_adapter
from dnc_ext.data import load_digits
from dnc_ext.errors import InputError
from dnc_ext.experiments.pretrain import execute
from dnc_ext.recipes import RECIPES, byol
from dnc_ext.settings.research import Pretrain
from tests.pictures import class_folders
from tests.recipes.test_conform import run, state


def source_model():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3, 1, 1, bias=False), BatchNormAct2d(8), nn.Conv2d(8, 8, 3, 2, 1)]
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), nn.BatchNorm1d(128, momentum=None))


def model_of(rank):
    prepare(model := source_model(), "dc-9", l1=(1e-6, 1e-4)[rank])
    return model


def first_step(recipe, images, batch_size):
    """Each rank starts from a factorisation of its own."""
    model, gradients = model_of(distributed.rank()), []

    def note(optimizer, *_):
        if not isinstance(optimizer, torch.optim.LBFGS):  # which fits the source's classifier
            gradients.extend(p.grad.clone() for g in optimizer.param_groups for p in g["params"])

    with register_optimizer_step_pre_hook(note), patch.object(byol, "HIDDEN", 32):
        training = run(model, images, recipe, steps=1, batch_size=batch_size, learning_rate=1e-6)
    return {"losses": training.losses, "gradients": gradients, "state": state(model)}


def first_steps(images):
    """Seven images do not divide by two."""
    return {recipe: first_step(recipe, images, 7) for recipe in RECIPES}


def interrupted_on_rank_1(images, path):
    """Each rank has a path of its own, as on two machines."""
    model, taken = model_of(distributed.rank()), []

    def on_step(number, loss):
        taken.append(number)
        if number == 2 and distributed.rank() == 1:
            signal.raise_signal(signal.SIGTERM)

    try:
        run(model, images, "simclr", checkpoint=path, on_step=on_step)
    except SystemExit as stop:
        taken.append(stop.code)
    run(model, images, "simclr", checkpoint=path, on_step=on_step)
    return {"taken": taken, "state": state(model)}


def pretrain(folder):
    """Each rank has a folder of its own, as on two machines."""
    data, said = class_folders(folder / "data", classes=2, images=4), BufferingHandler(100)
    logging.getLogger("dnc_ext").addHandler(said)
    logging.getLogger("dnc_ext").setLevel(logging.INFO)
    options = {"model": "conv4", "size": 32, "epochs": 2, "learning_rate": 1e-3, "device": "cpu"}
    job = Pretrain(data=data, out=folder / "source.safetensors", **options)
    result = execute(job)
    return {
        "loss": result and result["loss"],
        "spoke": bool(said.buffer),
        "wrote": job.out.exists(),
    }


def main(out):
    images, rank, results = load_digits().split(20)[0], distributed.rank(), {}
    results["first steps"] = first_steps(images)
    results["resumed"] = interrupted_on_rank_1(images, out / f"checkpoint{rank}")
    results["pretrained"] = pretrain(out / f"machine{rank}")

    model, progress.LOG_INTERVAL_SECONDS = model_of(rank), 0
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        results["ranks"] = run(model, images, "simclr", progress=True).ranks
    results |= {"state": state(model), "shown": shown.getvalue()}
    save_adapter(model, out / f"adapter{rank}")

    sent = []
    for steps in (1, 2):
        with (
            patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums,
            patch.object(dist, "broadcast", wraps=dist.broadcast) as copies,
        ):
            run(model_of(rank), images, steps=steps, far=1)
        sent.append([[c.args[0].numel() for c in spy.call_args_list] for spy in (sums, copies)])
    results["sent"] = sent

    results["refusals"] = []
    for model, seed in ((model_of(0), rank), (source_model() if rank else model_of(0), 0)):
        try:
            run(model, images, seed=seed)
        except InputError as error:
            results["refusals"].append(str(error))
    torch.save(results, out / f"results{rank}")


if __name__ == "__main__":
    with distributed.joined(torch.device("cpu")):
        main(Path(sys.argv[1]))
