"""The paper's backbone on spconv, laid out and named as in mmdetection3d. It shares no code with ours."""

import importlib

import torch
from torch import nn

NORM = {"eps": 1e-3, "momentum": 0.01}


class Block(nn.Module):
    def __init__(self, spconv, width, key):
        super().__init__()
        self.conv1 = spconv.SubMConv3d(width, width, 3, padding=1, bias=False, indice_key=key)
        self.bn1 = nn.BatchNorm1d(width, **NORM)
        self.conv2 = spconv.SubMConv3d(width, width, 3, padding=1, bias=False, indice_key=key)
        self.bn2 = nn.BatchNorm1d(width, **NORM)

    def forward(self, x):
        y = self.conv1(x)
        y = self.conv2(y.replace_feature(self.bn1(y.features).relu_()))
        return y.replace_feature(self.bn2(y.features).add_(x.features).relu_())


class SpconvEncoder(nn.Module):
    """`library` is "spconv" or "spconv_triton". A stage's layers share one map, for speed."""

    def __init__(self, library):
        super().__init__()
        spconv = importlib.import_module(f"{library}.pytorch")
        self.tensor_type, widths = spconv.SparseConvTensor, (16, 32, 64, 128)

        def layer(conv):
            return spconv.SparseSequential(
                conv, nn.BatchNorm1d(conv.out_channels, **NORM), nn.ReLU(inplace=True)
            )

        self.conv_input = layer(spconv.SubMConv3d(5, widths[0], 3, padding=1, bias=False, indice_key="0"))
        self.encoder_layers = nn.Sequential()
        for i, padding in enumerate([1, 1, (0, 1, 1), None]):
            stage = nn.Sequential(Block(spconv, widths[i], str(i)), Block(spconv, widths[i], str(i)))
            if padding:
                stage.append(layer(spconv.SparseConv3d(widths[i], widths[i + 1], 3, 2, padding, bias=False)))
            self.encoder_layers.add_module(f"encoder_layer{i + 1}", stage)
        self.conv_out = layer(spconv.SparseConv3d(widths[3], widths[3], (3, 1, 1), (2, 1, 1), bias=False))

    def forward(self, voxels):
        x = self.tensor_type(voxels.features, voxels.coords, [41, 1440, 1440], voxels.batch_size)
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # On more, spconv gets some rows wrong.
        try:
            return self.conv_out(self.encoder_layers(self.conv_input(x))).dense().flatten(1, 2)
        finally:
            torch.set_num_threads(threads)


def dense_layers(*convs):
    return nn.Sequential(*(m for c in convs for m in (c, nn.BatchNorm2d(c.out_channels, **NORM), nn.ReLU())))


class SpconvBackbone(nn.Module):
    def __init__(self, library):
        super().__init__()
        self.pts_middle_encoder = SpconvEncoder(library)
        self.pts_backbone, self.pts_neck = nn.Module(), nn.Module()
        self.pts_backbone.blocks = nn.ModuleList(
            dense_layers(
                nn.Conv2d(before, width, 3, stride, 1, bias=False),
                *(nn.Conv2d(width, width, 3, 1, 1, bias=False) for _ in range(5)),
            )
            for before, width, stride in [(256, 128, 1), (128, 256, 2)]
        )
        ups = nn.Conv2d(128, 256, 1, bias=False), nn.ConvTranspose2d(256, 256, 2, 2, bias=False)
        self.pts_neck.deblocks = nn.ModuleList(map(dense_layers, ups))
        self.randomise()

    @torch.no_grad()
    def randomise(self):
        """Weights that keep the signal alive through every layer, and norms far from the identity."""
        generator = torch.Generator().manual_seed(0)
        for name, tensor in self.state_dict().items():
            if tensor.ndim > 1:
                tensor.normal_(0, (2 / tensor[0].numel()) ** 0.5, generator=generator)
            elif name.endswith(("weight", "running_var")):
                tensor.uniform_(0.5, 1.5, generator=generator)
            elif tensor.ndim:
                tensor.normal_(0, 0.2, generator=generator)

    def forward(self, voxels):
        bev, levels = self.pts_middle_encoder(voxels), []
        for block, deblock in zip(self.pts_backbone.blocks, self.pts_neck.deblocks, strict=True):
            bev = block(bev)
            levels.append(deblock(bev))
        return torch.cat(levels, dim=1)
