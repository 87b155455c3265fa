"""`gpuwatch doctor`."""

import logging
import shutil
import textwrap

import typer

from gpuwatch.cli import exporter
from gpuwatch.exporter.doctor import Doctor
from gpuwatch.exporter.options import Options


def command(
    collectors: exporter.Collectors = None,
    timeout: exporter.Timeout = exporter.DEFAULT_TIMEOUT,
    host_engine: exporter.HostEngine = None,
    dcgm_exporter: exporter.Neighbour = None,
    proc: exporter.ProcDir = Options.proc,
    sys: exporter.SysDir = Options.sys,
    kmsg: exporter.Kmsg = Options.kmsg,
    job_mapping_dir: exporter.JobMapping = None,
    kubernetes: exporter.Kubernetes = False,
    kubelet_socket: exporter.KubeletSocket = Options.kubelet_socket,
) -> None:
    """Show what the exporter can read on this machine, and why not. Exits 1 if a GPU cannot be read."""
    logging.getLogger("gpuwatch").setLevel(logging.ERROR)  # The report says it all.
    options = Options(
        collectors=collectors,
        timeout=timeout / 1000,
        host_engine=host_engine,
        dcgm_exporter=dcgm_exporter,
        proc=proc,
        sys=sys,
        kmsg=kmsg,
        job_mapping_dir=job_mapping_dir,
        kubernetes=kubernetes,
        kubelet_socket=kubelet_socket,
    )
    doctor = Doctor(options)
    sections = {
        "GPUs": doctor.gpus(),
        "Sources": doctor.sources(),
        "Signals that are missing here": doctor.missing(),
        "Lost in a swap from dcgm-exporter": doctor.lost_in_swap(),
        "Compared with nvidia-smi": doctor.second_opinion(),
    }
    width = shutil.get_terminal_size((120, 24)).columns
    wrapper = textwrap.TextWrapper(width, "  ", "      ", break_on_hyphens=False)
    for title, lines in sections.items():
        if body := "\n".join(wrapper.fill(_printable(line)) for line in lines):
            typer.secho(title, bold=True)
            typer.echo(body + "\n")
    raise typer.Exit(0 if doctor.healthy else 1)


def _printable(text: str) -> str:
    """Job names are users' text, and must not steer the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)
