"""A real SLURM of one node, which these tests start in namespaces of their own: it has no network but loopback.

They need root and SLURM's programs (Debian: slurm-wlm), and never talk to a cluster that the machine belongs to.
"""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from frcnn.runs.checkpoint import read_checkpoint
from tests.conftest import REPOSITORY
from tests.training.harness import Run, after_each_batch, differences

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip", "script")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not all(map(shutil.which, PROGRAMS)) or os.geteuid() != 0, reason="needs SLURM, and root"),
]

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=test Nodes=ALL Default=YES State=UP
SlurmdParameters=config_overrides
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
"""
# Without a second address, the C library would not resolve even 127.0.0.1 for SLURM.
DAEMONS = """
ip link set lo up && ip address add 127.0.0.2/8 dev lo
munged --force --socket=$PWD/munge.socket --key-file=$PWD/key --pid-file=$PWD/munged.pid --log-file=$PWD/munged.log \
  --seed-file=$PWD/seed
slurmctld -D &
slurmd -D &
wait
"""


class Slurm:
    def __init__(self, process, folder):
        self._enter = ["nsenter", f"--net=/proc/{process.pid}/ns/net"]
        outer = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
        self.environment = outer | {"SLURM_CONF": str(folder / "slurm.conf"), "OMP_NUM_THREADS": "1"}

    def run(self, line, *, typed=None, check=True, **environment):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 900}
        command = [*self._enter, "bash", "-c", line]
        done = subprocess.run(command, input=typed or "", env=self.environment | environment, **options)
        assert done.returncode == 0 or not check, done.stdout
        return done.stdout

    def wait_until(self, condition):
        deadline = time.monotonic() + 900
        while not condition():
            assert time.monotonic() < deadline, self.run("scontrol show job; cat slurm-*.out", check=False)
            time.sleep(1)


@pytest.fixture(scope="module")
def slurm():
    with tempfile.TemporaryDirectory(prefix="slurm-") as name:  # the path of a socket must be short
        folder = Path(name)
        (folder / "slurm.conf").write_text(CONFIG.format(host=socket.gethostname().split(".")[0], folder=folder))
        (folder / "key").write_bytes(os.urandom(64))
        log = folder / "daemons.log"
        with log.open("w") as output:
            # When its first process ends, so does everything in the namespace.
            command = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", "bash", "-ec", DAEMONS]
            environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
        try:
            started, deadline = Slurm(process, folder), time.monotonic() + 60
            while not (folder / "slurmd.pid").exists() or "idle" not in started.run("sinfo -h -o %T", check=False):
                if process.poll() is not None and "unshare:" in log.read_text():
                    pytest.skip("needs the right to make namespaces")
                assert process.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
            yield started
        finally:
            process.kill()
            process.wait()


@pytest.fixture
def new_run(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name, *settings: Run(tmp_path / name, shapes, "data.num_workers=0", *settings)


def command(run):
    return shlex.join([sys.executable, "-m", "frcnn", *run.start_arguments])


def documented_script(run):
    """The script of docs/devices.md, for two CPU tasks."""
    script = re.search(r"```bash\n(#!/bin/bash.*?)```", (REPOSITORY / "docs/devices.md").read_text(), re.DOTALL)[1]
    changes = {
        "--nodes=2": "--nodes=1",
        "--ntasks-per-node=4": "--ntasks-per-node=2",
        "#SBATCH --gpus-per-node=4\n": "",
        "--cpus-per-task=8": "--cpus-per-task=1",
        "source .venv/bin/activate\n": "",
    }
    for old, new in changes.items():
        assert old in script
        script = script.replace(old, new)
    return re.sub(r"(?s)frcnn train .*? ckpt_path=auto", lambda _: f"{command(run)} ckpt_path=auto", script)


def test_a_job_that_meets_its_time_limit_is_requeued_and_ends_as_an_unbroken_one(slurm, new_run, tmp_path):
    """The unbroken run is the interactive case: under salloc, Lightning by itself takes every task for rank 0."""
    unbroken, run = new_run("unbroken"), new_run("requeued")
    output = slurm.run(f"salloc --job-name=interactive --ntasks=2 srun {command(unbroken)}")
    assert "each of 2 ranks" in output
    assert output.count("Finished.") == 1
    assert "Warning" not in output

    # The first attempt dawdles in its second step until SLURM warns it.
    wait = "if step == 2 and 'SLURM_RESTART_COUNT' not in os.environ: open(f'waits{rank}', 'w'); signal.pause()"
    (tmp_path / "sitecustomize.py").write_text(after_each_batch(wait))
    (tmp_path / "job.sh").write_text(documented_script(run))
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    job = slurm.run("sbatch --parsable job.sh", PYTHONPATH=search_path).strip()
    slurm.wait_until(lambda: len(list(tmp_path.glob("waits?"))) == 2)
    minutes = int(slurm.run(f"squeue --noheader --jobs={job} --format=%M").split(":")[0])
    slurm.run(f"scontrol update job {job} TimeLimit={minutes + 3}")  # only now, so that a slow start does not matter
    slurm.wait_until(lambda: "Restarts=1" in slurm.run(f"scontrol show job {job}"))
    slurm.run(f"scontrol update job {job} TimeLimit=60")
    slurm.wait_until(lambda: not slurm.run(f"squeue --noheader --jobs={job}"))

    output, state = (tmp_path / f"slurm-{job}.out").read_text(), slurm.run(f"scontrol show job {job}")
    assert "JobState=COMPLETED" in state, output
    assert "Restarts=1" in state, output
    assert "Stopped by SIGUSR1 at epoch 1" in output
    assert "Resuming at epoch 1" in output
    assert differences(run.outcome(), unbroken.outcome()) == []


def test_in_sruns_shell_a_command_trains_alone_and_a_new_srun_uses_every_task(slurm, new_run):
    alone, both = new_run("alone", "trainer.max_steps=1"), new_run("both", "trainer.max_steps=1")
    typed = f"{command(alone)} </dev/null; srun --overlap {command(both)} </dev/null; exit\n"
    output = slurm.run("script --quiet --return --command 'srun -n2 --pty bash --norc' /dev/null", typed=typed)
    assert output.count("trains without the others") == 1, output
    facts = [read_checkpoint(run.file())["frcnn"] for run in (alone, both)]
    assert [(each["finished"], each["config"]["trainer"]["devices"]) for each in facts] == [(True, 1), (True, 2)]
