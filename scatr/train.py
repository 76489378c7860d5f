"""`scatr train`: train a tracker, or resume a run."""

import json
import logging
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from scatr.cli import run
from scatr.config import SHIPPED, find_config, load_config, with_values

if TYPE_CHECKING:
    from scatr.training.plan import Plan


def main(
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="[CONFIG] [section.key=value ...]", help="A recipe (default: demo), then overrides."
        ),
    ] = None,
    data: Annotated[Path | None, Option(help="The dataset folder. The demo simulates its own.")] = None,
    out: Annotated[Path | None, Option(help="The run folder. Default: runs/NAME, after the recipe.")] = None,
    device: Annotated[str | None, Option(help="cpu or cuda. Default: CUDA where available.")] = None,
) -> None:
    """Train a tracker. The same command again resumes it."""
    overrides = list(words or ())
    named = overrides and ("=" not in overrides[0] or overrides[0].endswith(".toml"))
    recipe = find_config(overrides.pop(0) if named else SHIPPED / "demo.toml")
    config = load_config(recipe, overrides)
    if root := data or config.data.root:
        config = with_values(config, {"data.root": str(Path(root).expanduser().resolve())})
    folder = out or Path("runs") / recipe.stem

    from scatr.device import choose_device
    from scatr.ranks import join_ranks
    from scatr.training.initial import inherit_model
    from scatr.training.loop import train

    config = inherit_model(config, [override.partition("=")[0].strip() for override in overrides], folder)
    chosen = choose_device(device)
    with join_ranks(chosen) as ranks:
        if not ranks.is_first:
            logging.getLogger("scatr").setLevel(logging.ERROR)
        plan = train(config, folder, chosen, ranks)
    if ranks.is_first:
        _show_result(folder, plan)


def _show_result(folder: Path, plan: "Plan") -> None:
    from scatr.metrics import read_submission
    from scatr.metrics.report import format_summary
    from scatr.training.run_folder import METRICS_FILE, TRACKS_FILE

    cameras = plan.card.model.sensor == "camera"
    if plan.val_scenes:
        from scatr.viz import render_scene

        print(f"\n{format_summary(json.loads((folder / METRICS_FILE).read_bytes()))}\n")
        scene, tracks = plan.val_scenes[0], read_submission(folder / TRACKS_FILE)
        frames = [tracks.frame(token) for token in scene.tokens]
        render_scene(folder / "tracks.gif", scene, frames, cameras=cameras)
        print(f"The tracks of {scene.name}: {folder / 'tracks.gif'}")

    run_folder, tracks_file = shlex.quote(str(folder)), shlex.quote(str(folder / "tracks.json"))
    data = f"--data {shlex.quote(str(plan.dataset.root))}"
    split = f" --split {shlex.quote(plan.val_split)}" if plan.val_scenes else ""
    print(
        "Try next:\n"
        f"  scatr track --model {run_folder} {data}{split} --out {tracks_file}\n"
        f"  scatr evaluate {tracks_file} {data}\n"
        f"  scatr view {tracks_file} {data}{' --cameras' * cameras} --out tracks.mp4\n"
        f"  tensorboard --logdir {run_folder}"
    )


if __name__ == "__main__":
    run(main)
