import pytest
import torch
from torch.nn import functional

from pointserve.engines.cuda import ops
from pointserve.geometry.voxels import build_tables
from pointserve.nn.losses import compute_lovasz_softmax, compute_majority_labels, compute_segmentation_loss
from pointserve.nn.sparse_conv import apply_sparse_conv
from pointserve.sparse.grid_spec import GridSpec, make_regular_grid

SHAPE = 12, 11, 10


def make_dense_reference(in_channels, out_channels):
    """Return a sparse convolution's inputs, and dense conv3d's output and gradients on the same values."""
    torch.manual_seed(0)
    cells = (torch.rand(SHAPE) < 0.35).nonzero()
    grid_spec = GridSpec((0, 0, 0), SHAPE, (make_regular_grid(*SHAPE),), (0,), (), ())
    table = torch.from_numpy(build_tables(grid_spec, functional.pad(cells + 0.5, (0, 1)).numpy())["neighbours_0"])
    x = torch.randn(len(cells), in_channels, requires_grad=True)
    weight = torch.randn(27, in_channels, out_channels, requires_grad=True)
    volume = torch.zeros(*SHAPE, in_channels).index_put(tuple(cells.T), x).permute(3, 0, 1, 2)
    kernel = weight.view(3, 3, 3, in_channels, out_channels).permute(4, 3, 0, 1, 2)
    out = functional.conv3d(volume, kernel, padding=1).permute(1, 2, 3, 0)[tuple(cells.T)]
    grad = torch.randn_like(out).contiguous()
    return (x, weight, table, grad), (out, *torch.autograd.grad(out, (x, weight), grad))


@pytest.mark.parametrize(("in_channels", "out_channels"), [(5, 3), (32, 64)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sparse_conv_matches_dense_conv3d_output_and_gradients(device, in_channels, out_channels):
    tensors, expected = make_dense_reference(in_channels, out_channels)
    x, weight, table, grad = (tensor.to(device) for tensor in tensors)
    out = apply_sparse_conv(x, weight, table)
    for actual, reference in zip((out, *torch.autograd.grad(out, (x, weight), grad)), expected, strict=True):
        torch.testing.assert_close(actual.cpu(), reference, atol=1e-3, rtol=0)
    torch.testing.assert_close(apply_sparse_conv(x, weight.detach(), table), out, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("in_channels", "out_channels"), [(5, 3), (40, 66)])
def test_gpu_kernels_match_dense_conv3d_output_and_gradients(in_channels, out_channels):
    """Without a GPU, this runs under the Triton language's interpreter."""
    tensors, expected = make_dense_reference(in_channels, out_channels)
    x, weight, table, grad = (tensor.detach().to("cuda" if torch.cuda.is_available() else "cpu") for tensor in tensors)
    flipped_weight = weight.flip(0).transpose(1, 2).contiguous()
    results = (
        ops.run_conv(x, weight, table),
        ops.run_conv(grad, flipped_weight, table),
        ops.compute_weight_gradient(x, grad, table),
    )
    for actual, reference in zip(results, expected, strict=True):
        torch.testing.assert_close(actual.cpu(), reference, atol=1e-3, rtol=0)


def test_lovasz_loss_of_hard_predictions_is_one_minus_iou():
    labels, predictions = torch.tensor([0, 0, 0, 1, 1, -1, -1]), torch.tensor([0, 0, 1, 1, 3, 0, 1])
    loss = compute_lovasz_softmax(100.0 * functional.one_hot(predictions, 4), labels)
    assert loss.item() == pytest.approx(1 - (2 / 3 + 1 / 3) / 2)


def test_cross_entropy_matches_torch_and_is_zero_without_labels():
    torch.manual_seed(0)
    logits, labels, weights = torch.randn(50, 4), torch.randint(-1, 4, (50,)), torch.rand(4)
    expected = functional.cross_entropy(logits, labels, weights, ignore_index=-1)
    torch.testing.assert_close(compute_segmentation_loss(logits, labels, weights, lovasz_weight=0), expected)
    assert compute_segmentation_loss(logits, torch.full((50,), -1), weights) == 0


def test_majority_label_ignores_unlabelled_points():
    labels, voxel_indices = torch.tensor([2, 1, 2, -1, -1, -1, 0]), torch.tensor([0, 0, 0, 1, 2, 2, 2])
    assert compute_majority_labels(labels, voxel_indices, 3, 3).tolist() == [2, -1, 0]
