from enum import Enum

from pydantic import BaseModel


class JobStatus(str, Enum):  # noqa: UP042 (as in the real package, str() of a member is not its value)
    QUEUING = "Queuing"
    RUNNING = "Running"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    STOPPED = "Stopped"
    UNRECORGNIZED = "unrecognized"


class JobSchema(BaseModel):
    job_id: str
    user: str
    gpus_per_node: int
    cpus_per_node: int
    memory: str
    status: JobStatus | str
    num_nodes: int
    partition: str
    cmd: str
    job_name: str | None = None
    nodes: list[str] | None = None
    nodes_ip: list[str] | None = None
    submit_time: str | None = None
    start_time: str | None = None
    end_time: str | None = None
