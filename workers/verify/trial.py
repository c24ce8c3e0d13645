"""The one loop that compares: take a candidate through every case, beside the reference."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from farm.errors import InputError
from farm.records.profile import Profile
from farm.records.results import Verification
from farm.runtime.errors import ExecutionError, GpuMemoryError
from farm.runtime.onnx_session import OnnxRuntimeError
from farm.runtime.padding import pad_feed
from farm.workers.cases.making import Case, verification_cases
from farm.workers.graph.reference import Reference, ReferenceTooSlowError
from farm.workers.pipeline.task import BuildTask, Conversion
from farm.workers.verify.arithmetic import Arithmetic
from farm.workers.verify.candidates import RUN_AGAIN, SPECIALIZED, Candidate, Values
from farm.workers.verify.comparison import Comparison
from farm.workers.verify.noise import Draws
from farm.workers.verify.values import as_numbers, is_numeric

_REFERENCE_SECONDS = {
    "engine": 60,
    "graph": 120,
}  # for a generated case, should its cost have been underrated
_COSTLY_SECONDS = 0.1  # a case that takes the reference longer has its noise measured only on need
_PATIENCE_SECONDS = 10  # once a case has failed, a trial that has taken longer tries no more
_CASES_AHEAD = 2
_CASES_KEPT = 3


@dataclass(frozen=True)
class Subject:
    """A model, and what was made of it."""

    task: BuildTask
    conversion: Conversion
    profiles: Sequence[Profile]
    arithmetic: Arithmetic


@dataclass
class Evidence:
    """What a trial leaves for those who look closer."""

    subject: Subject
    cases: list[Case] = field(default_factory=list)  # the first few that were compared
    unjudged: list[str] = field(default_factory=list)  # the outputs that are chaotic or random
    random: set[str] = field(default_factory=set)
    failing: Case | None = None  # the smallest case that went wrong
    wrong: list[str] = field(default_factory=list)  # its wrong outputs
    is_general: bool = False  # that case is in a range, and wrong before its kernels are specialized
    needs_specialization: bool = True  # the general kernels were never wrong


@dataclass
class _Answer:
    case: Case
    expected: Values | None = None
    why_not: str = ""
    is_run: bool = True
    draws: Draws | None = None
    is_costly: bool = False


class Trial:
    def __init__(self, subject: Subject, candidate: Candidate, cases: Sequence[Case] | None = None) -> None:
        self.evidence = Evidence(subject)
        self._subject = subject
        self._candidate = candidate
        self._cases = cases
        self._comparison = Comparison(subject.task, subject.conversion, candidate.level, subject.arithmetic)
        self._reference: Reference | None = None
        self._unloadable = ""

    def run(self) -> Verification:
        candidate, comparison = self._candidate, self._comparison
        deadline, answers = time.monotonic() + _PATIENCE_SECONDS, self._answers()
        with ThreadPoolExecutor(1) as pool:
            answers = _ahead(answers, pool) if candidate.level == "engine" else answers
            try:
                candidate.open()
            except OnnxRuntimeError as error:
                return _not_compared(f"onnxruntime cannot load the converted graph: {error}")
            for answer in answers:
                try:
                    self._try(answer)
                except GpuMemoryError:
                    comparison.note(f"{answer.case.label} was not run: it does not fit in this GPU's memory")
                except ExecutionError as error:
                    comparison.fail(answer.case, error.message)
                    self.evidence.failing = None
                    break  # CUDA may refuse everything from here on
                if self.evidence.failing and time.monotonic() > deadline:
                    break
        if self._unloadable and candidate.level == "graph":
            return _not_compared(f"onnxruntime cannot load the original model: {self._unloadable}")
        self.evidence.unjudged, self.evidence.random = comparison.unjudged, comparison.facts.random
        return comparison.result().model_copy(update={"gpu": candidate.gpu})

    def _answers(self) -> Iterator[_Answer]:
        task, conversion = self._subject.task, self._subject.conversion
        try:
            self._reference = Reference(conversion.reference_path(task))
        except OnnxRuntimeError as error:
            self._unloadable = str(error)
            if self._candidate.level == "graph":
                return
            self._comparison.note(f"onnxruntime cannot load the model: {error}")
        if self._reference and self._reference.note:
            self._comparison.note(self._reference.note)
        is_first = True
        for case in self._cases or verification_cases(
            task, conversion, self._subject.profiles, self._reference, self._candidate.padding
        ):
            answer = self._answer(case)
            answer.is_costly &= not is_first
            if answer.draws and not answer.is_costly:
                answer.draws.draw(0)  # it will be needed, and here it costs the candidate no time
                is_first = False
            yield answer

    def _answer(self, case: Case) -> _Answer:
        on_cpu = self._candidate.level == "graph"
        if not self._candidate.takes(case):
            return _Answer(case, None, "was not run: it fits no profile", is_run=False)
        if on_cpu and case.too_costly:
            return _Answer(case, None, "was not compared: it would take too long on the CPU", is_run=False)
        why_alone = "the reference would cost too much" if self._reference else "no reference"
        try:
            if self._reference and not case.too_costly:
                return self._expect(self._reference, case)
        except OnnxRuntimeError as error:
            if on_cpu:
                why = f"was not compared: the original model does not run it: {error}"
                return _Answer(case, None, why, is_run=False)
            if isinstance(error, ReferenceTooSlowError):
                why_alone = f"the reference was stopped, because {error}"
            elif case.generated:  # the engine has no bounds checks to survive what the model rejects
                return _Answer(case, None, f"was not run: onnxruntime rejects it: {error}", is_run=False)
            else:
                why_alone = f"onnxruntime rejects it: {error}"
        answers = case.read_answers()
        is_whole = answers.keys() >= {tensor.name for tensor in self._subject.conversion.signature.outputs}
        return _Answer(case, answers if is_whole else None, why_alone)

    def _expect(self, reference: Reference, case: Case) -> _Answer:
        feed, started = case.feed, time.monotonic()
        expected = reference.run(
            feed, timeout=_REFERENCE_SECONDS[self._candidate.level] if case.generated else None
        )
        is_costly = time.monotonic() - started > _COSTLY_SECONDS
        return _Answer(
            case,
            expected,
            draws=self._comparison.draws(case, {n: as_numbers(v) for n, v in expected.items()}),
            is_costly=is_costly,
        )

    def _try(self, answer: _Answer) -> None:
        case, candidate, comparison = answer.case, self._candidate, self._comparison
        if not answer.is_run:
            comparison.note(f"{case.label} {answer.why_not}")
            return
        fallbacks = candidate.fallbacks
        try:
            runs = candidate.runs(case)
        except ReferenceTooSlowError as error:
            comparison.note(f"{case.label} was not compared: {error}")
            return
        except OnnxRuntimeError as error:
            comparison.fail(case, f"the converted graph does not run it: {error}")
            return
        except InputError as error:
            if answer.expected is None and self._model_rejects(case):
                comparison.note(f"{case.label} was not run: the model does not accept its shapes")
            else:
                comparison.fail(case, error.message)
            return
        if missed := candidate.fallbacks - fallbacks:
            comparison.note(f"{case.label} fits no profile of {', '.join(missed)}, which onnxruntime ran")
        if answer.expected is None and self._reference and case.too_costly and _are_suspect(runs):
            with suppress(OnnxRuntimeError):  # now it is worth the cost
                answer = self._expect(self._reference, case)
        for note in (*case.notes, *candidate.notes):
            comparison.note(note)
        if answer.expected is None:
            comparison.add_alone(case, answer.why_not)
            return
        expected = {name: as_numbers(value) for name, value in answer.expected.items()}
        for outputs in runs.values():
            outputs |= {
                n: as_numbers(outputs[n], answer.expected[n]) for n in outputs.keys() & expected.keys()
            }
        self._keep(case, comparison.add(case, expected, runs, answer.draws, is_costly=answer.is_costly), runs)

    def _keep(self, case: Case, wrong: dict[str, list[str]], runs: dict[str, Values]) -> None:
        evidence = self.evidence
        if padded := self._candidate.padded(case):  # a cut of the graph is run as the engine itself was
            case = Case(
                case.label, partial(pad_feed, case.feed, padded), case.generated, profile=padded.profile
            )
        evidence.cases = [*evidence.cases, case][:_CASES_KEPT]
        if wrong and (evidence.failing is None or _size(case) < _size(evidence.failing)):
            evidence.failing, evidence.wrong = case, next(iter(wrong.values()))
            evidence.is_general = SPECIALIZED in runs and "" in wrong
        evidence.needs_specialization &= not wrong or (SPECIALIZED in runs and "" not in wrong)

    def _model_rejects(self, case: Case) -> bool:
        """Asked only when the engine has refused a case, for which the reference was not run to its end."""
        if self._reference is None:
            return case.generated
        try:
            self._expect(self._reference, case)
        except OnnxRuntimeError as error:
            return not isinstance(error, ReferenceTooSlowError)
        return False


def _ahead(answers: Iterator[_Answer], pool: ThreadPoolExecutor) -> Iterator[_Answer]:
    """Start on the answers at once, and keep a few ready. The CPU makes them while TensorRT compiles."""
    coming = deque(pool.submit(next, answers, None) for _ in range(_CASES_AHEAD))

    def following() -> _Answer | None:
        coming.append(pool.submit(next, answers, None))
        return coming.popleft().result()

    return iter(following, None)


def _not_compared(reason: str) -> Verification:
    return Verification(outcome="not-compared", reason=reason)


def _size(case: Case) -> int:
    return sum(np.size(array) for array in case.feed.values())


def _are_suspect(runs: dict[str, Values]) -> bool:
    """Whether they have a NaN, or differ from one another by more than rounding is likely to explain."""
    floats = {n: a for n, a in runs[""].items() if is_numeric(a) and a.dtype.kind not in "iub"}
    later = runs.get(SPECIALIZED, runs[""])
    return RUN_AGAIN in runs or not all(
        array.shape == later[name].shape
        and np.linalg.norm(array.astype(np.float32) - later[name])
        <= 0.02 * np.linalg.norm(array.astype(np.float32))
        for name, array in floats.items()
    )
