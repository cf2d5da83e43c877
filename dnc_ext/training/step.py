"""One training step, from image indices to updated weights, and its replay as a CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from dnc_ext import distributed
from dnc_ext.errors import InputError
from dnc_ext.training.augmentation import rotate
from dnc_ext.training.capture import record_cuda_graph
from dnc_ext.training.placement import RemotePixels
from dnc_ext.training.recipe import Batch, Recipe
from dnc_ext.training.source import SourceRecipe
from dnc_ext.training.student import changing

FIRST_LOSS_SCALE = 2.0**12  # torch starts at 2¹⁶, and would skip the first of only 60 steps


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
        self.scaler = self._new_scaler()
        if self.scaler.is_enabled() and isinstance(self.optimizer, torch.optim.SGD):
            for parameter in self.parameters:  # fused SGD leaves it unset if it skips a first step
                self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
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
        self.scaler.scale(loss).backward()
        distributed.average([p.grad for p in self.parameters if p.grad is not None])
        self.scaler.step(self.optimizer)  # a fused one skips an overflow without asking the host
        self.scaler.update()
        return loss.detach()

    def changing(self) -> list[Tensor]:
        """What an update writes to, apart from the optimiser's state."""
        return list(self.named_changing().values())

    def named_changing(self) -> dict[str, Tensor]:
        parts = {"model": changing(self.student.model), "heads": changing(self.recipe.heads)}
        return {f"{part}/{name}": t for part, named in parts.items() for name, t in named.items()}

    def capture(self) -> bool:
        """Before the first step: makes every step a replay of one update, on fixed buffers."""
        self._captured = True
        buffers = {name: tensor.clone() for name, tensor in self.draw(0).items()}
        restore, scaling = snapshot(self.changing()), self.scaler.state_dict()
        replay = record_cuda_graph(lambda: self.update(buffers))
        restore()  # recording runs the update, and that must not count
        for state in self.optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()
        if replay is None:  # which may have left the scaler half-way through a step
            self._captured, self.scaler = False, self._new_scaler()
            return False
        self.scaler.load_state_dict(scaling)

        def update(batch: Batch) -> Tensor:
            for name, tensor in batch.items():
                buffers[name].copy_(tensor)
            return replay().clone()

        self._update = update
        return True

    def _new_scaler(self) -> torch.amp.GradScaler:
        """Small gradients vanish in float16, unless the loss is scaled up."""
        narrow = self.student.dtype == torch.float16
        return torch.amp.GradScaler(self.student.device.type, FIRST_LOSS_SCALE, enabled=narrow)


def snapshot(tensors: list[Tensor]) -> Callable[[], None]:
    """Returns a function that gives the tensors their present values back, in place."""
    saved = [tensor.detach().clone() for tensor in tensors]

    def restore() -> None:
        for tensor, value in zip(tensors, saved, strict=True):
            tensor.detach().copy_(value)

    return restore
