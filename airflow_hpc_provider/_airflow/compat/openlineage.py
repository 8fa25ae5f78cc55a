"""What we use of the OpenLineage provider. It is optional, and only it calls for this."""

from collections.abc import Iterable
from typing import Any

#: A dataset's namespace and name.
Name = tuple[str, str]


def operator_lineage(task: Any, inputs: Iterable[Name], outputs: Iterable[Name]) -> Any:
    """The provider leaves a task's inlets and outlets out once the task names any dataset, so they are added here."""
    from airflow.providers.openlineage.extractors import ExtractorManager, OperatorLineage
    from openlineage.client.event_v2 import Dataset

    def datasets(names: Iterable[Name], declared: Iterable[object]) -> list[Any]:
        found = [*filter(None, map(ExtractorManager.convert_to_ol_dataset, declared)), *(Dataset(*e) for e in names)]
        return list({(each.namespace, each.name): each for each in found}.values())

    return OperatorLineage(inputs=datasets(inputs, task.inlets), outputs=datasets(outputs, task.outlets))
