"""What Airflow's commands are declared with. Every command imports this."""

from airflow.cli.cli_config import ActionCommand, Arg, GroupCommand, lazy_load_command

__all__ = ["ActionCommand", "Arg", "GroupCommand", "lazy_load_command"]
