"""Where UniScheduler's behaviour is unconfirmed, or varies by version and site."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Quirks:
    version: tuple = (6, 6)
    """``jjobs -o`` needs 6.0, ``JH_ARRAY_*`` 6.2 and ``JH_GPU_RANK`` 6.3."""
    submit_reply: str = "Job <{id}> is submitted to queue <{queue}>."
    unlisted_directives: str = "refuse"
    """For ``#JSUB -W`` and other options listed only for the command line: ``refuse`` or ``ignore``."""
    zero_gpus: bool = True
    """Whether ``-gpgpu 0`` is accepted."""
    gpus_per_host: bool = True
    name_pattern: str = r"[^\[\]]{1,4094}"
    inherits_environment: bool = False
    """Whether a job gets jsub's environment, or only ``PATH``, ``HOME``, ``USER`` and ``JH_*``."""
    extra_fields: str = "known"
    """``job_name`` and ``exit_code`` under ``-o``: ``known`` or ``refuse``."""
    index_in_id: bool = False
    """Whether an element's row says ``7[3] ... name``, or ``7 ... name[3]``."""
    continuation_lines: bool = True
    cuts_names: bool = True
    """Whether, without ``-w``, a long name is cut to ``*`` and its last nine characters."""
    ended_by_id: bool = True
    """Whether an id finds an ended job without ``-a``."""
    ended_visible_seconds: float = 3600
    gone: str = "not_found"
    """What a job that has left the queue gives: ``not_found``, or ``header`` and no row."""
    not_found_code: int = 255
    mixed_code: int = 255
    """The exit code when only some of the ids are unknown."""
    unknown_state: str = "UNKWN"
    exit_wording: str = "Exited with exit code {code}."
    names_limits: bool = True
    """Whether the summary in the ``-o`` file says, in LSF's words, which limit a job was killed for."""
    kill_reply: str = "Job <{id}> is being terminated"
    kill_ended_code: int = 255
    history_has_state: bool = False
    """Whether jhist's table is like jjobs', or gives only times as LSF's does."""


PROFILES = {
    "lsf_like": Quirks(),
    "terse": Quirks(
        version=(6, 3),
        submit_reply="Job <{id}> submitted.",
        zero_gpus=False,
        gpus_per_host=False,
        name_pattern=r"[A-Za-z][\w.-]{0,59}",
        extra_fields="refuse",
        index_in_id=True,
        continuation_lines=False,
        cuts_names=False,
        ended_by_id=False,
        not_found_code=0,
        mixed_code=0,
        unknown_state="UNKNOWN",
        exit_wording="Exited.",
        names_limits=False,
        kill_reply="",
        kill_ended_code=0,
        history_has_state=True,
    ),
    "old": Quirks(
        version=(5, 4),
        submit_reply="Job <{id}> is submitted to default queue <{queue}>.",
        unlisted_directives="ignore",
        inherits_environment=True,
        ended_visible_seconds=0,
        gone="header",
        not_found_code=1,
        mixed_code=0,
        unknown_state="ZOMBI",
    ),
}
