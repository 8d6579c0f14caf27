"""All that two runs have shown: for each function, and for the program."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from firesteel.compare.figures import NOISE, Figures, figures_of, in_steady_seconds
from firesteel.compare.observations import Function, Run
from firesteel.compare.plan import Plan
from firesteel.compare.verdict import Verdict, judge
from firesteel.reporting.advice import HORIZON, Advice, advice_for, duration, ranked
from firesteel.reporting.measured import Spent, Work
from firesteel.reporting.records import Records

FORMAT_VERSION = 1
_LITTLE, _MOSTLY = 0.2, 0.6
_LEAST_GAIN = 0.002  # of a step


@dataclass(frozen=True)
class Compared:
    function: Function
    verdict: Verdict
    figures: Figures

    def to_dict(self) -> dict[str, Any]:
        verdict, figures = self.verdict, self.figures
        finding = verdict.difference or verdict.doubt

        def both(values: tuple[float, float] | None) -> dict[str, float] | None:
            return values and dict(zip(("uncompiled", "compiled"), values, strict=True))

        return {
            **self.function._asdict(),
            "same": verdict.same,
            "speedup": figures.speedup,
            "compile_seconds": figures.compile_seconds,
            "break_even_calls": figures.break_even_calls,
            "calls_compared": verdict.compared,
            "calls_agreeing": verdict.agreeing,
            "gradients_compared": verdict.has_gradients,
            "first_difference": finding and {"call": finding.call, "what": finding.text},
            "inputs_differed": bool(finding and finding.is_of_inputs),
            "call_seconds": both(figures.call_seconds),
            "spread": figures.spread,
            "step_seconds": both(figures.step_seconds),
            "peak_bytes": both(figures.peak_bytes),
        }


@dataclass(frozen=True)
class Outcome:
    functions: list[Compared]  # the main one first
    advice: list[Advice]
    spent: dict[Spent, float]  # the seconds of one compiled step

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "functions": [each.to_dict() for each in self.functions],
            "advice": [each.to_dict() for each in self.advice],
            "run_time": [
                {"file": file, "line": line, "work": work.value, "seconds": seconds}
                for ((file, line), work), seconds in Counter(self.spent).most_common()
            ],
        }

    @property
    def advice_that_pays(self) -> list[Advice]:
        least = _LEAST_GAIN * HORIZON * sum(self.spent.values())
        return [each for each in self.advice if each.seconds >= least]

    @property
    def library_share(self) -> float:
        works = Work.LIBRARY, Work.HEAVY
        fixed = sum(seconds for spent, seconds in self.spent.items() if spent.work in works)
        return fixed / (sum(self.spent.values()) or 1)


def outcome_of(eager: Run, compiled: Run, records: Records, plan: Plan, is_own: bool) -> Outcome:
    functions = []
    for function, calls in eager.calls.items():
        theirs = compiled.calls.get(function, [])
        verdict, figures = judge(calls, theirs, is_own), figures_of(calls, theirs)
        functions.append(Compared(function, verdict, figures))
    functions.sort(key=lambda each: (each.function.key != plan.main, each.verdict.same is True))
    spent, lost = dict[Spent, float](), None
    if compiled.profile:
        timed = {each.function: each.figures for each in functions}
        spent, lost = in_steady_seconds(compiled.profile, timed)
    outcome = Outcome(functions, advice_for(records, lost), spent)
    mendable = sum(each.seconds_a_step for each in outcome.advice)
    for each in functions:
        count = compiled.profile.calls[each.function] if compiled.profile else 1
        outcome.advice.extend(_not_worth_it(each, count or 1, mendable, outcome.library_share))
    return Outcome(functions, ranked(outcome.advice), spent)


def _not_worth_it(each: Compared, calls: int, mendable: float, share: float) -> list[Advice]:
    """Only if there is little else to mend, and it would gain nothing even then."""
    figures, function = each.figures, each.function
    if not figures.call_seconds or each.verdict.same is False:
        return []
    eager, compiled = (calls * seconds for seconds in figures.call_seconds)
    if mendable > _LITTLE * compiled or compiled - mendable < eager * (1 - NOISE):
        return []
    cause = f"Compiling `{function.name}` gains nothing"
    if share >= _MOSTLY:
        cause += f", as {share:.0%} of the time is in library calls such as products"
    remedy = f"Run it uncompiled, or compile what calls it. A call takes {duration(eager / calls)}."
    place = function.file, function.line
    advice = Advice("loss", cause, remedy, Counter([place]))
    advice.compile_seconds = figures.compile_seconds
    advice.step_seconds = {place: max(0.0, compiled - eager)}
    return [advice]
