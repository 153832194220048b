import pytest

SMALL = """
models = ["tabdpt-v1.2"]
weights = "miniature"
datasets = ["diabetes"]
rows = 24
contexts = 2
queries = 2
"""


@pytest.fixture
def grid(tmp_path):
    """Writes a small grid file, with some of its lines replaced and some added."""

    def write(extra="", **changes):
        lines = dict(line.split(" = ") for line in SMALL.strip().splitlines())
        lines |= {key: repr(value) for key, value in changes.items()}
        path = tmp_path / "grid.toml"
        path.write_text("".join(f"{key} = {value}\n" for key, value in lines.items()) + extra)
        return path

    return write
