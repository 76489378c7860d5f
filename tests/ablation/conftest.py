import pytest

TINY_RECIPE = """
data.simulate = true
sim = { scenes = 1, val_scenes = 1, frames = 3, sweeps = 1 }
points.sweeps = 1
clips.length = 2
train = { steps = 2, batch_size = 1, validations = 1 }

[model]
pillar_size = 3.2
encoder_widths = [8]
bev_widths = [8]
bev_depths = [1]
feature_width = 8
proposal_queries = 8
track_queries = 8
width = 16
heads = 2
track_layers = 1
"""


@pytest.fixture
def write_grid(tmp_path):
    """Write a grid on a tiny recipe: `head` is its own keys, `rows` the TOML of each row by name."""
    (tmp_path / "tiny.toml").write_text(TINY_RECIPE)

    def write(rows, head="", name="grid"):
        tables = "".join(f"[[rows]]\nname = '{row}'\n{body}\n" for row, body in rows.items())
        path = tmp_path / f"{name}.toml"
        path.write_text(f"version = 1\nbase = 'tiny.toml'\n{head}\n{tables}", encoding="utf-8")
        return path

    return write
