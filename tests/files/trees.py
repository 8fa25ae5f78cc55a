from pathlib import Path


def write(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def read(folder):
    """Without the records of a download's target."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and ".airflow-hpc" not in path.parts)
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def said(jobs):
    """Each job's output, or why it failed."""
    return {name: job.stdout.strip() if job.status == "completed" else job.reason for name, job in jobs.items()}
