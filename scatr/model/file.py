"""The model file: weights, and all else that tracking needs, in one safetensors file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import msgspec
import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from scatr.data.settings import ImageFormat, PointFormat
from scatr.errors import ScatrError
from scatr.model.backbones.base import Backbone
from scatr.model.boxes.network import BoxScatr
from scatr.model.network import Scatr
from scatr.model.settings import ModelSettings, TrackingSettings
from scatr.runtime.files import write_atomically

VERSION = 1
MODEL_FILE = "model.safetensors"
SHIPPED = Path(__file__).parents[1] / "weights"  # these open by their bare names, such as "boxes"
LIDAR_MODEL, BOX_MODEL = SHIPPED / "general.safetensors", SHIPPED / "boxes.safetensors"
EXTRA = "extra/"  # tensors under this prefix are not weights; a checkpoint keeps its state there


class ModelCard(msgspec.Struct, frozen=True):
    """All that a model file holds beside its weights. It is JSON in the file's metadata, under "scatr"."""

    model: ModelSettings
    points: PointFormat  # the recipe's, narrowed to the ages and the intensity that training really saw
    tracking: TrackingSettings
    class_names: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    tracked_classes: tuple[str, ...]
    groups: Annotated[int, msgspec.Meta(ge=1, le=1024)]  # query groups in training
    interval: float  # median seconds between training frames
    config: str = ""  # the whole recipe as TOML, for the record
    images: ImageFormat = msgspec.field(default_factory=ImageFormat)
    # The median intensity in training, which stands in where points have none. 0 if it saw such points.
    usual_intensity: float = 0.0
    version: int = VERSION

    def build(self, backbone: type[Backbone] | str | None = None) -> Scatr:
        """An untrained model of this shape. A `backbone` that is not built in must be given."""
        network = BoxScatr if self.model.backbone == "boxes" else Scatr
        return network(self.model, len(self.class_names), self.groups, backbone)


class _Versioned(msgspec.Struct):
    version: int


def _with_what_it_saw(card: ModelCard) -> ModelCard:
    """The first release's files do not say. Of its simulator, which had no `variety`, it is known."""
    recipe = msgspec.toml.decode(card.config)
    data, sim = recipe.get("data", {}), recipe.get("sim", {})
    if not data.get("simulate") or data.get("root") or "variety" in sim:
        return card
    points = card.points
    if points.sweeps <= sim.get("sweeps", 0):
        points = points.up_to_age((points.sweeps - 1) * 0.05)
    return msgspec.structs.replace(card, points=points, usual_intensity=20.0)


def save_model(path: Path, card: ModelCard, model: Scatr, extra: Mapping[str, Tensor] | None = None) -> None:
    tensors = {**model.state_dict(), **{EXTRA + name: value for name, value in (extra or {}).items()}}
    packed = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
    write_atomically(path, safetensors.torch.save(packed, {"scatr": msgspec.json.encode(card).decode()}))


def model_path(run_or_file: str | os.PathLike[str]) -> Path:
    """The file of a run folder or of a shipped model's name, or else the path as given."""
    path = Path(run_or_file).expanduser()
    if path.is_dir():
        path /= MODEL_FILE
    if path.is_file():
        return path
    return {file.stem: file for file in SHIPPED.glob("*.safetensors")}.get(str(run_or_file), path)


def read_model_file(
    run_or_file: str | os.PathLike[str],
) -> tuple[ModelCard, dict[str, Tensor], dict[str, Tensor]]:
    """The card, the weights and the extra tensors of a model file."""
    path = model_path(run_or_file)
    if not path.is_file():
        raise ScatrError(f"{path}: no such model; give a run folder or its {MODEL_FILE}")
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("scatr", "{}")
            if (version := msgspec.json.decode(text, type=_Versioned).version) != VERSION:
                raise ScatrError(f"{path} has format version {version}; this SCATR reads version {VERSION}")
            card = _with_what_it_saw(msgspec.json.decode(text, type=ModelCard))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, msgspec.MsgspecError) as error:
        raise ScatrError(f"{path} is damaged, or is not a SCATR model: {error}") from error
    extra = {name.removeprefix(EXTRA): tensors.pop(name) for name in list(tensors) if name.startswith(EXTRA)}
    return card, tensors, extra


def load_model(
    run_or_file: str | os.PathLike[str], backbone: type[Backbone] | str | None = None
) -> tuple[ModelCard, Scatr]:
    card, weights, _ = read_model_file(run_or_file)
    model = card.build(backbone)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise ScatrError(
            f"{run_or_file} is damaged: its weights do not fit the model it describes"
        ) from error
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise ScatrError(f"{run_or_file} is damaged: some of its weights are not finite")
    return card, model.eval()
