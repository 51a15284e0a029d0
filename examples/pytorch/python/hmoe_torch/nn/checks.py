"""Checks what must hold of a layer's weights, whichever tool has touched them.

Replicated weights are equal on all ranks, and no rank holds a copy of another's different experts. A due
check mixes a checksum of the former into the dispatch's tag, and so sends nothing. The ranks exchange their
samples only in the first call, when the tags differ, or when experts have changed as no step changes them.
"""

import weakref
import zlib
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.engine import Channel, Engine
from .held import HeldExperts, held_within
from .samples import (
    CLOSE,
    JUMP,
    ExpertSamples,
    Sample,
    are_distinct,
    can_sample,
    distance,
    is_telling,
    samples_of,
)
from .schedule import changes_so_far, is_due_in_turn

MOST_WATCHED = 32  # replicated tensors beside the router's; whatever makes one drift makes them all drift
ROUNDING = 1e-4  # a distance that kernels which do not repeat their bits may cause, in float32
_IF_MEANT = "If that is meant, pass check_weights=False."


class _Report(NamedTuple):
    """One rank's samples."""

    replicated: dict[str, Sample]
    experts: ExpertSamples
    earlier: ExpertSamples  # from the last comparison, or from when the experts were split
    whole: ExpertSamples  # from when they last came from the whole model's tensors


class CheckedChannel(Channel):
    """Watches the experts within `experts`, and the other parameters and the biases of `model`.

    Those whose names start with one of `routers` must be the same on all ranks. Any other may be split by
    hand, as in tensor parallelism, so it only counts once the ranks have been seen to agree on it.
    """

    def __init__(
        self, engine: Engine, tag: int, experts: nn.Module, model: nn.Module, routers: Sequence[str]
    ) -> None:
        super().__init__(engine, tag)
        self._experts, self._model, self._routers = weakref.ref(experts), weakref.ref(model), tuple(routers)
        self._calls, self._changes = 0, 0
        self._known: set[str] | None = None  # the replicated tensors at the last comparison
        self._agreed: set[str] = set()
        self._compares = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Channel:
        experts = memo.get(id(self._experts()))
        if experts is None:
            return super().__deepcopy__(memo)
        model = memo.get(id(self._model()), experts)
        return CheckedChannel(self.engine, self.tag_of_a_copy(), experts, model, self._routers)

    def mix_into(self, tag: int) -> int:
        self._compares = False
        if self.engine.form.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return tag
        self._calls += 1
        if self.engine.fails_late:  # so only what all ranks know may decide
            self._compares = is_due_in_turn(self._calls, self.tag)
            return tag
        changed, self._changes = self._changes != changes_so_far(), changes_so_far()
        if not (changed or is_due_in_turn(self._calls, self.tag)):
            return tag
        report = self._report()
        self._compares = self._known != report.replicated.keys() or _has_jumped(report)
        values = [
            value for name, sample in report.replicated.items() if name in self._agreed for value in sample
        ]
        return zlib.crc32(array("d", [self._compares, *values]), tag)

    def agreed(self) -> None:
        if self._compares:
            self.reconcile()

    def reconcile(self) -> None:
        """Compares the ranks' samples. Collective."""
        self._compares, self._changes = False, -1  # so that after a failure the next call fails too
        mine = self._report()
        reports = self.engine.gather_objects(f"the check of layer {self.tag}", mine)
        self._known, known = None, set(mine.replicated)
        self._agreed = self._check_replicated(reports)
        for name in sorted({name for report in reports for name in report.experts}):
            _check_experts(name, reports, self.engine.layout.placement.experts_of_rank)
        self._known, self._changes = known, changes_so_far()
        for path, held in self._held():
            held.earlier_samples = {
                name.removeprefix(path): each for name, each in mine.experts.items() if name.startswith(path)
            }

    def _held(self) -> list[tuple[str, HeldExperts]]:
        """Each with a prefix for its names, which is empty if there is only one."""
        found = [] if (experts := self._experts()) is None else list(held_within(experts))
        return [(f"{number}:" if len(found) > 1 else "", held) for number, held in enumerate(found)]

    def _replicated(self) -> dict[str, Tensor]:
        if (model := self._model()) is None:
            return {}
        own = {id(tensor) for held in held_within(model) for tensor in held.tensors().values()}
        # Any other buffer may count this rank's own tokens.
        biases = [(name, t) for name, t in model.named_buffers() if "bias" in name]
        named = {name: t for name, t in (*model.named_parameters(), *biases) if id(t) not in own}
        routers = [name for name in named if name.startswith(self._routers)]
        others = [name for name, t in named.items() if t.requires_grad and not name.startswith(self._routers)]
        chosen = *routers, *others[:: len(others) // MOST_WATCHED + 1]
        return {name: named[name] for name in chosen if can_sample(named[name])}

    def _report(self) -> _Report:
        tensors = self._replicated()
        samples = samples_of([each.detach().reshape(1, -1) for each in tensors.values()])
        report = _Report({name: rows[0] for name, rows in zip(tensors, samples, strict=True)}, {}, {}, {})
        for path, held in self._held():
            held.require(self.engine.layout)
            report.replicated.update({path + name: (x,) for name, x in held.optimizer_numbers().items()})
            kinds = held.sample(), held.earlier_samples, held.whole_samples
            for into, found in zip(report[1:], kinds, strict=True):
                into.update({path + name: sample for name, sample in found.items()})
        return report

    def _check_replicated(self, reports: list[_Report]) -> set[str]:
        """Gives the names of those that are to stay equal."""
        agreed, tensors = set(), self._replicated()
        for name, first in reports[0].replicated.items():
            if not all(name in report.replicated for report in reports):
                continue
            distances = [distance([first], [report.replicated[name]]) for report in reports]
            # What is no tensor is an optimizer's number, which may be a sum over one rank's experts.
            required = name.startswith(self._routers) or name in self._agreed or name not in tensors
            dtype = tensors[name].dtype if name in tensors else torch.float32
            if max(distances) <= max(ROUNDING, torch.finfo(dtype).eps / 2):
                if required or len(set(first)) > 1:  # the parts of a constant are equal however it is split
                    agreed.add(name)
            elif required:
                raise ValueError(
                    f"hmoe: {name} should be the same on all ranks, but differs by {max(distances):.2%} "
                    f"between ranks 0 and {distances.index(max(distances))}. Build it with one seed, and "
                    "average its gradient, as DistributedDataParallel does. Clip with clip_grad_norm_, and "
                    "give experts that are separate modules an optimizer that treats each parameter on its "
                    f"own. {_IF_MEANT}"
                )
        return agreed


def _has_jumped(report: _Report) -> bool:
    return report.experts.keys() != report.earlier.keys() or any(
        distance(now, report.earlier[name]) > JUMP or are_distinct(now) != are_distinct(report.earlier[name])
        for name, now in report.experts.items()
    )


def _check_experts(name: str, reports: list[_Report], held: Sequence[Sequence[int]]) -> None:
    samples = {rank: report.experts[name] for rank, report in enumerate(reports) if name in report.experts}
    first_seen: dict[int, tuple[int, Sample]] = {}
    for rank, slots in samples.items():
        for expert, sample in zip(held[rank], slots, strict=True) if len(slots) == len(held[rank]) else ():
            other, theirs = first_seen.setdefault(expert, (rank, sample))
            if distance([theirs], [sample]) > CLOSE:
                raise ValueError(
                    f"hmoe: the replicas of expert {expert} on ranks {other} and {rank} differ in {name}. "
                    f"Use one seed on all ranks, and change the placement with place_experts. {_IF_MEANT}"
                )
    if all(distance(slots, reports[rank].whole.get(name, [])) <= CLOSE for rank, slots in samples.items()):
        return  # the whole model has the same values, however they repeat
    for first, second in (*_equal_pairs(samples), *_overwritten_pairs(name, reports)):
        if is_telling(samples[second]) and held[first][:2] != held[second][:2]:
            raise ValueError(
                f"hmoe: ranks {first} and {second} hold the same values in the experts' {name}, for "
                "different experts. Either they drew them from one seed, they loaded one rank's file, or a "
                "tool took them for replicated parameters. Initialise the parameters once they are in the "
                "layer, or with a seed for each rank; load whole_state_dict's tensors; and keep "
                f"hmoe_torch.expert_parameters(model) out of such a tool. {_IF_MEANT}"
            )


def _equal_pairs(samples: dict[int, list[Sample]]) -> Iterator[tuple[int, int]]:
    """Ranks whose experts are equal slot by slot. If all of a rank's are alike, that is upcycling."""
    compared = min((len(slots) for slots in samples.values() if len(slots) > 1), default=0)
    first_with: dict[tuple[Sample, ...], int] = {}
    for rank, slots in samples.items():
        if are_distinct(own := tuple(slots[:compared])) and first_with.setdefault(own, rank) != rank:
            yield first_with[own], rank


def _overwritten_pairs(name: str, reports: list[_Report]) -> Iterator[tuple[int, int]]:
    """A rank whose experts have stayed, and one whose experts have jumped to about the same values."""
    known = {rank: each for rank, each in enumerate(reports) if name in each.experts and name in each.earlier}
    jumped = {
        rank for rank, each in known.items() if distance(each.experts[name], each.earlier[name]) > 2 * JUMP
    }
    for source in sorted(known.keys() - jumped):
        for rank in sorted(jumped):
            if distance(known[source].experts[name], known[rank].experts[name]) <= JUMP:
                yield source, rank


def channel_for(
    engine: Engine, experts: nn.Module, model: nn.Module, routers: Sequence[str], checked: bool
) -> Channel:
    if checked and engine.size > 1:
        return CheckedChannel(engine, engine.new_tag(), experts, model, routers)
    return Channel(engine, engine.new_tag())


def channels_within(model: nn.Module) -> list[Channel]:
    return [module.hmoe_channel for module in model.modules() if "hmoe_channel" in vars(module)]
