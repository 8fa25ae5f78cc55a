"""Random faults against many stages, judged by what the payloads wrote: `python -m tests.chaos --help`."""
