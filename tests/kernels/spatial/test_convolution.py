"""The convolution kernels, each on random geometry, against float64."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest
from fnn_kernels.compiler import TILE_SETS, current_cpu, interpreted, use_cpu
from fnn_kernels.spatial.convolution import definition, kernels
from fnn_kernels.spatial.convolution.channels import Channels
from fnn_kernels.spatial.convolution.winograd import plans
from fnn_kernels.spatial.geometry import Axis, Convolution, Windows

from functional_nn import ops
from tests.support import oracles
from tests.support.convolutions import assert_right, by_choice, by_direct, by_winograd, operands
from tests.support.guards import guarded_kernels

SAME = Axis(13, 3, 1, 1, 1)


def suits_winograd(windows):
    channels = Channels.of(8, 8, 1)
    return all(plans.plan_forward(windows, 1, channels, transposed=t) for t in (False, True))


def random_case(seed, method):
    rng = np.random.default_rng(seed)
    windows = oracles.random_windows(rng)
    while method is by_winograd and not suits_winograd(windows):
        windows = oracles.random_windows(rng)
    groups, sizes = int(rng.choice([1, 1, 1, 2, 3])), rng.choice([1, 3, 10, 20, 33, 64, 150], 2)
    if method is by_choice and rng.random() < 0.6:
        groups, sizes = int(rng.choice([3, 20, 75])), np.array([1, rng.choice([1, 1, 2])])
    batch = int(rng.choice([1, 2, 5, 20]))
    return operands(rng, windows, batch, *sizes.tolist(), groups), Convolution(windows, groups)


def check_random_case(seed, method):
    arrays, conv = random_case(seed, method)
    cpu = list(TILE_SETS.values())[seed % len(TILE_SETS)]._replace(cores=(1, 2, 64)[seed % 3])
    with use_cpu(cpu), guarded_kernels():
        assert_right(method(*arrays, conv), arrays, conv)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("method", [by_direct, by_winograd, by_choice])
def test_random_geometry_with_each_tile_set(method, seed):
    check_random_case(seed, method)


@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        (Axis(9, 7, 1, 3, 3), Axis(70, 7, 1, 3, 3)),
        (Axis(9, 3, 2, 0, 1), Axis(75, 2, 3, 4, -2)),
        (Axis(), Axis(300, 100, 1, 99, 0)),  # Too long to unroll.
    ],
)
def test_depthwise_rows_of_several_runs(rows, columns):
    conv = Convolution(Windows(rows, columns), 21)
    arrays = operands(np.random.default_rng(0), conv.windows, 3, 1, 1, 21)
    with guarded_kernels():
        assert_right(by_choice(*arrays, conv), arrays, conv)


@pytest.mark.parametrize(
    ("axis", "sizes", "groups"),
    [
        (SAME._replace(size=7), (4, 4), 5),
        (Axis(7, 2, 2), (2, 4), 9),  # Each group is repeated.
        (Axis(5, 3, 1, 2, 2, 2), (40, 1), 1),  # The inputs and outputs are exchanged.
        (Axis(2, 3, 2, 1, 1), (3, 5), 1),  # The first tap reads only padding.
    ],
)
def test_layers_that_are_recast(axis, sizes, groups):
    conv = Convolution(Windows(axis, axis), groups)
    arrays = operands(np.random.default_rng(0), conv.windows, 2, *sizes, groups)
    with guarded_kernels():
        assert_right(jax.jit(partial(by_choice, conv=conv))(*arrays), arrays, conv)


def check_against_float64(operator, x, kernel, **options):
    """With a bias, a residual and all four gradients."""
    rng = np.random.default_rng(0)
    y = jax.eval_shape(partial(operator, **options), np.zeros(x, "f"), np.zeros(kernel, "f")).shape
    arrays = [rng.standard_normal(shape, np.float32) for shape in (y, x, kernel, y[-1:], y)]

    @partial(jax.jit, static_argnums=0)
    def run(implementation, dy, *operands):
        def layer(x, kernel, bias, residual):
            return operator(
                x, kernel, bias, residual=residual, implementation=implementation, **options
            )

        y, pullback = jax.vjp(layer, *operands)
        return y, *pullback(dy)

    with guarded_kernels():
        results = run("pallas", *arrays)
    with jax.enable_x64():
        wanted = jax.device_get(run("xla", *(each.astype(np.float64) for each in arrays)))
    for got, want in zip(results, wanted, strict=True):
        assert oracles.relative_error(got, want) < 1e-5


@pytest.mark.parametrize(
    ("operator", "x", "kernel", "options"),
    [
        (ops.conv2d, (2, 6, 5, 2), (3, 5, 2, 4), {"padding": "VALID"}),
        (ops.conv_transpose2d, (2, 1, 1, 37), (3, 2, 37, 21), {"padding": "VALID"}),
        (ops.conv3d, (2, 5, 3, 4, 19), (3, 3, 2, 1, 19), {"stride": (2, 1, 2), "groups": 19}),
    ],
)
def test_whole_rows_and_depthwise_volumes(operator, x, kernel, options):
    check_against_float64(operator, x, kernel, **options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_random_volumes_that_are_not_copied(seed):
    rng = np.random.default_rng(seed)
    window, stride = rng.integers(1, 5, 3), rng.integers(1, 4, 3)
    padding, channels = rng.integers(0, 5, (3, 2)), int(rng.choice([1, 3, 20, 40]))
    kernel = 1, channels
    if seed % 4 == 0:
        window[1:], stride[1:], padding[1:], kernel = 1, 1, 0, (channels, 5)
    options = {"stride": stride.tolist(), "padding": padding.tolist(), "activation": "silu"}
    x = 2, *(window + rng.integers(0, 6, 3)).tolist(), channels
    operator = ops.conv_transpose3d if seed % 3 == 0 else ops.conv3d
    with use_cpu(list(TILE_SETS.values())[seed % len(TILE_SETS)]):
        check_against_float64(
            operator, x, (*window.tolist(), *kernel), groups=channels // kernel[0], **options
        )


def test_a_window_almost_as_wide_as_its_input_scatters_its_gradient():
    x, kernel = np.ones((2, 40, 300, 1), np.float32), np.ones((4, 299, 1, 8), np.float32)
    gradient = jax.grad(lambda x: ops.conv2d(x, kernel, padding="VALID").sum())
    assert "fnn_scatter" in jax.jit(gradient).lower(x).as_text()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_random_layers_that_are_recast(seed):
    rng, shapes = np.random.default_rng(seed), [(2, 2), (3, 3), (8, 8), (2, 6), (4, 2), (33, 2)]
    conv = Convolution(oracles.random_windows(rng), int(rng.choice([1, 2, 7])))
    arrays = operands(rng, conv.windows, 2, *shapes[seed % len(shapes)], conv.groups)
    with use_cpu(list(TILE_SETS.values())[seed // len(shapes)]), guarded_kernels():
        assert_right(jax.jit(partial(by_choice, conv=conv))(*arrays), arrays, conv)


def test_groups_that_share_a_vector_keep_their_nans_apart():
    conv = Convolution(Windows(Axis(), SAME), 6)
    x, kernel, dy = operands(np.random.default_rng(0), conv.windows, 1, 2, 2, 6)
    x[..., 3] = dy[..., 2] = np.nan
    for result in jax.jit(partial(by_choice, conv=conv))(x, kernel, dy):
        np.testing.assert_array_equal(np.isnan(result).any((0, 1, 2)), np.arange(12) // 2 == 1)


def test_trimming_an_axis_keeps_every_product():
    def products(axis, first=0):
        pairs = itertools.product(range(axis.outputs), range(axis.taps))
        reads = (
            (o, first + t, o * axis.stride + t * axis.dilation - axis.before) for o, t in pairs
        )
        return axis.outputs, {each for each in reads if 0 <= each[2] < axis.size}

    sides = range(-2, 7)
    for axis in itertools.product([1, 2, 5], [1, 3, 4], [1, 2, 3], sides, sides, [1, 2, 5]):
        if (axis := Axis(*axis)).outputs > 0:
            assert products(axis.trimmed(), axis.live_taps.start) == products(axis)
    assert SAME._replace(size=1).trimmed() == Axis(1)


@pytest.mark.parametrize(("taps", "depth", "groups"), [(200_000, 1, 2), (40_000, 4, 1)])
def test_a_long_window_is_summed_in_blocks(taps, depth, groups):
    x = np.full((1, taps, depth * groups), 0.1, np.float32)
    y = ops.conv1d(x, np.ones((taps, depth, 2), np.float32), padding="VALID", groups=groups)
    np.testing.assert_allclose(y, np.full((1, 1, 2), 0.1 * taps * depth), 1e-5)


def test_a_kernel_too_deep_for_the_cache_streams_past_the_input():
    conv = Convolution(Windows(SAME._replace(stride=2), SAME), precision="highest")
    x, kernel, dy = operands(np.random.default_rng(0), conv.windows, 3, 300, 70)
    with guarded_kernels():
        y = kernels.convolve(x, kernel, conv=conv)[0]
    assert oracles.relative_error(y, oracles.convolution(x, kernel, dy, conv.windows)[0]) < 1e-6


def test_a_wide_1x1_convolution_is_a_matrix_product():
    conv = Convolution(Windows(Axis(9), Axis(7)))
    arrays = operands(np.random.default_rng(0), conv.windows, 5, 70, 33)
    with guarded_kernels():
        assert_right(by_choice(*arrays, conv), arrays, conv)


@pytest.mark.parametrize("method", [by_direct, by_winograd, by_choice])
def test_kernels_are_real_pallas(method):
    groups, sizes = (5, (1, 1)) if method is by_choice else (1, (4, 5))
    axis = Axis(9, 3, 1, 2, 2, 2) if method is by_winograd else Axis(13, 3, 2, 1, 1)
    conv = Convolution(Windows(Axis(), axis), groups)
    arrays = operands(np.random.default_rng(0), conv.windows, 1, *sizes, groups)
    with interpreted():
        results = jax.jit(lambda *arrays: method(*arrays, conv))(*arrays)
    assert_right(results, arrays, conv)


@pytest.mark.parametrize("method", [by_direct, by_winograd, by_choice])
def test_bits_do_not_depend_on_the_cores(method):
    groups, sizes = (100, (1, 1)) if method is by_choice else (1, (40, 48))
    conv = Convolution(Windows(SAME, SAME), groups)
    arrays, results = operands(np.random.default_rng(0), conv.windows, 64, *sizes, groups), []
    for cores in (1, 64):
        with use_cpu(current_cpu()._replace(cores=cores)):
            results.append(jax.jit(lambda *arrays: method(*arrays, conv))(*arrays))
    jax.tree.map(np.testing.assert_array_equal, *results)
    assert_right(results[0], arrays, conv)


@pytest.mark.parametrize(("size", "channels"), [(56, 64), (14, 256), (7, 512)])
def test_a_layer_has_steps_for_64_cores(size, channels):
    conv = Convolution(Windows(*[SAME._replace(size=size)] * 2))
    x = jax.ShapeDtypeStruct((32, size, size, channels), np.float32)
    kernel = jax.ShapeDtypeStruct((3, 3, channels, channels), np.float32)
    with use_cpu(TILE_SETS["avx2"]._replace(cores=64)):
        jaxpr = jax.make_jaxpr(lambda *arrays: by_choice(*arrays, conv))(x, kernel, x)
    programs = [each.params["program"] for each in jaxpr.eqns if "program" in each.params]
    steps = [program.steps for program in programs if "winograd" in repr(program)]
    assert len(steps) == 3
    assert min(steps) >= 64


@pytest.mark.parametrize("method", [by_direct, by_winograd])
def test_scratch_does_not_grow_with_the_batch(method):
    def scratch(batch):
        x = jax.ShapeDtypeStruct((batch, 13, 13, 64), np.float32)
        kernel = jax.ShapeDtypeStruct((3, 3, 64, 64), np.float32)
        run = jax.make_jaxpr(lambda *arrays: method(*arrays, Convolution(Windows(SAME, SAME))))
        programs = (each.params.get("program") for each in run(x, kernel, x).eqns)
        return max(program.scratch_offsets()[-1] for program in programs if program)

    assert scratch(100_000) < min(2 * scratch(1000), 4 * 2**20)


def test_a_large_batch_keeps_the_gradient_accurate():
    conv = Convolution(Windows(SAME, SAME))
    x, kernel, dy = operands(np.random.default_rng(0), conv.windows, 2000, 8, 8)
    arrays = np.abs(x), kernel, dy + 1  # Sums that only grow lose the most.
    want = oracles.convolution(*arrays, conv.windows)[2]
    for precision in ("default", "highest"):
        got = kernels.kernel_gradient(arrays[0], arrays[2], conv=conv._replace(precision=precision))
        assert oracles.relative_error(got, want) < 1e-5
    got = kernels.kernel_gradient(arrays[0], arrays[2], conv=conv._replace(groups=8))
    assert oracles.relative_error(got[:, :, 0], want.diagonal(0, 2, 3)) < 1e-5


@pytest.mark.parametrize("stride", [1, 2])
def test_a_wild_input_spoils_only_its_windows(stride):
    conv = Convolution(Windows(*[SAME._replace(stride=stride)] * 2))
    x, kernel, dy = operands(np.random.default_rng(0), conv.windows, 6, 16, 16)
    for array in (x, dy):
        for image, value in enumerate([np.nan, np.inf, -1e8, 3e38]):
            array[image, image + 1, 6 - image, 3] = value
        array[4, 2:4, 3:] *= 1e8  # As the next layer would see an outlier.
    with np.errstate(all="ignore"):
        wanted = oracles.convolution(x, kernel, dy, conv.windows)
    for got, want in zip(by_winograd(x, kernel, dy, conv)[:2], wanted, strict=False):
        clean = np.abs(want).max(-1) < 1e3
        assert 0.5 < clean.mean() < 1
        np.testing.assert_allclose(got[clean], want[clean], atol=1e-3)
        np.testing.assert_array_equal(np.isnan(got), np.isnan(want))


def test_highest_precision_rules_out_winograd():
    x, kernel = np.ones((4, 16, 16, 32), np.float32), np.ones((3, 3, 32, 32), np.float32)

    def uses_winograd(**options):
        jaxpr_text = jax.jit(lambda x: ops.conv2d(x, kernel, **options)).lower(x).as_text()
        return "fnn_winograd" in jaxpr_text

    assert uses_winograd()
    assert not uses_winograd(precision="highest")
    with jax.default_matmul_precision("highest"):
        assert not uses_winograd()


def test_the_definition_is_right_for_negative_padding():
    conv = Convolution(Windows(Axis(8, 5, 1, -1, -1), Axis(8, 8, 1, -1, 1)))
    x, kernel, dy = arrays = operands(np.random.default_rng(0), conv.windows, 3, 2, 4)
    results = (
        definition.convolve(x, kernel, conv=conv)[0],
        definition.convolve(dy, kernel, conv=conv, transposed=True)[0],
        definition.kernel_gradient(x, dy, conv=conv),
    )
    assert_right(results, arrays, conv)
