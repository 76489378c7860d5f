"""Deformable attention against grid_sample in float64."""

from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.functional import grid_sample

from scatr import ScatrError, ops


@dataclass(frozen=True)
class Case:
    shapes: tuple = ((5, 7), (3, 2))
    batch: int = 2
    queries: int = 3
    heads: int = 3
    channels: int = 8
    points: int = 2
    shared_value: bool = False
    shared_points: bool = False

    def inputs(self, device="cpu", dtype=torch.float32, seed=0):
        """value, locations, weights and the output's gradient. Many points are near or past a border."""
        random = {"generator": torch.Generator().manual_seed(seed)}
        pixels, per_head = sum(h * w for h, w in self.shapes), (len(self.shapes), self.points)
        rows = (self.batch, self.queries)
        value = torch.randn(
            self.batch, pixels, 1 if self.shared_value else self.heads, self.channels, **random
        )
        locations = (
            torch.rand(*rows, 1 if self.shared_points else self.heads, *per_head, 2, **random) * 1.4 - 0.2
        )
        weights = torch.randn(*rows, self.heads, *per_head, **random)
        upstream = torch.randn(*rows, self.heads * self.channels, **random)
        return [value.to(device, dtype), locations.to(device), weights.to(device), upstream.to(device, dtype)]


CASES = {
    "plain": Case(),
    "shared value": Case(shared_value=True, channels=64),
    "shared points": Case(shared_points=True, channels=32),
    "both shared": Case(shared_value=True, shared_points=True),
    "one of each": Case(((1, 1),), batch=1, queries=1, heads=1, channels=1, points=1),
    "odd channels": Case(channels=37, batch=1),
    "24 channels": Case(channels=24, points=5),
    "wide": Case(channels=264, shared_value=True, batch=1, heads=2),
    "thin levels": Case(((1, 9), (6, 1), (1, 1)), channels=3),
    "cameras": Case(
        ((4, 6), (2, 3), (1, 2), (1, 1)) * 6, batch=1, queries=2, heads=2, points=13, shared_points=True
    ),
    "64 levels": Case(((2, 3),) * 64, batch=1, queries=2, heads=1, points=1),
}
LAYOUTS = ["plain", "shared value", "shared points"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def results(attend, shapes, value, locations, weights, upstream):
    """The output and its three gradients."""
    leaves = [tensor.detach().requires_grad_() for tensor in (value, locations, weights)]
    out = attend(leaves[0], shapes, *leaves[1:])
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream)]


def assert_near(actual, exact):
    """Right to float32 sums, and then to one rounding in the result's own type."""
    rounding = torch.finfo(actual.dtype).eps / 2
    scale = exact.abs().max().item() if exact.numel() else 0
    torch.testing.assert_close(actual.cpu().double(), exact, rtol=rounding, atol=4e-6 * scale + 1e-7)


def check(shapes, inputs):
    actual = results(ops.deformable_attention, shapes, *inputs)
    exact = results(ops.deformable_attention_twin, shapes, *(tensor.cpu().double() for tensor in inputs))
    assert [tensor.dtype for tensor in actual] == [inputs[0].dtype] + [tensor.dtype for tensor in inputs[:3]]
    for ours, theirs in zip(actual, exact, strict=True):
        assert_near(ours, theirs)
    return actual


@pytest.mark.parametrize("name", [*LAYOUTS, "both shared"])
def test_twin_is_grid_sample_head_by_head(name):
    case = CASES[name]
    value, locations, weights, _ = (tensor.double() for tensor in case.inputs())
    expected = torch.zeros(case.batch, case.queries, case.heads, case.channels, dtype=torch.float64)
    for level, pixels in enumerate(value.split([h * w for h, w in case.shapes], dim=1)):
        for head in range(case.heads):
            image = pixels[:, :, head % value.shape[2]].mT.unflatten(2, case.shapes[level])
            grid = 2 * locations[:, :, head % locations.shape[2], level] - 1
            samples = grid_sample(image, grid, align_corners=False)
            expected[:, :, head] += torch.einsum("bdqp,bqp->bqd", samples, weights[:, :, head, level])
    twin = ops.deformable_attention_twin(value, case.shapes, locations, weights)
    torch.testing.assert_close(twin, expected.flatten(2))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_output_and_gradients(backend, name, dtype):
    check(CASES[name].shapes, CASES[name].inputs(backend.device, dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_vector_width(cpu_level, dtype):
    for channels in (1, 7, 16, 45, 255):
        case = Case(channels=channels)
        check(case.shapes, case.inputs(dtype=dtype))


def test_random_shapes(backend):
    random = np.random.default_rng(0)
    for seed in range(8 if backend.name == "emulated" else 40):
        shapes = random.integers(1, 9, (random.integers(1, 5), 2)).tolist()
        case = Case(shapes, *random.integers(1, [3, 5, 5, 70, 12]).tolist(), *(random.random(2) < 0.4))
        check(shapes, case.inputs(backend.device, seed=seed))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_points_in_the_values_type(backend, dtype):
    case = Case(((8, 4), (2, 2)))  # powers of two, so that points on a pixel's centre are exactly there
    check(case.shapes, [tensor.to(dtype) for tensor in case.inputs(backend.device)])


@pytest.mark.parametrize("empty", ["batch", "queries", "channels", "points"])
def test_empty_input_gives_zeros(backend, empty):
    case = replace(Case(), **{empty: 0})
    inputs = case.inputs(backend.device)
    for result, like in zip(
        results(ops.deformable_attention, case.shapes, *inputs), [inputs[3], *inputs[:3]], strict=True
    ):
        assert torch.equal(result, torch.zeros_like(like))


def test_borders_and_pixel_centres(backend):
    steps = torch.tensor([-1.5, -1, -0.5, 0, 0.5, 1, 3.5, 4, 4.5, 5]) / 4
    case = Case(((4, 4),), batch=1, queries=10, heads=1, points=10)
    inputs = case.inputs(backend.device)
    inputs[1] = torch.cartesian_prod(steps, steps).view(inputs[1].shape).to(backend.device)
    check(case.shapes, inputs)


@pytest.mark.parametrize("name", LAYOUTS)
def test_wild_locations_count_for_nothing(backend, name):
    case = replace(CASES[name], queries=8)
    inputs = case.inputs(backend.device)
    wild = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38, -3e38, 2**31, 2**32 / 7, -1e12])
    for axis in (0, 1):
        inputs[1][axis, :, :, :, 0, axis] = wild.view(8, 1, 1)
    *_, location_gradient, weight_gradient = check(case.shapes, inputs)
    assert not location_gradient[..., 0, :].any()
    assert not weight_gradient[..., 0].any()


def test_a_nan_pixel_reaches_only_the_points_that_touch_it(backend):
    value = torch.full((1, 4, 4, 1, 4), torch.nan, device=backend.device)
    value[0, 1:3, 0] = 1
    locations = torch.tensor([[0.0, 0.5], [0.5, 0.5]], device=backend.device).view(1, 2, 1, 1, 1, 2)
    out = ops.deformable_attention(
        value.flatten(1, 2), [(4, 4)], locations, torch.ones_like(locations[..., 0])
    )
    assert out[0, 0].tolist() == [0.5] * 4
    assert out[0, 1].isnan().all()


def test_strided_and_unaligned_views(backend):
    case = Case()
    inputs = case.inputs(backend.device)
    check(case.shapes, [tensor.mT.contiguous().mT for tensor in inputs])
    check(case.shapes, [torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape) for x in inputs])


def test_a_frozen_value_gets_no_gradient(backend):
    case = Case()
    value, locations, weights, upstream = inputs = case.inputs(backend.device)
    expected = results(ops.deformable_attention, case.shapes, *inputs)[2:]
    points = locations.requires_grad_(), weights.requires_grad_()
    out = ops.SharedValue(value, case.shapes)(*points)
    torch.testing.assert_close(torch.autograd.grad(out, points, upstream), expected)


@pytest.mark.parametrize("name", LAYOUTS)
def test_same_bits_on_any_thread_count(set_threads, name):
    case = replace(CASES[name], shapes=((16, 9), (5, 4), (1, 3)), queries=200, batch=1)
    inputs, runs = case.inputs(), []
    for count in (1, 2, 3, 7):
        set_threads(count)
        runs.append(results(ops.deformable_attention, case.shapes, *inputs))
    for run in runs[1:]:
        torch.testing.assert_close(run, runs[0], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_autocast_changes_nothing(backend, dtype):
    case = Case()
    with torch.autocast(backend.device, torch.bfloat16):
        check(case.shapes, case.inputs(backend.device, dtype))


def test_deterministic_mode_is_obeyed(backend):
    case = Case()
    inputs = case.inputs(backend.device)
    # The setter behind torch.use_deterministic_algorithms, which would spend seconds importing the compiler.
    set_mode = torch._C._set_deterministic_algorithms
    on_cpu = backend.name == "cpu"
    try:
        set_mode(True)
        with nullcontext() if on_cpu else pytest.raises(ScatrError, match="not deterministic"):
            results(ops.deformable_attention, case.shapes, *inputs)
        frozen = ops.deformable_attention(inputs[0], case.shapes, inputs[1].requires_grad_(), inputs[2])
        assert torch.autograd.grad(frozen, inputs[1], inputs[3])[0].any()  # this needs no atomics
        set_mode(True, warn_only=True)
        with nullcontext() if on_cpu else pytest.warns(UserWarning, match="not deterministic"):
            results(ops.deformable_attention, case.shapes, *inputs)
    finally:
        set_mode(False)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_replays_in_a_cuda_graph():
    """Capture runs on a side stream, and fails if a call waits for the device or uses another stream."""
    case, graph = CASES["shared points"], torch.cuda.CUDAGraph()
    inputs = case.inputs("cuda")
    results(ops.deformable_attention, case.shapes, *inputs)
    with torch.cuda.graph(graph):
        replayed = results(ops.deformable_attention, case.shapes, *inputs)
    for tensor, fresh in zip(inputs, case.inputs(seed=1), strict=True):
        tensor.copy_(fresh)
    graph.replay()
    graph.replay()  # the gradients must be cleared inside the graph
    torch.testing.assert_close(replayed, check(case.shapes, inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="no second GPU")
def test_arrays_on_a_gpu_that_is_not_current():
    case = Case()
    inputs = case.inputs("cuda:1")
    out = check(case.shapes, inputs)[0]
    assert torch.cuda.current_device() == 0
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Device(1):
        value, locations, weights = (cupy.asarray(tensor.cpu().numpy()) for tensor in inputs[:3])
        value, weights = cupy.asfortranarray(value), weights.astype("float64")  # both need a copy
    found = ops.deformable_attention(value, case.shapes, locations, weights)
    assert np.array_equal(found.get(), out.cpu().numpy())


def test_arrays_without_autograd(backend):
    """CuPy on a GPU; elsewhere numpy, which takes the same route."""
    library = pytest.importorskip("cupy") if backend.name == "cuda" else np
    case = Case()
    value, *points, upstream = (library.asarray(tensor.numpy()) for tensor in case.inputs())
    points[0] = library.asfortranarray(points[0], "float64")
    out = ops.deformable_attention(value, case.shapes, *points)
    gradients = ops.deformable_attention_gradients(value, case.shapes, *points, upstream)
    exact = results(
        ops.deformable_attention_twin, case.shapes, *(tensor.double() for tensor in case.inputs())
    )
    for ours, theirs in zip([out, *gradients], exact, strict=True):
        assert isinstance(ours, library.ndarray)
        assert_near(torch.from_dlpack(ours), theirs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shapes": [(5, 7), (3, 1)]}, "hold 38 pixels, but the value has 41"),
        ({"shapes": [(5, 7), (2**20, 2**20)]}, "more pixels than the value's 41"),
        ({"shapes": [(5, 7), (-3, -2)]}, r"shape \(-3, -2\)"),
        ({"shapes": [(41, 1)]}, r"needs \[2, 3, 3, 1, 2, 2\]"),
        ({"shapes": [(1, 1)] * 65}, "at most 64 levels"),
        ({"value": torch.zeros(2, 41, 2, 8)}, r"needs \[2, 41, 3, 8\]"),
        ({"value": torch.zeros(0, 41, 1, 2**20 + 1)}, "at most 1048576 channels"),
        ({"value": torch.zeros(2, 41, 24)}, r"takes value \[B, S, H, D\]"),
        ({"value": torch.zeros(2, 41, 3, 8).double()}, "float64"),
        ({"weights": np.zeros((2, 3, 3, 2, 2))}, "one kind"),
    ],
)
def test_bad_input_is_named(change, message):
    value, locations, weights, _ = Case().inputs()
    arguments = {"value": value, "shapes": Case().shapes, "locations": locations, "weights": weights}
    with pytest.raises(ScatrError, match=message):
        ops.deformable_attention(**arguments | change)


def test_opcheck():
    value, *points, upstream = CASES["shared value"].inputs(dtype=torch.bfloat16)
    sizes = [5, 7, 3, 2]
    ops.deformable_attention(value, Case().shapes, *points)  # registers the ops
    backward_inputs = value, sizes, *points, upstream, torch.zeros(value.shape), True
    torch.library.opcheck(torch.ops.scatr.deformable_attention_backward, backward_inputs)
    inputs = value.requires_grad_(), sizes, *(tensor.requires_grad_() for tensor in points)
    torch.library.opcheck(torch.ops.scatr.deformable_attention, inputs)


def three_layers(sample, locations, weights):
    """Each call's points depend on the last one's output, as in a decoder."""
    outputs = [sample(locations, weights)]
    for _ in range(2):
        outputs.append(sample(locations.flip(1), weights * outputs[-1].float().mean().tanh()))
    return outputs


@pytest.mark.parametrize("used", [(0, 1, 2), (0,), (1,), (0, 2)], ids=str)
def test_shared_value_equals_separate_calls(backend, used):
    case = CASES["shared value"]
    inputs = case.inputs(backend.device)

    def through(make_sampler):
        def attend(value, shapes, locations, weights):
            sample = make_sampler(value, shapes)
            outputs = [sample(locations + 0.1 * call, weights) for call in range(3)]
            with torch.no_grad():
                assert not sample(locations, weights).requires_grad
            return sum(outputs[call] for call in used) + value.mean()

        return attend

    def separate(value, shapes):
        return lambda *points: ops.deformable_attention_twin(value, shapes, *points)

    actual = results(through(ops.SharedValue), case.shapes, *inputs)
    exact = results(through(separate), case.shapes, *(tensor.cpu().double() for tensor in inputs))
    for ours, theirs in zip(actual, exact, strict=True):
        assert_near(ours, theirs)


def test_shared_value_keeps_nothing_between_backward_passes():
    value, locations, weights, _ = (tensor.requires_grad_() for tensor in Case().inputs())
    loss = sum(three_layers(ops.SharedValue(value, Case().shapes), locations, weights)).square().sum()
    first = torch.autograd.grad(loss, value, retain_graph=True)
    torch.autograd.grad(loss, locations, retain_graph=True)  # stops short of the value
    torch.testing.assert_close(torch.autograd.grad(loss, value), first, rtol=0, atol=0)


def test_shared_value_allocates_one_gradient_and_rounds_it_once():
    case = Case(((40, 40),))
    value, locations, weights, upstream = case.inputs(dtype=torch.bfloat16)
    sample = ops.SharedValue(value.requires_grad_(), case.shapes)
    outputs = [sample(locations, weights) for _ in range(7)]
    with torch.profiler.profile(profile_memory=True) as profile:
        torch.autograd.backward(outputs, [upstream] * 7)
    assert sum(event.self_cpu_memory_usage >= 4 * value.numel() for event in profile.events()) == 1
    doubles = (tensor.double() for tensor in (value, locations, weights, upstream))
    assert_near(value.grad, 7 * results(ops.deformable_attention_twin, case.shapes, *doubles)[1])


@pytest.mark.parametrize("device", ["fake", "meta"])
def test_shared_value_needs_no_data(device):
    case = CASES["shared value"]
    with FakeTensorMode() if device == "fake" else torch.device("meta"):
        leaves = [
            torch.empty(shape, requires_grad=True)
            for shape in [(2, 41, 1, 64), (2, 3, 3, 2, 2, 2), (2, 3, 3, 2, 2)]
        ]
        out = sum(three_layers(ops.SharedValue(leaves[0], case.shapes), *leaves[1:]))
        out.sum().backward()
    assert out.shape == (2, 3, 3 * 64)
    assert [leaf.grad.shape for leaf in leaves] == [leaf.shape for leaf in leaves]


def test_shared_value_compiles_without_a_graph_break():
    def decode(value, shapes, locations, weights):
        return sum(three_layers(ops.SharedValue(value, shapes), locations, weights))

    eager = results(decode, Case().shapes, *Case().inputs())
    compiled = torch.compile(decode, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results(compiled, Case().shapes, *Case().inputs()), eager)
