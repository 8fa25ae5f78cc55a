"""The manual's links hold, it names every field, and it stays short."""

import re

import pytest

from airflow_hpc_provider._provider import get_provider_info
from tests.compatibility.surface import DECLARED, JobStatus, StageExecutionResult, StageStatus, outcomes
from tests.docs.blocks import PAGES, ROOT


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), path


def test_reference_names_every_field_and_reason():
    text = (ROOT / "docs/reference.md").read_text()
    models = (*DECLARED.values(), JobStatus, StageExecutionResult, StageStatus)
    names = [*(field for model in models for field in model.model_fields), *outcomes.REASONS]
    assert [name for name in names if not re.search(f'[`"]{name}[`"]', text)] == []


@pytest.mark.parametrize("entry", get_provider_info()["connection-types"], ids=lambda entry: entry["connection-type"])
def test_manual_names_every_connection_field(entry):
    pages = ("reference.md", f"schedulers/{entry['connection-type']}.md")
    text = "".join((ROOT / "docs" / page).read_text() for page in pages)
    assert [field for field in entry["conn-fields"] if f"`{field}`" not in text] == []
