"""One training step, from image indices to updated weights."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from dnc_ext import devices, distributed
from dnc_ext.adapt.bands import keep_visible
from dnc_ext.errors import InputError
from dnc_ext.training.augmentation import rotate
from dnc_ext.training.capture import record_cuda_graph
from dnc_ext.training.recipe import Batch, Recipe, changing

FIRST_LOSS_SCALE = 2.0**12  # torch starts at 2¹⁶, and would skip the first of only 60 steps


class Step:
    """`step(number)` trains on that step's batch, and returns the loss without waiting for it."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.student, self.settings = recipe, recipe.student, recipe.settings
        # What an update writes to, apart from the optimiser's state.
        self.changing = changing(self.student.model, "model") | changing(recipe.heads, "heads")
        self.parameters = [t for t in self.changing.values() if isinstance(t, nn.Parameter)]
        if self.peak_rate > torch.finfo(torch.float32).max:
            raise InputError(f"the learning rate {self.peak_rate} is past the range of float32")
        self.rate = torch.zeros((), device=self.student.device)
        self.optimizer, self.scaler = recipe.optimizer(self.parameters, self.rate), self._scaler()
        keep_visible(self.student.model, self.optimizer)
        if self.scaler.is_enabled() and isinstance(self.optimizer, torch.optim.SGD):
            for parameter in self.parameters:  # fused SGD leaves it unset if it skips a first step
                self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        self._buffers: Batch = {}
        self._replay: Callable[[], Tensor] | None = None

    @property
    def peak_rate(self) -> float:
        return self.settings.learning_rate or self.recipe.learning_rate

    def __call__(self, number: int) -> Tensor:
        if self.recipe.dropout:
            seed = int(self.settings.generator("dropout", number).integers(2**62))
            devices.seed(self.student.device, seed + distributed.rank())
        self.rate.fill_(self.peak_rate * self.recipe.schedule(number))
        batch = self.draw(number, fetch=self._replay is not None)
        # Two cards may round a teacher differently, and then choose other neighbours.
        distributed.broadcast([self.rate, *batch.values()])
        if self._replay is None:
            return self.update(batch)
        for name, tensor in batch.items():
            self._buffers[name].copy_(tensor)
        return self._replay().clone()

    def draw(self, number: int, fetch: bool = False) -> Batch:
        """All that changes from step to step. `fetch` adds the images that a graph cannot reach."""
        batch, generator = self.recipe.draw(number), self.settings.generator
        if "draws" not in batch:
            batch["draws"] = self.recipe.draws(generator("views", number), batch["index"])
        if self.settings.augmentation.rotate:
            quarters = generator("quarters", number).integers(4, size=len(batch["index"]))
            batch["quarters"] = torch.from_numpy(quarters)
        for name, images in self.recipe.image_sets.items():
            if fetch and images.store.resident is None:
                batch[f"{name}_pixels"] = images.store[batch[name]]
        return self.recipe.upload(batch)

    @torch.enable_grad()
    def update(self, batch: Batch) -> Tensor:
        """The device's work, the same for every batch."""
        self.optimizer.zero_grad()
        views = self.recipe.views(batch)
        if "quarters" in batch:
            views = rotate(views, batch["quarters"])
        if not (loss := self.recipe.loss(views, batch)).requires_grad:
            raise InputError("the model's features depend on no parameter that requires grad")
        self.scaler.scale(loss).backward()
        distributed.average([p.grad for p in self.parameters if p.grad is not None])
        self.scaler.step(self.optimizer)  # a fused one skips an overflow without asking the host
        self.scaler.update()
        return loss.detach()

    def capture(self) -> bool:
        """Before the first step: tries to make every step a replay of one update."""
        self._buffers = {name: t.clone() for name, t in self.draw(0, fetch=True).items()}
        restore, scaling = snapshot(self.changing.values()), self.scaler.state_dict()
        self._replay = record_cuda_graph(lambda: self.update(self._buffers))
        restore()  # recording runs the update, and that must not count
        for state in self.optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()
        if self._replay is None:  # which may have left the scaler half-way through a step
            self.scaler = self._scaler()
        self.scaler.load_state_dict(scaling)
        return self._replay is not None

    def _scaler(self) -> torch.amp.GradScaler:
        """Small gradients vanish in float16, unless the loss is scaled up."""
        narrow = self.student.products == "float16"
        return torch.amp.GradScaler(self.student.device.type, FIRST_LOSS_SCALE, enabled=narrow)


def snapshot(tensors: Iterable[Tensor]) -> Callable[[], None]:
    """Returns a function that gives the tensors their present values back, in place."""
    saved = [(tensor.detach(), tensor.detach().clone()) for tensor in tensors]

    def restore() -> None:
        for tensor, value in saved:
            tensor.copy_(value)

    return restore
