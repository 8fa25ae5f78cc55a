"""Options of one dash and a separate value, as qsub and bsub take them."""

import re
from collections.abc import Collection

from airflow_hpc_provider._core.model.manifest import Request
from airflow_hpc_provider._core.schedulers.batch.directives import Syntax
from airflow_hpc_provider.exceptions import InvalidStage

#: By option, with its dash, a value for each time that it is given. A flag has none.
Options = dict[str, list[str]]


def of_request(request: Request, syntax: Syntax, example: str) -> Options:
    """``resources.options``, in which a list repeats its option."""
    found: Options = {}
    for key, value in request.options.items():
        option = f"-{key.removeprefix('-')}"
        named = re.fullmatch(syntax.option, option)
        if not named or named[2]:
            raise InvalidStage(f"resources.options takes {syntax.lead}options, such as {example}, not {key!r}.")
        if isinstance(value, dict):
            raise InvalidStage(f"resources.options[{key!r}] must be text, a number, a list or True.")
        if value is not False:
            found[option] = [] if value is True else list(map(str, value if isinstance(value, list) else [value]))
    return found


def of_header(header: Collection[str], syntax: Syntax) -> Options:
    """Every value of a repeated option, in the script's order."""
    found: Options = {}
    for option, value, *_ in syntax.read(header):
        if not option:
            raise InvalidStage(f"A directive has {value!r} where one of {syntax.lead}options should be. Mend it.")
        # The parser spells every name with hyphens.
        found.setdefault("-" + option[1:].replace("-", "_"), []).extend([value] if value else [])
    return found


def check(options: Options, syntax: Syntax, flags: Collection[str], valued: Collection[str]) -> None:
    """A value too many or too few would shift the words after it, and the launcher is the last of them."""
    for option, values in options.items():
        if option in flags and values:
            raise InvalidStage(f"{syntax.lead}{option} takes no value. Give it alone, or as True in resources.options.")
        if (option in valued and not values) or not all(re.fullmatch(r"[^\x00-\x1f]+", value) for value in values):
            raise InvalidStage(f"{syntax.lead}{option} needs a value of one line. Give it one, or remove it.")


def words(options: Options) -> list[str]:
    return [
        word
        for option, values in options.items()
        for word in [each for value in values for each in (option, value)] or [option]
    ]
