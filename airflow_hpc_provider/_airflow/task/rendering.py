"""Renders Jinja in shell text without spoiling the shell text."""

import functools

import jinja2


def is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


@functools.lru_cache(maxsize=8)
def for_shell(environment: jinja2.Environment) -> jinja2.Environment:
    """Bash's ``${#array[@]}`` would open a Jinja comment, and a file's final newline would be dropped."""
    return environment.overlay(comment_start_string="\0#", comment_end_string="#\0", keep_trailing_newline=True)
