"""The package as users get it: in an environment of its own, away from the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.outside import ROOT, program
from tests.support.processes import Server, fetch, run_gpuwatch


def call(*argv, cwd=None):
    return subprocess.run(argv, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def wheel(folder):
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of a repository that holds the working tree as it stands, less what git ignores."""
    git, repository = program("git"), folder / "repository"
    shutil.copytree(ROOT / "gpuwatch", repository / "gpuwatch")
    for file in filter(Path.is_file, ROOT.iterdir()):
        if file.name != ".git":
            shutil.copy(file, repository)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.test", "-c", "commit.gpgsign=false"
    for arguments in (["init", "--quiet"], ["add", "."], [*identity, "commit", "--message=Everything"]):
        call(git, *arguments, cwd=repository)
    return f"git+{repository.as_uri()}"


def install(source, venv):
    """Dependencies are borrowed from our own environment, so that the test needs no network."""
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    python = venv / "bin/python"
    packages = call(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))")
    Path(packages, "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    call(
        python,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-build-isolation",
        "--ignore-installed",
        "--no-deps",
        source,
        cwd=venv,
    )
    assert call(python, "-c", "import gpuwatch; print(gpuwatch.__file__)", cwd=venv).startswith(packages)
    return [venv / "bin/gpuwatch"]


@pytest.mark.parametrize("source", [wheel, git_url])
def test_demo_and_analyze_work(tmp_path, source):
    gpuwatch = install(source(tmp_path), tmp_path / "venv")

    with Server(tmp_path, "demo", program=gpuwatch) as demo:
        assert {finding["kind"] for finding in demo.findings()} >= {"fault", "idle", "imbalance"}
        assert "Simulated fleet" in fetch(demo.url)

    header = "timestamp,Hostname,gpu,DCGM_FI_DEV_GPU_UTIL,DCGM_FI_DEV_FB_USED,DCGM_FI_DEV_POWER_USAGE"
    rows = [f"{1_767_571_200 + 60 * minute},n1,0,0,30000,{70 + minute % 3}" for minute in range(90)]
    (tmp_path / "idle.csv").write_text("\n".join([header, *rows]))
    result = run_gpuwatch(tmp_path, "analyze", "idle.csv", "--json", "--html", "idle.html", program=gpuwatch)
    assert [finding["kind"] for finding in json.loads(result.stdout)["findings"]] == ["idle"]
    assert "holding memory" in (tmp_path / "idle.html").read_text()
