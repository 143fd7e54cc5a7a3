"""Run launch/train.sbatch on a SLURM of one node, with a time limit that the run does not fit in.

apt-get install slurmctld slurmd slurm-client munge
python -m benchmarks.clusters.slurm
"""

import json
import re
import secrets
import subprocess
from pathlib import Path

from benchmarks.clusters import rig
from benchmarks.clusters.rig import ROOT, Node, expect
from dstrain.core.run_files import read_log

# SLURM wants an address besides loopback, so the node gets a link with nothing on its far end.
NODE, FAR_END = Node("localhost", "10.99.0.1"), Node("unused", "10.99.0.2")
ENDLESS, STEPS_AFTER_REQUEUE = 10**6, 5
_CONFIG = """\
ClusterName=trial
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
NodeName=localhost CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


def start_slurm(folder: Path) -> dict[str, str]:
    (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder))
    (key := folder / "munge.key").touch(mode=0o600)
    key.write_bytes(secrets.token_bytes(64))
    (folder / "spool").mkdir()
    folder.chmod(0o755)  # munged wants its socket within everyone's reach
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    munged = ("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
    NODE.start(folder / "munged.log", *munged)
    rig.wait_until((folder / "munge.socket").exists, folder / "munged.log")
    variables = {"SLURM_CONF": str(folder / "slurm.conf")}
    for daemon in ("slurmctld", "slurmd"):
        NODE.start(folder / f"{daemon}.log", daemon, "-D", variables=variables)
    return variables


def main() -> None:
    with rig.machines(NODE, FAR_END) as folder:
        variables, run_file = start_slurm(folder), rig.write_run_file(folder, ENDLESS)
        output = folder / "slurm-1.out"
        logs = [folder / "slurmctld.log", folder / "slurmd.log", output]

        def slurm(*words: object) -> str:
            return NODE.run(folder / "client.log", *words, variables=variables)

        size = ("--nodes", 1, "--ntasks-per-node", 2, "--time", 60)
        slurm("sbatch", *size, ROOT / "launch/train.sbatch", run_file)
        rig.wait_until((folder / "out/latest").exists, *logs, every=1)
        # However fast this machine is, the limit is near once the run is under way.
        minutes = int(slurm("squeue", "--noheader", "--format", "%M").split(":")[0])
        slurm("scontrol", "update", "JobId=1", f"TimeLimit={minutes + 5}")
        rig.wait_until(lambda: "Out of time" in output.read_text(), *logs, every=0.2)

        # And the end is near once it has been requeued.
        last = int((folder / "out/latest").read_text().split("-")[1]) + STEPS_AFTER_REQUEUE
        shorter = {"max_steps": last, "allow_changed": "max_steps"}
        run_file.write_text(json.dumps(json.loads(run_file.read_text()) | shorter))
        slurm("scontrol", "update", "JobId=1", "TimeLimit=60")
        rig.wait_until(lambda: not slurm("squeue", "--noheader").strip(), *logs, every=2)
        job = dict(re.findall(r"(\w+)=(\S+)", slurm("scontrol", "show", "job", 1)))
        expect(job["JobState"] == "COMPLETED", f"the job is {job['JobState']}", *logs)
        expect(int(job["Restarts"]), "the job was never requeued", *logs)
        print(*re.findall(".*(?:Stopped by|Out of time|Resuming).*", output.read_text()), sep="\n")

        record = json.loads((folder / "out/run.json").read_text())
        steps = [line["step"] for line in read_log(folder / "out/metrics.jsonl")]
        expect((record["status"], record["world_size"]) == ("finished", 2), "unfinished", output)
        expect(steps == list(range(1, last + 1)), "not every step is logged once")
        version = subprocess.check_output(["slurmd", "-V"], text=True).strip()
        print(f"{version}: finished after {job['Restarts']} requeue(s), each step logged once.")


if __name__ == "__main__":
    main()
