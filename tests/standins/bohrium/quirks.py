"""Where Bohrium's behaviour is unconfirmed, or is known to vary."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Quirks:
    v2_add: bool = True
    """Whether ``v2/job/add`` exists."""
    v1_detail: bool = True
    """Whether ``v1/job/{jobId}`` exists, which only the SDK knows of."""
    v1_watching: bool = True
    """Whether list, log and terminate exist under ``v1``."""
    v4: str = "none"
    """``none``; ``documented`` (group, create, add, kill); ``all`` (also list, log, terminate, detail)."""
    bearer_suffices: bool = True
    """If not, an ``accessKey`` header or query parameter is needed."""
    success_code: object = 0
    error_form: str = "message"
    """``message``, ``error``, or ``object`` for ``{"error": {"msg": ...}}``."""
    error_status: int = 200
    json_404: bool = False
    unknown_job: str = "error"
    """``error``, ``404``, or ``empty`` for a success with no data."""
    store_host: bool = True
    """Whether create names the storage host and the job's group."""
    create_takes_job_group_id: bool = True
    """Whether ``bohrGroupId`` may be a ``jobGroupId``. The ``groupId`` from group add always works."""
    list_filters_by: str = "groupId"
    """Which id of a group the list filter wants: ``groupId`` or ``jobGroupId``. The other finds nothing."""
    second_add: str = "duplicate"
    """``duplicate`` (a second job, with a new id), ``refuse`` or ``ignore``."""
    created_is_visible: bool = False
    """Whether a job that was created but never added shows, as Pending with no ``cmd``."""
    list_lag: int = 0
    """How many listings miss a new job."""
    page_limit: int = 100
    rich_list: bool = True
    """Whether listings have ``totalPage``, ``webStatus``, ``exitCode`` and ``errorInfo``."""
    exit_code: bool = True
    """Whether detail has ``exitCode``. ``errorInfo`` always holds a non-zero code."""
    queued_status: int = 0
    killed_status: int = -1
    terminates_at_limit: bool = False
    """Whether a job that reaches ``maxRunTime`` is Finished with no error, as after a terminate, or else Failed."""
    fine_status: bool = False
    """Whether Killing (7) and Uploading (8) appear in ``status`` and not only in ``webStatus``."""
    uploading_looks: int = 0
    """How many looks at a job that ran to its end show Uploading, with no result yet."""
    empty_out_files_keeps_all: bool = True
    log_form: str = "plain"
    """``plain``, ``json_text`` or ``json_lines``."""
    log_last_page: bool = True
    """Whether page -1 is the last page, or else the first."""
    links_expire: bool = False
    """Whether a download link works only once."""


PROFILES = {
    "older": Quirks(bearer_suffices=False, success_code="0000"),
    "newer": Quirks(
        v2_add=False,
        v4="all",
        error_form="object",
        error_status=400,
        unknown_job="404",
        create_takes_job_group_id=False,
        list_filters_by="jobGroupId",
        second_add="refuse",
        exit_code=False,
        queued_status=3,
        killed_status=5,
        terminates_at_limit=True,
        fine_status=True,
        uploading_looks=1,
        empty_out_files_keeps_all=False,
        log_form="json_lines",
        links_expire=True,
    ),
    "mixed": Quirks(
        v4="documented",
        error_form="error",
        json_404=True,
        unknown_job="empty",
        store_host=False,
        second_add="ignore",
        created_is_visible=True,
        list_lag=2,
        page_limit=10,
        rich_list=False,
        queued_status=9,
        log_form="json_text",
        log_last_page=False,
    ),
}
