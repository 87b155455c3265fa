"""Cuts open findings down to what is still true, for the playbooks.

A finding outlasts its trouble: it stays open through missing data and until it has been clear for a while,
and it goes on naming every GPU that it ever did. A step that a cap has delayed must not act on that.
"""

from collections.abc import Sequence
from dataclasses import replace

from gpuwatch.analysis.engine import EngineState
from gpuwatch.ingest.live import ReorderBuffer
from gpuwatch.model.finding import Finding, Kind

# These say that no part of the job works well, which one recovered GPU disproves.
_OF_THE_WHOLE_JOB = (Kind.HANG, Kind.IDLE, Kind.STARVED)


def at_present(findings: Sequence[Finding], state: EngineState, buffer: ReorderBuffer) -> list[Finding]:
    """Each names only the GPUs that are affected now, which may be none."""
    showing = state.still_affected()
    owners = buffer.owners({gpu.node for each in findings if each.kind is Kind.FAULT for gpu in each.gpus})
    present = []
    for finding in findings:
        # An anomaly is not the engine's.
        affected = showing.get(finding.id, finding.gpus)
        gpus = tuple(gpu for gpu in finding.gpus if gpu in affected)
        if finding.kind in _OF_THE_WHOLE_JOB and gpus != finding.gpus:
            gpus = ()
        # A fault is about the GPU. Its job may be a guess, or may have been restarted on healthy ones.
        if finding.kind is Kind.FAULT and owners.isdisjoint((gpu, finding.job) for gpu in gpus):
            finding = replace(finding, job=None, job_inferred=False)
        present.append(replace(finding, gpus=gpus))
    return present
