"""What a profile means for the Predictor of a saved model."""

from __future__ import annotations

from collections.abc import Sequence

from cinnbisect.agent.common.predictor_config import Setting
from cinnbisect.probe.model_files import checked_copy
from cinnbisect.probe.predictor import Case, PredictorWorker, deleting, unoptimised
from cinnbisect.probe.subject import Subject
from cinnbisect.runner.options import Steps
from cinnbisect.runner.profiles import Profile, load_profile

DEVICE_KINDS = ("cpu", "gpu")  # on which a Predictor can be set up
MIN_CALLS = 3  # some kernels go wrong only on a later call, once they have cached something
_GPU_POOL_MEGABYTES = 100  # to start with; the pool grows as needed


def stands_for_predictor(profile: Profile) -> bool:
    """Say whether a profile is about optimisations that the Predictor has, unlike ``prim`` or a plugin."""
    return bool(profile.kind.predictor_switch or profile.delete_passes)


def asks_about_profile(profile: Profile | None, base: Profile | None) -> bool:
    """A user who names a profile wants its run in the Executor checked too, and not the Predictor alone.

    ``delete_passes`` describes a Predictor, which the Executor cannot imitate.
    """
    return not profile.delete_passes if profile else base is not None


def deleted_by(profile: Profile) -> list[str]:
    """A list of passes that leaves out some of ``onednn`` leaves them out of the Predictor too."""
    usual = load_profile("onednn").passes if profile.kind.has_passes else ()
    return list(
        dict.fromkeys([*profile.delete_passes, *(name for name in usual if name not in profile.passes)])
    )


def case_of(
    subject: Subject, profile: Profile, devices: Sequence[str], steps: Steps, worker: PredictorWorker
) -> Case:
    """``devices`` are that of the unoptimised Predictor and that of the other, if the user chose them."""
    cinn = profile.kind.is_backend
    for_cpu = "onednn" in " ".join([*profile.passes, *profile.delete_passes])
    reference, settings = map(_placing, devices or ["cpu" if for_cpu else worker.device] * 2)
    if cinn or not settings:
        settings.append(Setting("enable_cinn" if cinn else "enable_mkldnn"))
    calls = [subject.inputs.arrays] * max(MIN_CALLS, *(last + 1 for _, last in steps))
    model = checked_copy(subject.model, worker.scratch / "model")
    return Case(model, calls, [*settings, *deleting(deleted_by(profile))], unoptimised(reference))


def _placing(device: str) -> list[Setting]:
    kind, _, number = device.partition(":")
    return [Setting("enable_use_gpu", [_GPU_POOL_MEGABYTES, int(number or 0)])] if kind == "gpu" else []
