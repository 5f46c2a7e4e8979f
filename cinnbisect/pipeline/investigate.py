"""The one investigation: record a launch, compare it with a base run, and get the evidence that is missing.

Evidence comes from the failing call. The script's process holds that call until it has been walked, and then
hands over tensors and tries cures. The script is launched again only if it failed, or if a fault depends on
earlier calls and did not come back.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from cinnbisect.analysis.ledger import compare_endings
from cinnbisect.analysis.verdict import Assessment, has_crashed
from cinnbisect.formats import run_files
from cinnbisect.formats.run_dir import StoredRun, open_run
from cinnbisect.model.run import RunInfo
from cinnbisect.pipeline.cinn_crash import explain_cinn_crash
from cinnbisect.pipeline.crash_site import locate_crash
from cinnbisect.pipeline.diff import Assessor
from cinnbisect.pipeline.fetch import disk_used, wanted_values
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.runner.held import Held
from cinnbisect.runner.launch import Launch, Recording, record
from cinnbisect.runner.options import NO_WATCH, with_step


def investigate(base: Recording, launch: Launch, out: OutDir, follow: bool = True) -> Assessment:
    """Record ``launch`` and compare it with ``base``. Unless ``follow``, only its verdict is wanted."""
    with Assessor(launch.tolerance, base.python, launch.progress) as assessor:
        case = _Investigation(base, launch, out, assessor)
        return case.follow() if follow else case.try_once()


class _Investigation:
    def __init__(self, base: Recording, launch: Launch, out: OutDir, assessor: Assessor) -> None:
        self._base, self._launch, self._out, self._assessor = base, launch, out, assessor
        self._remark = ""

    def try_once(self) -> Assessment:
        record(self._launch)
        return self._assess()

    def follow(self) -> Assessment:
        info = self._record(self._launch)
        if info.ending in ("failed", "timeout"):
            self._explain_failure(info)
        seen = self._assess()
        symptom = seen.symptom
        is_lost = symptom is not None and symptom.call is None and not (symptom.error or seen.findings)
        if is_lost and symptom in self._open().symptoms and not has_crashed(seen.other):
            assert symptom is not None
            seen = self._record_the_symptom(symptom.step, symptom.turn) or seen
        seen.remark = self._remark
        return seen

    def _record(self, launch: Launch) -> RunInfo:
        self._assessor.forget()  # its worker may hold memory on the card
        self._launch = launch
        return record(launch.replace(on_hold=self._question)).info

    def _open(self) -> StoredRun:
        return open_run(self._launch.directory)

    def _assess(self, run: StoredRun | None = None) -> Assessment:
        return self._assessor.assess(open_run(self._base.launch.directory), run or self._open())

    def _question(self, holders: Sequence[Held]) -> None:
        """Walk the failing call, and ask its process for what the answer lacks."""
        run = self._open()
        seen = self._assess(run)
        if seen.symptom is None or (call := seen.symptom.call) is None:
            return
        held = next((h for h in holders if run.call_names[call].startswith(f"{h.name}/")), None)
        if held is None:
            return
        if not any(finding.confirmed for finding in seen.findings) and self._fetch(held, seen, call):
            seen = self._assess()
        if seen.cure is not None and held.ask(seen.cure):
            seen = self._assess()
        # An overwrite also goes away when the kernel that made the overwritten value is replaced.
        if not any(f.confirmed and f.cured and (f.kind != "cure" or f.proof) for f in seen.findings):
            held.ask({"overwrites": True})
            self._fetch(held, seen, call)

    def _fetch(self, held: Held, seen: Assessment, call: int) -> bool:
        """Have the tensors stored that did not fit the budget at first, or were compared only in memory."""
        room = self._launch.whole_budget - disk_used(self._out.path)
        values = wanted_values(seen, self._open().calls[call], call, room)
        return bool(values) and held.ask({"fetch": values, "room": min(room, 1e18)})

    def _explain_failure(self, info: RunInfo) -> None:
        run = self._open()
        symptoms = [found for found in (*run.symptoms, *run.eager_symptoms) if not found.within_tolerance]
        if info.late_step is not None and not symptoms:
            self._assessor.forget()
            self._settle_late_failure(info)
        elif has_crashed(info) and self._base.info.ended_early:
            # The script itself may fail there. If it does not, `reduce` will need the base's tensors.
            self._assessor.forget()
            self._out.renew(self._base.launch.directory.name)
            self._base = record(self._base.launch.replace(whole_bytes=math.inf))
        launch = self._launch
        if quieter := explain_cinn_crash(launch, self._out):
            self._remark = (
                f"without its {'dump' if quieter.skip_dump else 'accuracy check'}, on which CINN fails"
            )
            self._out.renew(launch.directory.name)
            self._record(launch.replace(profile=quieter))
        else:
            locate_crash(launch.directory, launch, self._out)

    def _settle_late_failure(self, info: RunInfo) -> None:
        """The run failed where the base run may never have got to. Take the base that far too."""
        base, launch = self._base.info, self._launch
        if base.exit_status is None:
            launch.progress(f"the compiled run failed; running the base up to step {info.last_step}\n")
            again = self._base.launch.replace(
                directory=self._out.own(f"{self._base.launch.directory.name}.late"),
                steps=((info.last_step, info.last_step),),
                budget=0,
                whole_bytes=math.inf,  # or a large model's base run would again stop at its first call
            )
            base = record(again).info
            self._out.remove(again.directory)
        path = launch.directory / "launch.json"
        stored = run_files.read(path, launch.directory, run_files.LaunchFile)
        compare_endings(base, stored.info, got_that_far=True)
        run_files.write(path, stored)

    def _record_the_symptom(self, step: int, turn: int) -> Assessment | None:
        """The call was right when it ran again, and so were the next ones. So the script must make it."""
        first = self._launch
        first.progress(f"recording step {step}, in which a result is wrong\n")
        directory, steps = self._out.own(f"{first.directory.name}.symptom"), with_step(first.steps, step)
        self._record(
            first.replace(directory=directory, steps=steps, focus=[(step, turn)], watch_limit=NO_WATCH)
        )
        self._launch, shows = first, any(found.call is not None for found in open_run(directory).symptoms)
        self._out.remove(first.directory if shows else directory)
        if not shows:
            return None
        directory.rename(first.directory)
        return self._assess()
