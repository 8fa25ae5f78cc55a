"""Reads YAML by the core schema of 1.2, which PyYAML lacks, and with the numbers that JSON outputs take."""

import re
from typing import Any, ClassVar

import yaml
from yaml.constructor import ConstructorError

from airflow_hpc_provider._core.staging.budget import TooLarge

_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]++|0o[0-7]++|0x[0-9a-fA-F]++",
    # A D counts as an exponent only as Fortran writes it, since 3d10 is no number.
    "float": r"(?i:[-+]?(?:\.?nan|\.?inf|infinity|[0-9]++(?:e[-+]?|d[-+])[0-9]++"
    r"|(?:[0-9]++\.[0-9]*+|\.[0-9]++)(?:[ed][-+]?[0-9]++)?))",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(_TAG + name, re.compile(rf"(?:{pattern})\Z")) for name, pattern in _SCALARS.items()]
    }

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (LookupError, ValueError, AttributeError, TypeError):
            problem = f"the value is no {node.tag.removeprefix(_TAG)}"
            raise ConstructorError(None, None, problem, node.start_mark) from None


def _integer(loader: _Loader, node: yaml.ScalarNode) -> int:
    text = loader.construct_scalar(node)
    return int(text, 0 if text.startswith(("0o", "0x")) else 10)


def _real(loader: _Loader, node: yaml.ScalarNode) -> float:
    return float(re.sub(r"\.(?=[in])", "", loader.construct_scalar(node).lower()).replace("d", "e"))


_Loader.add_constructor(_TAG + "int", _integer)
_Loader.add_constructor(_TAG + "float", _real)


def read(text: str, limit: int) -> Any:
    loader = _Loader(text)
    if (root := loader.get_single_node()) is None:
        return None
    # Merging unfolds anchors, which can make a small file as large as it likes.
    if _unfolded(root, {}) > limit:
        raise TooLarge
    return loader.construct_document(root)


def _unfolded(node: yaml.Node, counted: dict[yaml.Node, int]) -> int:
    """How many values it stands for. Refuses a key that is given twice, which PyYAML lets pass."""
    if isinstance(node, yaml.ScalarNode):
        return 1
    if node not in counted:
        children = node.value
        if isinstance(node, yaml.MappingNode):
            children, seen = [each for pair in node.value for each in pair], set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                if key.value in seen and key.tag != _TAG + "merge":
                    raise ConstructorError(None, None, f"the key {key.value[:80]!r} is given twice", key.start_mark)
                seen.add(key.value)
        counted[node] = 1 + sum(_unfolded(each, counted) for each in children)
    return counted[node]
