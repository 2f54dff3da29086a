"""Run code that was written for an Ascend NPU: torch_npu's functions, and aclnn's two phases."""

import numpy as np
import torch

import fractalmm as fm
import fractalmm.torch as torch_npu  # it was: import torch_npu
from fractalmm import aclnn

m, k, n, group = 4, 256, 64, 32
x, codes = torch.randn(m, k).half(), torch.randint(-8, 8, (k, n), dtype=torch.int32)
scale = torch.rand(k // group, n).half()

# 1. torch_npu. Drop the .npu() calls, or make them .cuda(); the rest stays as it is.
weight = torch_npu.npu_format_cast(torch_npu.npu_convert_weight_to_int4pack(codes), 29)
y = torch_npu.npu_weight_quant_batchmatmul(x, weight, scale, antiquant_group_size=group)
torch.testing.assert_close(
    y, (x.double() @ (codes * scale.double().repeat_interleave(group, 0))).half(), atol=1e-3, rtol=1e-3
)

# In place of the name from get_hccl_comm_name(), pass the process group, or any other communicator.
x2 = torch.randn(k, n).half()
(output, gathered), _ = fm.run_local(2, lambda comm: torch_npu.npu_all_gather_base_mm(x, x2, comm, comm.size))
print(f"torch_npu: y is {tuple(y.shape)}; gathered {tuple(gathered.shape)} into {tuple(output.shape)}")

# 2. aclnn. An aclTensor becomes an array, or a Packed if it is FRACTAL_NZ or has four bits. A null pointer is None.
packed, result = fm.pack(codes, "int4", layout="nz"), torch.empty(m, n, dtype=torch.float16)
plan = aclnn.weight_quant_batch_matmul_nz_get_workspace_size
status, size, executor = plan(x, packed, scale, None, None, None, None, group, result)
assert status == aclnn.ACLNN_SUCCESS, aclnn.get_recent_err_msg()
status = aclnn.weight_quant_batch_matmul_nz(np.empty(size, np.uint8), size, executor, None)
assert status == aclnn.ACLNN_SUCCESS and torch.equal(result, y)

# A mistake gives the vendor's status, and a reason.
status, _, _ = plan(x, packed, scale, None, None, None, None, 64, result)
print(f"aclnn: {status}, {aclnn.get_recent_err_msg()}")
