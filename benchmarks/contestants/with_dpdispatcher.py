"""DPDispatcher over SSH, in array mode."""

import secrets
import tempfile
from pathlib import Path

from dpdispatcher import Machine, Resources, Submission, Task


def submit(site, count):
    # The steps of run_submission up to the last sbatch. It would go on to sleep for a second, and poll.
    submission, _ = _submission(site, count, "down")
    submission.generate_jobs()
    submission.try_recover_from_json()
    submission.update_submission_state()
    submission.upload_jobs()
    submission.handle_unexpected_submission_state()
    submission.submission_to_json()


def complete(site, count):
    submission, folder = _submission(site, count, "batch")
    submission.run_submission()
    return [int(path.read_text()) for path in folder.glob("*.result")]


def _submission(site, count, queue):
    folder = Path(tempfile.mkdtemp(dir=".")).resolve()
    remote = Path(site["extra"]["work_dir"], secrets.token_hex(8))
    remote.mkdir(parents=True)
    login = {"hostname": site["host"], "port": site["port"], "username": site["login"]}
    machine = Machine.load_from_dict(
        {
            "batch_type": "SlurmJobArray",
            "context_type": "SSHContext",
            "local_root": str(folder),
            "remote_root": str(remote),
            "remote_profile": {**login, "key_filename": site["extra"]["key_file"]},
        }
    )
    resources = Resources(number_node=1, cpu_per_node=1, gpu_per_node=0, queue_name=queue, group_size=1000)
    tasks = [
        Task(f"echo {number} >{number}.result", ".", backward_files=[f"{number}.result"]) for number in range(count)
    ]
    return Submission(".", machine=machine, resources=resources, task_list=tasks), folder
