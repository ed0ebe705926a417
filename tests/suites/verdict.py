"""Judges a suite's two runs."""

from dataclasses import dataclass

from catalogue import Suite
from runs import Run
from widths import Widths


@dataclass
class Verdict:
    #: The tests whose outcomes differ, each with both outcomes.
    differing: list[str]
    excused: list[str]
    #: Anything else that is wrong.
    faults: list[str]

    @property
    def good(self) -> bool:
        return not self.differing and not self.faults


def judge(suite: Suite, plain: Run, fitted: Run, widths: Widths, least_widths: int) -> Verdict:
    verdict = Verdict([], [], [])
    for name, run in ("plain", plain), ("fitted", fitted):
        if run.fault:
            last = next(reversed(run.outcomes), "no test")
            verdict.faults.append(f"the {name} run {run.fault}, after {last}")
    for test in plain.outcomes | fitted.outcomes:
        before, after = (run.outcomes.get(test, "missing") for run in (plain, fitted))
        if before != after:
            line = f"{test}: {before} plainly, {after} under fit"
            if test in suite.excused and {before, after} == {"passed", "failed"}:
                verdict.excused.append(f"{line} ({suite.excused[test]})")
            else:
                verdict.differing.append(line)
    # Tests that fail both ways compare as equal, and so would those of a broken installation.
    passed, failed = (list(plain.outcomes.values()).count(kind) for kind in ("passed", "failed"))
    if passed == 0 or failed > passed / 20:
        verdict.faults.append(f"too little works without fit: {passed} passed, {failed} failed")
    if suite.blas and len(widths.used) < least_widths:
        used = sorted(widths.used)
        verdict.faults.append(f"the load moved its BLAS between {used}, not {least_widths} widths")
    if suite.openmp and not widths.narrow_openmp:
        verdict.faults.append("its OpenMP did not start narrow")
    return verdict
