from collections.abc import Sequence


def print_header(*titles: str) -> None:
    print_row(titles)
    print("|---" * len(titles) + "|")


def print_row(cells: Sequence[object]) -> None:
    """Rows are printed as they are measured, since a study can take a long time."""
    print(
        "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |",
        flush=True,
    )
