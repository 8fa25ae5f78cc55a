"""Figures as Markdown."""


def judged(value, least=0, most=float("inf"), digits=2):
    return f"{value:.{digits}f}, {'met' if least <= value <= most else '**missed**'}"


def table(head, *rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [head, ["---"] * len(head), *rows])
