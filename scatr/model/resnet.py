"""The image network and its ImageNet weights, from the transformers library.

Unlike timm, that needs no torchvision, whose compiled part works with one build of torch alone.
"""

from pathlib import Path
from types import ModuleType

from torch import nn

from scatr.errors import ScatrError, some_of
from scatr.model.settings import ModelSettings


def build_resnet(settings: ModelSettings) -> nn.Module:
    """Images [N, 3, H, W] -> `.feature_maps`: one for each level of the pyramid, finest first."""
    transformers = _transformers()
    config = transformers.ResNetConfig(
        embedding_size=settings.resnet_stem,
        hidden_sizes=list(settings.encoder_widths),
        depths=list(settings.resnet_depths),
        layer_type=settings.resnet_block,
        out_indices=list(range(1 + settings.skipped_stages, len(settings.encoder_widths) + 1)),
    )
    return transformers.ResNetBackbone(config)


def load_resnet(source: str, resnet: nn.Module) -> str:
    """`source` is a model's name on huggingface.co, or a folder. Only safetensors are read."""
    try:
        loaded, report = _transformers().ResNetModel.from_pretrained(
            str(Path(source).expanduser()), use_safetensors=True, output_loading_info=True
        )
    except Exception as error:  # the hub, its HTTP client and the file readers each have their own
        cause = str(error).strip().partition("\n")[0]
        raise ScatrError(f"model.backbone_checkpoint: cannot load a ResNet from {source}: {cause}") from error
    ours = resnet.state_dict()
    theirs = {
        name: value for name, value in loaded.state_dict().items() if name not in report["missing_keys"]
    }
    shapes = ({(name, value.shape) for name, value in weights.items()} for weights in (ours, theirs))
    if differing := sorted({name for name, _ in set.symmetric_difference(*shapes)}):
        raise ScatrError(
            f"{source} is not the ResNet that model.encoder_widths and model.resnet_* describe. "
            f"They differ in {some_of(differing)}"
        )
    resnet.load_state_dict(theirs)
    return f"Loaded all {len(theirs)} tensors of the ResNet from {source}"


def _transformers() -> ModuleType:
    try:
        import transformers
    except ImportError as error:
        raise ScatrError('camera models need the camera extra: pip install ".[camera]"') from error
    transformers.logging.set_verbosity_error()  # or it reports the classifier that we leave out
    return transformers
