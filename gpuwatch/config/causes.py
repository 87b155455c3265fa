"""The causes that a playbook may match, for each kind of finding."""

from gpuwatch.model.finding import Kind
from gpuwatch.model.signals import SIGNALS

CAUSES = {
    Kind.FAULT: ("off_bus", "memory", "firmware", "link", "thermal", "power", "driver", "application"),
    Kind.IDLE: ("no_process", "holding_memory"),
    Kind.IMBALANCE: ("unused_gpus", "data_parallel", "uneven_input"),
    Kind.STRAGGLER: ("thermal", "clock", "link", "input", "unknown"),
    Kind.STARVED: ("input",),
    Kind.HANG: ("rank_stopped", "unknown"),
    Kind.STALL: ("rank_pause", "unknown"),
    Kind.ANOMALY: tuple(SIGNALS),
    Kind.BLIND: ("no_data",),
}
