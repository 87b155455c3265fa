"""The words that all fault findings share."""

from collections.abc import Iterable

from gpuwatch.analysis.detectors.base import Facts

REPAIRS = {
    "off_bus": "Drain the node and reboot it. If it happens again, check the GPU's seating, power and "
    "cooling, and send `nvidia-bug-report.sh` to the vendor. Its utilisation and power readings are stale.",
    "memory": "Drain the node, and reset the GPU (`nvidia-smi -r`) so that bad rows are remapped. Replace it "
    "if remapping has failed or the errors return.",
    "firmware": "Drain the node, and reset the GPU (`nvidia-smi -r`) or reboot. If it happens again, update "
    "the driver and firmware.",
    "link": "Drain the node when its jobs allow. Check `nvidia-smi nvlink -e`, the PCIe width and `ibstat`, "
    "and reseat the card or cable.",
    "thermal": "Check the fans, airflow and heat sink or coolant. Keep new jobs off the node until then.",
    "power": "Check the power supplies and the GPU's power cables. Keep new jobs off the node until then.",
    "driver": "Drain the node. Do what `nvidia-smi -q` gives as the recovery action, or else reboot, then "
    "run `dcgmi diag -r 3`.",
    "application": "This is nearly always a bug in the job, not the GPU. Run it under `compute-sanitizer`.",
}


def summarise(facts: Facts, signs: Iterable[str]) -> str:
    held = "" if facts.job is None or facts.inferred else f" In use by job {facts.job}."
    return f"{facts.where}: {'; '.join(signs)}.{held}"
