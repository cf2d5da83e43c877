"""One training step, from image indices to updated weights, and its replay as a CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from dnc_ext import distributed
from dnc_ext.errors import DncError, InputError, first_line
from dnc_ext.training.augmentation import rotate
from dnc_ext.training.placement import RemotePixels
from dnc_ext.training.recipe import Batch, Recipe
from dnc_ext.training.source import SourceRecipe
from dnc_ext.training.student import changing

WARM_UP_RUNS = 3

# Takes a function without arguments and returns one that does the same work again.
Recorder = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]


class Step:
    """`step(number)` trains on that step's batch, and returns the loss without waiting for it."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.student, self.settings = recipe, recipe.student, recipe.settings
        everything = (*self.student.model.parameters(), *recipe.heads.parameters())
        self.parameters = [parameter for parameter in everything if parameter.requires_grad]
        if self.peak_rate > torch.finfo(torch.float32).max:
            raise InputError(f"the learning rate {self.peak_rate} is past the range of float32")
        self.rate = torch.zeros((), device=self.student.device)
        self.optimizer = recipe.optimizer(self.parameters, self.rate)
        # Or torch warns, at the first warm-up step, that a capturable optimiser ran uncaptured.
        vars(self.optimizer)["_warned_capturable_if_run_uncaptured"] = True
        self._update, self._captured = self.update, False

    @property
    def peak_rate(self) -> float:
        return self.settings.learning_rate or self.recipe.learning_rate

    def __call__(self, number: int) -> Tensor:
        if self.recipe.dropout:
            rng = self.settings.generator("dropout", number)
            self.student.seed_dropout(int(rng.integers(2**62)) + distributed.rank())
        self.rate.fill_(self.peak_rate * self.recipe.schedule(number))
        batch = self.draw(number)
        # Two cards may round a teacher differently, and then choose other neighbours.
        distributed.broadcast([self.rate, *batch.values()])
        return self._update(batch)

    def draw(self, number: int) -> Batch:
        """Everything random, and everything else that changes from step to step."""
        batch = self.recipe.draw(number)
        if "draws" not in batch:
            rng, size = self.settings.generator("views", number), self.student.preprocessing.size
            batch["draws"] = self.settings.augmentation.draw(rng, len(batch["index"]), size)
        if self.settings.augmentation.rotate:
            rng = self.settings.generator("quarters", number)
            batch["quarters"] = torch.from_numpy(rng.integers(4, size=len(batch["index"])))
        return self.student.upload_all(batch | self._fetch(batch) if self._captured else batch)

    def _fetch(self, batch: Batch) -> Batch:
        """The batch's images that are not on the device, since a CUDA graph cannot read them."""
        wanted = {"pixels": (self.student.pixels, batch["index"])}
        if isinstance(self.recipe, SourceRecipe):
            wanted["source_pixels"] = self.recipe.source.images.pixels, batch["source"]
        return {
            name: pixels[index]
            for name, (pixels, index) in wanted.items()
            if isinstance(pixels, RemotePixels)
        }

    @torch.enable_grad()
    def update(self, batch: Batch) -> Tensor:
        """The device's work, the same for every batch."""
        self.optimizer.zero_grad()
        views = self.student.views(batch["index"], batch["draws"], batch.get("pixels"))
        if "quarters" in batch:
            views = rotate(views, batch["quarters"])
        with self.student.spreading():
            loss = self.recipe.loss(views, batch)
        if not loss.requires_grad:
            raise InputError("the model's features depend on no parameter that requires grad")
        loss.backward()
        distributed.average([p.grad for p in self.parameters if p.grad is not None])
        self.optimizer.step()
        return loss.detach()

    def changing(self) -> list[Tensor]:
        """What an update writes to, apart from the optimiser's state."""
        return list(self.named_changing().values())

    def named_changing(self) -> dict[str, Tensor]:
        parts = {"model": changing(self.student.model), "heads": changing(self.recipe.heads)}
        return {f"{part}/{name}": t for part, named in parts.items() for name, t in named.items()}

    def capture(self, record: Recorder) -> None:
        """Before the first step: makes every step a replay of one update, on fixed buffers."""
        self._captured = True
        buffers = {name: tensor.clone() for name, tensor in self.draw(0).items()}
        restore = snapshot(self.changing())
        try:
            replay = record(lambda: self.update(buffers))
        finally:  # recording runs the update, and that must not count
            restore()
            for state in self.optimizer.state.values():
                for tensor in state.values():
                    tensor.zero_()

        def update(batch: Batch) -> Tensor:
            for name, tensor in batch.items():
                buffers[name].copy_(tensor)
            return replay().clone()

        self._update = update


def snapshot(tensors: list[Tensor]) -> Callable[[], None]:
    """Returns a function that gives the tensors their present values back, in place."""
    saved = [tensor.detach().clone() for tensor in tensors]

    def restore() -> None:
        for tensor, value in zip(tensors, saved, strict=True):
            tensor.detach().copy_(value)

    return restore


def record_cuda_graph(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """The `Recorder` for the current GPU."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_RUNS):  # builds, checks and packs; creates the optimiser's state
            run()
    torch.cuda.current_stream().wait_stream(stream)
    try:
        with torch.cuda.graph(graph, stream=stream):
            result = run()
    except RuntimeError as error:
        raise DncError(
            f"the step cannot be captured in a CUDA graph ({first_line(error)}); pass capture=False"
        ) from error

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
