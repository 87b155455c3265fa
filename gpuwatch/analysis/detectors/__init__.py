"""The detectors, in order: each can see what those above it found, so a cause mutes its effects."""

from gpuwatch.analysis.anomaly import AnomalySettings
from gpuwatch.analysis.detectors.blind import Blind
from gpuwatch.analysis.detectors.fault import Fault
from gpuwatch.analysis.detectors.hang import Hang
from gpuwatch.analysis.detectors.heat import Heat
from gpuwatch.analysis.detectors.idle import Idle
from gpuwatch.analysis.detectors.overload import Overload
from gpuwatch.analysis.detectors.stall import Stall
from gpuwatch.analysis.detectors.starved import Starved
from gpuwatch.analysis.detectors.straggler import Straggler
from gpuwatch.analysis.detectors.strain import Strain
from gpuwatch.analysis.detectors.unused_gpus import UnusedGpus
from gpuwatch.model.settings import Settings


class Detectors(Settings):
    fault: Fault = Fault()
    blind: Blind = Blind()
    strain: Strain = Strain()
    hang: Hang = Hang()
    unused_gpus: UnusedGpus = UnusedGpus()
    idle: Idle = Idle()
    stall: Stall = Stall()
    straggler: Straggler = Straggler()
    heat: Heat = Heat()
    overload: Overload = Overload()
    starved: Starved = Starved()
    anomaly: AnomalySettings = AnomalySettings()
