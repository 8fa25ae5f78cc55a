"""What a job asks of Bohrium: its resources and options, checked, as the body of an add. Pure."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt

from airflow_hpc_provider._core.model.field_types import InnerPath, Line, Lines, as_list
from airflow_hpc_provider._core.model.manifest import FrozenJob, Request
from airflow_hpc_provider._core.model.references import SubmissionRef
from airflow_hpc_provider._core.model.units import minutes, show_size
from airflow_hpc_provider._core.model.validation import Strict, validated
from airflow_hpc_provider._core.schedulers.bohrium.settings import BohriumSettings, MachineTypes
from airflow_hpc_provider._core.staging import layout, parcel
from airflow_hpc_provider.exceptions import InvalidStage

# Cores, gigabytes and GPUs, as in c2_m4_cpu, c4_m15_1 * NVIDIA T4 and 1 * NVIDIA V100_32g.
_MACHINE = re.compile(r"(?:c(\d+)_m(\d+)_)?(?:(\d+) ?\*)?")
_LOGIN_SHELL = re.compile(r"#!.*\s(-l|--login)\b")
_Paths = Annotated[tuple[InnerPath, ...], BeforeValidator(as_list)]


class Options(Strict):
    """``resources.options``."""

    machine_type: MachineTypes = ()
    platform: Line | None = None
    job_name: Line | None = None
    header: Lines = ()
    ignore_exit_code: bool = False
    log_files: _Paths = ()
    disk_size: PositiveInt | None = None
    on_demand: bool | None = None
    max_reschedule_times: NonNegativeInt | None = None
    dataset_path: Annotated[tuple[Line, ...], BeforeValidator(as_list)] = ()
    region: Line | None = None
    checkpoint_time: PositiveInt | None = None
    checkpoint_files: _Paths = ()
    download_path: Line | None = None
    real_user_id: PositiveInt | None = None
    session_id: Line | None = None


@dataclass(frozen=True)
class Order:
    job: FrozenJob
    request: Request
    options: Options
    project: int
    image: str
    machine: str
    platform: str

    @property
    def header(self) -> str:
        return "\n".join(self.options.header).strip()

    def name(self, submission: SubmissionRef) -> str:
        return f"{tidy(self.options.job_name or self.job.name)}-{submission.label}"

    def body(self, submission: SubmissionRef, job_id: object, upload: str) -> dict[str, Any]:
        options, slot = self.options, self.job.slot
        work = layout.work_dir(slot)
        logs = [*parcel.logs(slot, submission.attempt), parcel.VERDICT, *(f"{work}/{p}" for p in options.log_files)]
        fields = {
            "jobId": job_id,
            "projectId": self.project,
            "jobName": self.name(submission),
            "jobType": "container",
            "imageName": self.image,
            "scassType": self.machine,
            "platform": self.platform,
            # A firewall turns away commands that look like shell code, so all of that is in the upload.
            "cmd": f"bash {'-l ' if _LOGIN_SHELL.match(self.header) else ''}{parcel.LAUNCHER}",
            "ossPath": [upload],
            "inputFileType": 3,
            "inputFileMethod": 1,
            "logFiles": list(dict.fromkeys(logs)),
            "outFiles": list(dict.fromkeys([*parcel.homeward(slot, submission.attempt), *logs])),
            "nnode": self.request.nodes,
            "maxRunTime": self.request.walltime and minutes(self.request.walltime),
            "diskSize": options.disk_size,
            "onDemand": None if options.on_demand is None else int(options.on_demand),
            "maxRescheduleTimes": options.max_reschedule_times,
            "datasetPath": list(options.dataset_path) or None,
            "region": options.region,
            "checkpointTime": options.checkpoint_time,
            "checkpointFiles": [f"{work}/{path}" for path in options.checkpoint_files] or None,
            "downloadPath": options.download_path,
            "realUserId": options.real_user_id,
            "sessionId": options.session_id,
        }
        return {key: value for key, value in fields.items() if value is not None}


def tidy(name: str) -> str:
    """A name that is short, and harmless to a firewall and to a file system."""
    return re.sub(r"[^\w.-]+", "_", name)[:40].strip("_.") or "job"


def order_of(job: FrozenJob, request: Request, settings: BohriumSettings) -> Order:
    if request.queue:
        raise InvalidStage("Bohrium has no queues. Remove resources.queue, and set resources.options.machine_type.")
    options = validated(Options, request.options, "resources.options")
    if job.working_dir and (options.log_files or options.checkpoint_files):
        raise InvalidStage(
            "Bohrium finds log_files and checkpoint_files only in a job's own folder. Unset working_dir."
        )
    project = request.account or str(settings.project_id or "")
    if not project.isdecimal() or not int(project):
        raise InvalidStage(
            "Bohrium needs the number of the project that pays. Set project_id in the connection, or resources.account."
        )
    image = request.image or settings.image
    if not image or "/" not in image:
        raise InvalidStage(
            "Bohrium needs an image's full address, with its registry. Set resources.image, or image in the connection."
        )
    machine = _machine(options.machine_type or settings.machine_type, request)
    return Order(job, request, options, int(project), image, machine, options.platform or settings.platform)


def _machine(types: tuple[str, ...], request: Request) -> str:
    """The first that is large enough. Only its name tells a machine's size."""
    remedy = "resources.options.machine_type, or machine_type in the connection"
    if not types:
        raise InvalidStage(f"Bohrium needs a machine type, such as c2_m4_cpu. Set {remedy}.")
    cores, memory, gpus = (request.cpus or 1) * (request.tasks_per_node or 1), request.memory or 0, request.gpus or 0
    for name in types:
        size = _MACHINE.match(name)
        assert size
        has = int(size[1] or 1), int(size[2] or 0) * 1024**3, int(size[3] or 0)
        if cores <= has[0] and memory <= has[1] and gpus <= has[2]:
            return name
    needs = [f"{cores} core(s)", memory and show_size(memory), gpus and f"{gpus} GPU(s)"]
    raise InvalidStage(
        f"No machine type among {', '.join(types)} has {' and '.join(str(each) for each in needs if each)}. "
        f"Ask for less, or add a larger one to {remedy}. For one whose name gives no cores or memory, ask for neither."
    )
