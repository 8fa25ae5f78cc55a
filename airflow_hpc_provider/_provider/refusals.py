"""The form's fields for a scheduler whose errors are not documented."""

from airflow_hpc_provider._provider.forms import field

REFUSAL_FIELDS = {
    "submit_tries": field("Submit tries", "How often to send after an unclear error, up to 8. Default 3", "integer"),
    "queue_full_pattern": field("Queue full wording", "A regular expression for errors that mean: wait for room"),
    "refusal_pattern": field("Refusal wording", "A regular expression for errors that mean: do not try again"),
}
