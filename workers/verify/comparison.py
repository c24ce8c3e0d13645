"""Gather what was found of each output, case by case, and sum that up as a `Verification`."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Literal

from farm.errors import FarmError
from farm.records.results import RULES, Outcome, OutputError, Verification
from farm.runtime.onnx_session import OnnxRuntimeError
from farm.workers.cases.making import Case
from farm.workers.graph.facts import GraphFacts
from farm.workers.pipeline.task import BuildTask, Conversion
from farm.workers.verify.arithmetic import Arithmetic
from farm.workers.verify.candidates import RUN_AGAIN
from farm.workers.verify.judging import Judge
from farm.workers.verify.noise import Draws, NoiseModel, give_scores
from farm.workers.verify.outputs import Finding
from farm.workers.verify.tables import Arrays, find_tables
from farm.workers.verify.tolerances import settings

Level = Literal["engine", "graph"]

_TAME = 0.02  # noise up to this share of an output's norm varies little from case to case


class Comparison:
    """`add` each case, then take the `result`. Outputs go by the model's names."""

    def __init__(self, task: BuildTask, conversion: Conversion, level: Level, arithmetic: Arithmetic) -> None:
        self._task = task
        self._conversion = conversion
        self._level = level
        self._arithmetic = arithmetic
        self.facts = GraphFacts(conversion.reference_path(task))
        self._findings: dict[str, list[tuple[str, Finding]]] = {
            t.name: [] for t in conversion.signature.outputs
        }
        self._cases = 0
        self._notes: list[str] = []
        self._failures: list[str] = []

    def draws(self, case: Case, exact: Arrays | None = None) -> Draws | None:
        draws = Draws(self._noise, case.feed, dict(exact or {})) if self._noise else None
        if draws and draws.has_another_meaning():
            self.note("the tolerances are fixed ones, since raising the model's opset changes its results")
            return None
        return draws

    def add(
        self,
        case: Case,
        expected: Arrays,
        runs: Mapping[str, Arrays],
        draws: Draws | None,
        *,
        is_costly: bool = False,
    ) -> dict[str, list[str]]:
        """Returns the outputs that each run got wrong. The case's own answers take the place of `expected`.

        `runs` go by their labels, the first by "". A later one may have only the outputs that changed.
        """
        expected = {**expected, **case.read_answers()}
        spec = self._task.spec
        outputs = {name: expected[name] for name in self._findings}
        tables = find_tables(self.facts, outputs, draws, spec.verify) if draws else []
        judge = partial(Judge, self.facts, spec.verify, self._precision, draws, outputs=max(len(outputs), 1))
        # Each of these outputs may be from another run, so their rows need not belong together.
        judges = {run: judge(runs[run], tables=() if run == RUN_AGAIN else tables) for run in runs}
        self._cases += 1
        wrong: dict[str, list[str]] = {}
        for name, findings in self._findings.items():
            visible, usual = (
                case.visible(name, expected[name].shape),
                self._usual(name) if is_costly else None,
            )
            if visible is not None:
                self.note(f"output {name} was not compared at the positions that the mask hides")
            found = {
                run: judges[run].output(name, expected[name], visible, usual)
                if name in actual
                else Finding("mismatch", "it is missing")
                for run, actual in runs.items()
                if name in actual or not run
            }
            mismatched = [run for run in found if found[run].outcome == "mismatch"]
            for run in mismatched:
                wrong.setdefault(run, []).append(name)
            run = mismatched[0] if mismatched else max(found, key=lambda run: found[run].excess)
            findings.append((f"{case.label}, {run}" if run else case.label, found[run]))
        return wrong

    def add_alone(self, case: Case, why: str) -> None:
        """Count a case that ran with nothing to compare it with."""
        self._cases += 1
        self.note(f"{case.label} ran, and was not compared: {why}")

    def fail(self, case: Case, reason: str) -> None:
        """Count a case that could not be run, though the model accepts it."""
        self._cases += 1
        self._failures.append(f"{case.label}: {reason}")

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)

    @property
    def unjudged(self) -> list[str]:
        """The outputs that chance or chaos keeps from being compared."""
        return [
            name
            for name, findings in self._findings.items()
            if name in self.facts.random or 2 * sum(found.is_chaotic for _, found in findings) > len(findings)
        ]

    def result(self) -> Verification:
        outputs = tuple(self._sum_up(name, findings) for name, findings in self._findings.items() if findings)
        problems = self._failures + [
            f"output {o.name}, {o.detail}" for o in outputs if o.outcome == "mismatch"
        ]
        open_ = [output for output in outputs if output.outcome == "not-compared"]
        by_design = [output for output in open_ if output.name in self.facts.random]
        outcome: Outcome = "not-compared"
        if problems:
            more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
            outcome, reason = "mismatch", problems[0] + more
        elif not outputs:
            reason = self._notes[0] if self._notes else "there was nothing to run"
        elif len(by_design) == len(outputs):
            reason = "every output depends on a random operator"
        else:
            reason = "; ".join(f"output {o.name}, {o.detail}" for o in open_ if o not in by_design)
            outcome = "not-compared" if reason else "passed"
        rtol, atol = None, None
        if outputs and self._is_fixed:
            rtol, atol = settings(self._task.spec.verify, self._precision)
        elif outputs:
            rtol, atol = max(output.tolerance or 0.0 for output in outputs), 0.0
        return Verification(
            level=self._level if self._cases else "none",
            outcome=outcome,
            reason=reason or None,
            rtol=rtol,
            atol=atol,
            cases=self._cases,
            outputs=outputs,
            notes=tuple(self._notes),
            rules=RULES,
            precision=self._precision if outputs else None,
        )

    @cached_property
    def _noise(self) -> NoiseModel | None:
        rankings = filter(None, map(self.facts.ranking_behind, self._findings))
        scores = partial(give_scores, dict.fromkeys(rankings))
        try:
            return NoiseModel(self._task, self._conversion, self._arithmetic, scores)
        except (OnnxRuntimeError, FarmError) as error:
            self.note(f"the tolerances are fixed ones, since the rounding noise cannot be measured: {error}")
            return None

    @cached_property
    def _precision(self) -> str:
        if self._noise:
            return self._noise.precision
        return "quantized" if self.facts.quantized else self._arithmetic.precision

    @property
    def _is_fixed(self) -> bool:
        given = self._task.spec.verify
        return self._noise is None or (given.rtol, given.atol) != (None, None)

    def _usual(self, name: str) -> Finding | None:
        """The least noise that was measured, if none of it was wild."""
        measured = [found for _, found in self._findings[name] if found.noise and found.largest_noise]
        if not measured or any((found.noise or 0) > _TAME for found in measured):
            return None
        return min(measured, key=lambda found: found.noise or 0)

    def _sum_up(self, name: str, findings: list[tuple[str, Finding]]) -> OutputError:
        by_outcome = {
            outcome: [pair for pair in findings if pair[1].outcome == outcome]
            for outcome in ("mismatch", "passed", "not-compared")
        }
        is_open = not by_outcome["passed"] or name in self.unjudged
        pairs = by_outcome["mismatch"] or by_outcome["not-compared" if is_open else "passed"]
        label, worst = max(pairs, key=lambda pair: (pair[1].max_abs is None, pair[1].excess))
        detail = f"{label}: {worst.detail}"
        if name in self.facts.random:
            self.note(f"output {name} depends on a random operator, so its values were not compared")
        elif worst.outcome == "passed":
            for other, found in by_outcome["not-compared"]:
                self.note(f"{other}: output {name} was not compared: {found.detail}")
            detail = next((found.detail for _, found in pairs if found.detail), "")
        sized = (
            [found for _, found in pairs if found.max_abs is not None] if worst.max_abs is not None else []
        )
        return OutputError(
            name=name,
            max_abs_error=max((found.max_abs or 0 for found in sized), default=None),
            max_rel_error=max(((found.max_abs or 0) / (found.scale or 1) for found in sized), default=None),
            passed=worst.outcome == "passed",
            detail=detail or None,
            outcome=worst.outcome,
            case=label,
            error=worst.error,
            noise=worst.noise,
            tolerance=worst.tolerance,
        )
