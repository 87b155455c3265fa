from dataclasses import replace

from gpuwatch.model.finding import Finding, Gpu, Kind, Severity

_FAULT = Finding(
    id="f1",
    kind=Kind.FAULT,
    cause="off_bus",
    severity=Severity.CRITICAL,
    job="4242",
    gpus=(Gpu("n07", 3, "GPU-3"),),
    since=1_767_571_200_000,
    detected_at=1_767_571_201_000,
    resolved_at=None,
    summary="GPU n07/3 has fallen off the bus.",
    advice="Reboot the node.",
    evidence={"xids": [79]},
)


def a_finding(**changes) -> Finding:
    return replace(_FAULT, **changes)
