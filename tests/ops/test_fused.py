"""Each fused kernel beside its twin: outputs, and gradients under a random upstream one."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from scatr import ScatrError, ops
from scatr.ops import _native
from scatr.ops.fused import conv, linear, orthogonalise, pillars, sampling_points, self_attention, targets

pytestmark = pytest.mark.usefixtures("cpu_level")


@pytest.fixture(params=[1, 3], autouse=True)
def threads(request, set_threads):
    set_threads(request.param)


@pytest.fixture
def kernels(monkeypatch):
    """The names of the kernels called, so that no test compares a twin with itself."""
    names, call = set(), _native.call
    monkeypatch.setattr(_native, "call", lambda name, *rest: names.add(name) or call(name, *rest))
    return names


def learned(*shape):
    return torch.randn(shape, requires_grad=True)


def randomised(module):
    for weight in module.parameters():
        nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    return module


def results(function, arguments):
    """Its outputs, the gradients of all that it can learn, and its modules' buffers afterwards."""
    arguments, generator = deepcopy(arguments), torch.Generator().manual_seed(1)
    modules = [value for value in arguments if isinstance(value, nn.Module)]
    leaves = [value for value in arguments if isinstance(value, torch.Tensor) and value.requires_grad]
    leaves += [weight for module in modules for weight in module.parameters()]
    outputs = function(*arguments)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    upstream = [torch.randn(out.shape, generator=generator) for out in outputs]
    gradients = torch.autograd.grad(outputs, leaves, upstream)
    return [*outputs, *gradients, *(buffer for module in modules for buffer in module.buffers())]


def assert_near(actual, expected, tolerance=2e-5):
    """Relative to the largest value, since a sum's rounding follows its terms and not its result."""
    for ours, theirs in zip(actual, expected, strict=True):
        scale = max(float(theirs.detach().abs().max()) if theirs.numel() else 0, 1)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * scale, check_dtype=False)


def check(op, twin, *arguments, tolerance=2e-5):
    actual = results(op, arguments)
    assert_near(actual, results(twin, arguments), tolerance)
    assert all(map(torch.equal, actual, results(op, arguments))), "a second run gives other bits"


@pytest.mark.parametrize(("rows", "ins", "outs"), [(0, 4, 4), (1, 3, 8), (13, 79, 10), (301, 64, 117)])
@pytest.mark.parametrize(
    "parts", ["", "bias relu", "bias residual", "residual norm", "bias residual relu norm"]
)
def test_linear(kernels, rows, ins, outs, parts):
    optional = {"bias": learned(outs), "residual": learned(2, rows, outs), "relu": True}
    optional["norm"] = randomised(nn.LayerNorm(outs))
    arguments = (
        learned(2, rows, ins),
        learned(outs, ins),
        *(optional[n] if n in parts else None for n in optional),
    )
    arguments = (*arguments[:4], bool(arguments[4]), arguments[5])
    check(linear.linear, linear.linear_twin, *arguments)
    assert kernels == {"linear", "linear_backward"}
    with torch.inference_mode():
        assert_near([linear.linear(*arguments)], [linear.linear_twin(*arguments)])


@pytest.mark.parametrize(("size", "coarser"), [((2, 2), (1, 1)), ((14, 22), (7, 11)), ((7, 22), (4, 11))])
def test_lateral(size, coarser):
    arguments = learned(3, *size, 24), learned(20, 24), learned(20), learned(3, *coarser, 20)
    check(linear.lateral, linear.lateral_twin, *arguments)
    with torch.no_grad():
        narrow = arguments[0].bfloat16(), *arguments[1:3], arguments[3].bfloat16()
        assert torch.equal(linear.lateral(*narrow), linear.lateral_twin(*narrow))


def test_linear_refuses_shapes_that_do_not_fit():
    with pytest.raises(ScatrError, match="linear"):
        linear.linear(torch.zeros(3, 5), torch.zeros(4, 6), None)
    with pytest.raises(ScatrError, match="3 rows of 4"):
        linear.linear(torch.zeros(3, 5), torch.zeros(4, 5), None, residual=torch.zeros(1, 4))


@pytest.mark.parametrize(
    ("size", "ins", "outs", "stride"),
    [
        ((1, 2), 16, 16, 1),
        ((9, 30), 32, 48, 1),
        ((21, 6), 80, 144, 1),
        ((9, 8), 5, 32, 2),
        ((1, 2), 16, 16, 2),
        ((9, 30), 32, 48, 2),
        ((20, 7), 48, 80, 2),
    ],
)
def test_convolution_in_training(kernels, size, ins, outs, stride):
    layer, norm = nn.Conv2d(ins, outs, 3, stride, 1, bias=False), randomised(nn.BatchNorm2d(outs))
    maps = learned(3, ins, *size)
    check(conv.conv_batch_norm_relu, conv.conv_batch_norm_relu_twin, maps, layer, norm, tolerance=1e-4)
    assert "batch_norm_relu_backward" in kernels
    assert ("conv3x3_weight_gradient" in kernels) == (stride == 1)
    assert ("strided_conv_backward" in kernels) == (stride == 2 and ins >= 16)


def doubled(module):
    module.register_forward_hook(lambda module, inputs, out: 2 * out)
    return module


class Negated(nn.Conv2d):
    def forward(self, maps):
        return -super().forward(maps)


def test_modules_that_the_kernels_do_not_know_keep_their_meaning():
    def layer(kind=nn.Conv2d, bias=False, **options):
        return kind(16, 16, 3, padding=1, bias=bias, **options)

    maps = learned(2, 16, 5, 6)
    layers = [layer(bias=True), layer(padding_mode="circular"), layer(Negated), doubled(layer())]
    norms = [nn.BatchNorm2d(16, **{name: None}) for name in ("momentum", "affine", "track_running_stats")]
    norms += [nn.GroupNorm(2, 16), doubled(nn.BatchNorm2d(16))]
    for pair in [(one, nn.BatchNorm2d(16)) for one in layers] + [(layer(), one) for one in norms]:
        check(conv.conv_batch_norm_relu, conv.conv_batch_norm_relu_twin, maps, *pair, tolerance=1e-4)
    with torch.no_grad():
        for one in (layer(), layer(bias=True, padding_mode="circular"), doubled(layer(bias=True))):
            assert_near([conv.conv_relu(maps, one)], [conv.conv_relu_twin(maps, one)])

    norms = [nn.LayerNorm(4, **{name: False}) for name in ("elementwise_affine", "bias")]
    for norm in [*norms, nn.LayerNorm((5, 4)), nn.RMSNorm(4), doubled(nn.LayerNorm(4))]:
        check(linear.linear, linear.linear_twin, maps, learned(4, 6), None, None, False, norm)

    voxels = ops.voxelize(torch.rand(50, 5), (0.1, 0.1, 0.1), (0, 0, 0, 1, 1, 1))
    for one in (nn.Linear(pillars.VOXEL_TERMS, 16, bias=False), doubled(nn.Linear(pillars.VOXEL_TERMS, 16))):
        arguments = voxels, nn.ModuleList([one]), 0.2, (0, 0, 0, 1, 1, 1)
        check(pillars.pillar_features, pillars.pillar_features_twin, *arguments)


def test_batch_norm_keeps_a_small_variance_under_a_large_mean():
    layer, norm = nn.Conv2d(1, 16, 1, bias=False), nn.BatchNorm2d(16)
    out = conv.conv_batch_norm_relu(1000 + torch.randn(2, 1, 40, 40), layer, norm)
    assert_near([out.square().mean((0, 2, 3))], [torch.full([16], 0.5)], tolerance=0.1)


@torch.no_grad()
@pytest.mark.parametrize(("size", "ins", "outs"), [((5, 3), 16, 32), ((30, 22), 32, 80), ((50, 41), 80, 64)])
@pytest.mark.parametrize(("side", "stride"), [(3, 1), (3, 2), (1, 1)])
def test_convolution_with_its_norm_folded_in(kernels, size, ins, outs, side, stride):
    arguments = torch.randn(2, ins, *size), nn.Conv2d(ins, outs, side, stride, side // 2)
    assert_near([conv.conv_relu(*arguments)], [conv.conv_relu_twin(*arguments)])
    assert len(kernels) == 1


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "depth"), [(1, 1, 1, 3), (150, 70, 4, 16), (33, 33, 2, 20)]
)
def test_self_attention(kernels, queries, keys, heads, depth):
    parts = [learned(2, count, heads * depth) for count in (queries, keys, keys)]
    check(self_attention.plain_attention, self_attention.plain_attention_twin, *parts, heads)
    positions, rates = (
        torch.rand(2, queries, 3) * torch.tensor([30, 30, 1]),
        torch.rand(heads).requires_grad_(),
    )
    check(self_attention.near_attention, self_attention.near_attention_twin, *parts, positions, rates)
    assert kernels == {"self_attention", "self_attention_backward"}


@pytest.mark.parametrize(("queries", "keys"), [(0, 3), (3, 0)])
def test_attention_without_queries_or_keys(queries, keys):
    parts = [learned(2, count, 8) for count in (queries, keys, keys)]
    check(self_attention.plain_attention, self_attention.plain_attention_twin, *parts, 2)


@pytest.mark.parametrize("pattern", [(1, 1, 1), (4, 3, 4), (3, 5, 7)])
def test_sampling_points(kernels, pattern):
    count = torch.Size(pattern).numel()
    arguments = learned(2, 300, 10), learned(2, 300, 2 * count), learned(2, 300, count)
    arguments += torch.randn(2), torch.rand(2) + 1, torch.rand(pattern[1], 2), pattern
    check(sampling_points.sampling_points, sampling_points.sampling_points_twin, *arguments)
    assert kernels == {"sampling_points", "sampling_points_backward"}


@pytest.mark.parametrize(("count", "widths"), [(0, [16]), (50, [16]), (4000, [32, 32]), (700, [16, 80, 48])])
def test_pillar_features(kernels, count, widths):
    point_range = (-4.0, -3.0, -1.0, 4.0, 6.0, 1.0)
    points = torch.randn(count, 5) * torch.tensor([3, 3, 0.5, 100, 0.1])
    points[: count // 10, :3] = 0.1  # more than the kernel's table of logarithms holds
    samples = torch.randint(2, [count])
    # The voxels straddle the pillars, so that their order is not the pillars'.
    voxels = ops.voxelize(points, (0.3, 0.3, 0.5), point_range, batch_index=samples, batch_size=3)
    layers = nn.ModuleList(map(nn.Linear, [pillars.VOXEL_TERMS, *widths], widths))
    check(pillars.pillar_features, pillars.pillar_features_twin, voxels, layers, 0.5, point_range)
    assert "pillar_features_backward" in kernels


def test_maps_in_bfloat16_are_only_stored_so():
    """Each op gives what it gives on the same values in float32, to bfloat16's 8 bits."""
    maps = torch.randn(2, 32, 9, 16).bfloat16().requires_grad_()
    layers = nn.Conv2d(32, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)
    nn.init.constant_(layers[1].bias, 9)  # or rounding would open a few ReLUs
    cases = [(conv.conv_batch_norm_relu, *layers), (linear.linear, learned(7, 16), learned(7))]
    for op, *rest in [*cases, (linear.linear, learned(7, 16), None, None, True, nn.LayerNorm(7))]:
        actual = results(op, (maps, *rest))
        assert actual[0].dtype == torch.bfloat16
        assert_near(actual, results(op, (maps.detach().float().requires_grad_(), *rest)), 0.02)

    voxels = ops.voxelize(torch.rand(500, 5), (0.1, 0.1, 0.1), (0, 0, 0, 1, 1, 1))
    arguments = voxels, nn.ModuleList([nn.Linear(pillars.VOXEL_TERMS, 16)]), 0.2, (0, 0, 0, 1, 1, 1)
    actual = results(torch.autocast("cpu")(pillars.pillar_features), arguments)
    assert actual[0].dtype == torch.bfloat16
    assert_near(actual, results(pillars.pillar_features, arguments), 0.02)


def test_orthogonalise(kernels):
    stacks = [torch.randn(shape) for shape in [(3, 16, 16), (2, 19, 150), (1, 96, 64)]] + [
        torch.zeros(1, 4, 4)
    ]
    actual = orthogonalise.orthogonalise(stacks)
    assert_near(actual, orthogonalise.orthogonalise_twin([stack.double() for stack in stacks]), 1e-4)
    assert kernels == {"orthogonalise"}
    assert (torch.linalg.svdvals(actual[1]) - 1).abs().max() < 0.35


@pytest.mark.parametrize("width", [1, 10, 37])
def test_the_passes_without_a_gradient(kernels, width):
    logits = torch.randn(2, 9000, width) - 5
    assert torch.equal(targets.last_max(logits), targets.last_max_twin(logits))
    arguments = 9 * torch.rand(2, 2, width), 9 * torch.rand(2, 7, 3) + 0.1, torch.randint(-1, 3, (2, 7)), 3
    assert_near([targets.gaussian_heats(*arguments)], [targets.gaussian_heats_twin(*arguments)])
    arguments = torch.randn(3, 2, 4, width), torch.randn(3, 2, 2, width), torch.randint(4, (2, 5))
    arguments += torch.randn(2, 5, 2), [0.5, 2]
    assert_near([targets.pair_costs(*arguments)], [targets.pair_costs_twin(*arguments)])
    assert len(kernels) == 3


def test_a_nan_is_passed_on():
    """Training finds that it has diverged by its loss."""
    values = torch.ones(1, 16, 4, 16)
    values[0, 0, 0, 0] = torch.nan
    assert linear.linear(values, torch.ones(4, 16), None, relu=True).isnan().any()
    assert (
        conv.conv_batch_norm_relu(values, nn.Conv2d(16, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16))
        .isnan()
        .any()
    )
    assert self_attention.plain_attention(values[0], values[0], values[0], 2).isnan().any()


def test_fake_tensors_take_the_twin(kernels):
    with FakeTensorMode():
        assert linear.linear(torch.zeros(3, 5), torch.zeros(4, 5), None).shape == (3, 4)
    assert not kernels
