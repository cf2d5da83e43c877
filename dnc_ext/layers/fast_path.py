"""FastPath: a faster way to call a model, at a chosen precision."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from dnc_ext.layers.atom_conv import AtomConv2d
from dnc_ext.layers.blocks import Block, TransformerBlock
from dnc_ext.layers.chains import Chains
from dnc_ext.layers.comparing import difference, rehearse, sample_of
from dnc_ext.layers.narrowing import MEASURED_IMAGES, bearing_bytes
from dnc_ext.layers.program import Program
from dnc_ext.layers.recognising import recognised
from dnc_ext.layers.replacing import is_watched
from dnc_ext.layers.shadow import Shadow
from dnc_ext.layers.steps import Packing, run_alone
from dnc_ext.layers.tracing import UntraceableError, cuts_patches, is_packable, trace
from dnc_ext.ops.precision import multiplies_bytes, packs_products, resolve_precision
from dnc_ext.settings import ENCODING_PRECISION

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# The relative error that a graph may have. The coarse one is for 16-bit integers and a GPU's TF32.
FINE_TOLERANCE, COARSE_TOLERANCE, HALF_TOLERANCE = 1e-3, 1e-2, 5e-2
NO_NORMS = "it calls no BatchNorm2d in eval mode that is free of hooks"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Coverage:
    norms: int  # how many BatchNorm calls are joined with their neighbours
    refusal: str | None = None  # if none is, why
    packed: int = 0  # how many convolutions and linear layers run on packed filters


class FastPath(nn.Module):
    """Calls `model` through a graph, traced anew when its modules, modes or hooks change.

    A graph is first compared with the model, on a sample of the first batch of each image size.
    If its integers are too coarse it runs in float32, and if it still differs, the model runs.
    With "int8", the first images also decide which layers keep 16 bits.
    The model's modules are shared and left as they are; those with hooks run as themselves.
    `estimate` lets gradients come from narrower products, and the atoms' from part of the batch.
    `fixed` promises that nothing writes to the weights while this lives, so they are read once.
    """

    def __init__(
        self,
        model: nn.Module,
        precision: str = "float32",
        estimate: bool = False,
        fixed: bool = False,
    ) -> None:
        super().__init__()
        ENCODING_PRECISION.require("precision", precision)
        self.model, self.training = model, model.training
        self._asked, self._packing = precision, Packing(estimate, fixed)
        self._state: list[tuple[Any, ...]] = []
        self._program: Program | Shadow | None = None
        self._coverage, self._precision = Coverage(0), "float32"
        self._autocast = self._dtype = torch.float32
        self._ran: dict[nn.Module, str] = {}
        self._trained = False
        self._compared: set[tuple[Any, ...]] = set()
        self._contiguous: bool | None = None  # whether the model needs NCHW; None until known

    @property
    def precision(self) -> str:
        """The type of the products' operands: "float32", "bfloat16", "float16" or "int16"; or
        "int8", once any layer has been given that."""
        self._refresh()
        return "int8" if self._packing.in_bytes and self._precision == "int16" else self._precision

    @property
    def dtype(self) -> torch.dtype:
        """The best dtype for inputs. float32 always serves."""
        self._refresh()
        return self._dtype

    @property
    def kernels(self) -> dict[str, int]:
        """How many layers each kernel served in the last training call, or else the last call."""
        alone = (m for m in self.model.modules() if type(m) is AtomConv2d and m not in self._ran)
        names = [name for layer in alone for name in dict.fromkeys(layer.plan or ())]
        return dict(Counter([*self._ran.values(), *names]))

    @property
    def coverage(self) -> Coverage:
        """What is joined in the model as it stands."""
        self._refresh()
        return self._coverage

    def forward(self, x: Tensor) -> Any:
        self._refresh()
        case = x.shape[1:], torch.is_grad_enabled()
        if self._program is not None and case not in self._compared and x.numel():
            self._compare(self._program, x)
            self._compared.add(case)
            if self._asked == "int8" and not torch.is_grad_enabled():
                self._narrow(x[:MEASURED_IMAGES])
        self._packing.ran = {}
        if torch.is_grad_enabled() or not self._trained:
            self._ran, self._trained = self._packing.ran, torch.is_grad_enabled()
        # A CUDA graph must hold the casts of the weights, so autocast may not keep them.
        autocast = partial(torch.autocast, x.device.type, self._autocast, cache_enabled=False)
        with nullcontext() if self._autocast == torch.float32 else autocast():
            return self._plain(x) if self._program is None else self._program(x)

    def _plain(self, x: Tensor) -> Any:
        """Our batches are channels-last, which a forward that calls `view` may not take."""
        if self._contiguous is None and not x.is_contiguous():
            sample = sample_of(x, self.model, self._state[0][1])
            fails = rehearse(self.model, self.model, sample) is None
            self._contiguous = fails and bool(rehearse(self.model, self.model, sample.contiguous()))
        return self.model(x.contiguous() if self._contiguous else x)

    def _compare(self, program: Program | Shadow, x: Tensor) -> None:
        """Gives up the integers, or the graph, if they do not give what the model gives."""
        sample, packing = sample_of(x, self.model, self._state[0][1]), self._packing
        true = rehearse(self.model, self.model, sample)
        true = true or rehearse(self.model, self.model, sample.contiguous())
        if not true:
            self._give_up("it cannot be compared with its graph on a sample of the batch")
            return

        def error(precision: str) -> float:
            usual, packing.precision, packing.ran = packing.precision, precision, {}
            try:
                return difference(rehearse(program, self.model, sample), true)
            finally:
                packing.precision = usual

        if packing.precision == "int16":
            if (coarse := error("int16")) <= COARSE_TOLERANCE:
                return
            log.debug(f"Multiplying in float32, since integers err by {coarse:.1%} in this model")
            self._precision = packing.precision = "float32"
        # Rounding to 16-bit floats was asked for, so only the graph is on trial.
        tolerance = FINE_TOLERANCE if x.is_cpu else COARSE_TOLERANCE
        if error("float32") > (HALF_TOLERANCE if sample.element_size() == 2 else tolerance):
            self._give_up("its graph does not give the same result")

    def _narrow(self, x: Tensor) -> None:
        """Gives 8 bits to the layers that bear them on these images, if that is faster here."""
        packing, program = self._packing, self._program
        if program is None or packing.precision != "int16" or not multiplies_bytes():
            return
        packing.in_bytes, packing.candidates, packing.ran = frozenset(), {}, {}
        if not (true := rehearse(program, self.model, x)):
            return

        def error(layers: frozenset[nn.Module]) -> float:
            packing.in_bytes = layers
            return difference(rehearse(program, self.model, x), true, by_channel=False)

        packing.in_bytes = bearing_bytes(list(packing.candidates), error)
        log.debug(f"{len(packing.in_bytes)} of {len(packing.candidates)} layers take 8 bits")

    def _give_up(self, reason: str) -> None:
        log.debug(f"Running the model as it is, since {reason}")
        self._program, self._coverage = None, Coverage(0, reason)
        self._packing.caches.clear()
        self._settle(self._precision)

    def __getstate__(self) -> dict[str, Any]:
        """A copy traces and packs anew."""
        packing = Packing(self._packing.estimate, self._packing.fixed)
        return vars(self) | {"_state": [], "_program": None, "_packing": packing}

    def _refresh(self) -> None:
        first = next(chain(self.model.parameters(), self.model.buffers()), torch.empty(0))
        state: list[tuple[Any, ...]] = [(first.device, first.dtype)]
        state += [(module, module.training, is_watched(module)) for module in self.model.modules()]
        if state == self._state:
            return
        precision = resolve_precision(self._asked, first.device)
        packs = first.dtype == torch.float32 and packs_products(precision, first.device)
        if not (packs and self._pack()):
            self._trace(packs=False)  # a shallower graph may yet be traceable
        self._state, self._compared = state, set()
        self._settle(precision)

    def _settle(self, precision: str) -> None:
        """Shares out the precision between our packed layers and autocast."""
        if self._coverage.packed:
            self._precision, self._packing.precision = precision, precision
            self._autocast = torch.float32
        else:  # torch has no int16
            self._precision = precision if precision in DTYPES else "float32"
            self._packing.precision, self._autocast = "float32", DTYPES[self._precision]
        self._dtype = torch.float32 if self._state[0][0].type == "cpu" else self._autocast

    def _pack(self) -> bool:
        """A transformer needs no graph, which would fix its size. Other models may have none."""
        blocks = list(filter(None, map(recognised, self.model.modules())))
        if not any(isinstance(block, TransformerBlock) for block in blocks) and self._trace(True):
            return True
        if blocks:
            self._shadow(blocks)
        return bool(blocks)

    def _shadow(self, blocks: list[Block]) -> None:
        """Runs the model's own code, but for these blocks and the packable layers outside them."""
        inside = {module for block in blocks for module in block.module.modules()}
        outside = (module for module in self.model.modules() if module not in inside)
        layers = [module for module in outside if is_packable(module) or cuts_patches(module)]
        forwards: dict[nn.Module, Callable[..., Any]] = {
            **{block.module: partial(block.run, self._packing) for block in blocks},
            **{layer: partial(run_alone, self._packing, layer) for layer in layers},
        }
        self._program = Shadow(self.model, forwards)
        self._coverage = Coverage(0, NO_NORMS, len(layers) + sum(block.layers for block in blocks))

    def _trace(self, packs: bool) -> bool:
        self._program = None
        try:
            holder, graph = trace(self.model, packs)
        except UntraceableError as error:
            self._coverage = Coverage(0, str(error))
            return False
        chains = Chains(holder, graph, self._packing, packs)
        refusal = None if chains.norms else NO_NORMS
        self._coverage = Coverage(chains.norms, refusal, chains.packed)
        if chains.norms or chains.packed:
            self._program = Program(holder, graph)
        return True
