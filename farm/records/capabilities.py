"""What a build needs of a worker, and what a worker has."""

from dataclasses import dataclass

from farm.records.base import Record
from farm.records.results import Toolchain
from farm.records.spec import BuildSpec
from farm.records.targets import RTX_CAPABILITIES, Flavour, Target, card_of


def flag_needing_gpu(precision: str, verify: str) -> str | None:
    """The one, if any, for which a job must go to a worker that can run its engine."""
    return "--precision auto" if precision == "auto" else "--verify require" if verify == "require" else None


@dataclass(frozen=True)
class Route:
    """Builds that the same workers can take. Its text names their queue."""

    target: Target
    must_run: bool = False
    frontend: str | None = None

    @classmethod
    def of(cls, spec: BuildSpec) -> "Route":
        return cls(
            spec.parsed_target,
            bool(flag_needing_gpu(spec.graph.precision, spec.verify.mode)),
            spec.model.frontend,
        )

    @classmethod
    def parse(cls, text: str) -> "Route":
        target, *needs = text.split("+")
        return cls(
            Target.parse(target), "gpu" in needs, next((need for need in needs if need != "gpu"), None)
        )

    def describe(self) -> str:
        source = f" with the {self.frontend} front end" if self.frontend else ""
        return f"build {self.target}{source}" + (" and run the engine" if self.must_run else "")

    def __str__(self) -> str:
        return "+".join(filter(None, (str(self.target), "gpu" if self.must_run else None, self.frontend)))


class Gpu(Record):
    uuid: str
    name: str
    capability: int
    memory: int
    refuses: tuple[Flavour, ...] = ()  # flavours whose engines it is known not to load
    parent: str | None = None  # of a MIG instance, the UUID of the GPU that it is part of

    @property
    def card(self) -> str:
        return card_of(self.name)

    def runs(self, target: Target) -> bool:
        is_that_kind = target.capability in (None, self.capability) and target.card in (None, self.card)
        return is_that_kind and target.flavour not in self.refuses


class Capabilities(Record):
    toolchains: tuple[Toolchain, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    frontends: dict[str, str] = {}  # their versions, by name
    driver_faults: tuple[str, ...] = ()  # for each toolchain that the driver is too old for

    def toolchains_for(self, route: Route) -> list[Toolchain]:
        """The toolchains that could build this route here: for `trt`, one for each card that fits."""
        target = route.target
        cards = dict.fromkeys(gpu.card for gpu in self.gpus if gpu.runs(target))
        if (route.must_run and not cards) or (route.frontend and route.frontend not in self.frontends):
            return []
        frontend = self.frontends[route.frontend] if route.frontend else None
        return [
            toolchain.model_copy(update={"card": card, "frontend": frontend})
            for toolchain in self.toolchains
            if toolchain.flavour == target.flavour
            and target.accepts_version(toolchain.version)
            and target.architecture in (None, toolchain.architecture)
            for card in (cards if target.flavour == "trt" else [None])
        ]

    def toolchain_for(self, route: Route) -> Toolchain | None:
        """The toolchain that would build this route here, or None if it cannot be taken."""
        return next(iter(self.toolchains_for(route)), None)

    def targets(self) -> list[Target]:
        """The first `trt` one is the default. It names a card where its capability alone would not tell."""
        wanted = []
        for capability in sorted({gpu.capability for gpu in self.gpus}):
            cards = list(dict.fromkeys(gpu.card for gpu in self.gpus if gpu.capability == capability))
            choices = [None, *cards] if len(cards) == 1 else [*cards, None]
            wanted += [Target("trt", capability, card=card) for card in choices]
        wanted += [Target("rtx", capability) for capability in (None, *RTX_CAPABILITIES)]
        return [target for target in wanted if self.toolchain_for(Route(target))]

    def describe(self) -> str:
        """The targets in short, each with its TensorRT version."""
        ends = {
            t.flavour: ("" if t.architecture == "x86_64" else f":{t.architecture}") + f"@{t.version}"
            for t in self.toolchains
        }
        main = (target for target in self.targets() if target.card or target.capability is None)
        targets = ", ".join(f"{target}{ends[target.flavour]}" for target in main) or "nothing"
        notes = [f"with {' and '.join(self.frontends)}"] if self.frontends else []
        return targets + "".join(f" ({note})" for note in (*notes, *self.driver_faults))


Offer = Capabilities  # its name in the first release
