"""Compiles every kernel launch of serving and training for sm_90, without a GPU, and prints each kernel's name."""

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from pointserve.engines.cuda import ops
from pointserve.engines.cuda.clustering import find_class_components
from pointserve.engines.cuda.kernel_maps import CudaKernelMapBuilder
from pointserve.engines.cuda.network import FusedNetwork
from pointserve.engines.cuda.sampler import CudaSampler
from pointserve.engines.cuda.scans import DevicePartition, ScanDevice
from pointserve.engines.cuda.sorted_kernel_maps import CudaSortedKernelMapBuilder
from pointserve.nn.trace import trace_network
from pointserve_segmentation.twodpass.config import NetworkConfig
from pointserve_segmentation.twodpass.network import TwoDPassNetwork


class StubDriver:
    """The part of a CUDA driver that the compiler calls."""

    get_current_device = get_current_stream = staticmethod(lambda *_: 0)
    get_current_target = staticmethod(lambda: GPUTarget("cuda", 90, 32))


def compile_only(kernel, *arguments, run=JITFunction.run, **options):
    assert run(kernel, *arguments, **options | {"warmup": True}).asm["cubin"]
    print(kernel.fn.__name__)


triton.runtime.driver.set_active(StubDriver())
JITFunction.run = compile_only
cpu, points = torch.device("cpu"), torch.zeros(64, 4)
network = TwoDPassNetwork(NetworkConfig(64, (2, 4), (-5.0, -5.0, -1.0), (5.0, 5.0, 1.0), (20, 20, 6)), 20)
weights = {name: np.asarray(value) for name, value in network.state_dict().items()}
count = torch.zeros(1, dtype=torch.int32)
FusedNetwork(trace_network(network, network.layout), weights, cpu)(points, count)
CudaKernelMapBuilder(network.layout, cpu, 2).build_tables(points, torch.zeros(64, dtype=torch.int32), count)
x, table = torch.zeros(64, 32, dtype=torch.bfloat16), torch.zeros(27, 64, dtype=torch.int32)
ops.run_conv(x, x.new_zeros(27, 32, 32), table)
ops.compute_weight_gradient(x, x, table)
CudaSortedKernelMapBuilder(2, cpu).build_tables(points[:, :3], torch.zeros(64, 6), torch.zeros(64).long(), None)
find_class_components(np.zeros((64, 3), np.float32), np.zeros(64, np.int16), 0.03, cpu)
CudaSampler("cpu").sample_farthest_points([np.zeros((64, 3))], 512, [0])
CudaSampler("cpu").find_nearest_neighbours([(np.zeros((64, 3)), np.zeros((1024, 3)), 12)])
scan_device = ScanDevice(cpu, None, lambda inside, map_labels: map_labels(torch.zeros(len(inside)).short()).numpy())
scan = scan_device.upload_scan(points.numpy())
scan.compute_sums(np.eye(3, 4), 60.0, 16, 16)
scan.partition_by_bounds(np.eye(3, 4), np.zeros((2, 3)), np.zeros(4), 1.0, 1.0, (12.0, 1.5))
DevicePartition(scan_device, points, torch.zeros(64).int(), 60, 4).predict_input_labels(2.0, (8.0, 108.0))
