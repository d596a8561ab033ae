"""A replacement for the C++ kernel below `DeepSpeedCPUAdam`, which takes about a minute of CPU time to compile."""

import os

import torch
from deepspeed.ops.adam import cpu_adam
from torch.optim.adamw import adamw


class AdamKernel:
    """The calls that `DeepSpeedCPUAdam` makes to its kernel, computed by torch."""

    def load(self):
        return self

    def create_adam(self, optimizer_id, lr, beta1, beta2, eps, weight_decay, adamw_mode, should_log):
        assert adamw_mode

    def destroy_adam(self, optimizer_id):
        pass

    def adam_copy_supported(self):
        return False

    def adam_grad_scale_supported(self):
        return False

    def adam_update(self, optimizer_id, step, lr, beta1, beta2, eps, weight_decay, bias_correction, *tensors):
        assert bias_correction and all(tensor.device.type == "cpu" for tensor in tensors)
        options = {"lr": lr, "beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": weight_decay}
        steps = [torch.tensor(step - 1.0)]  # torch increments it
        adamw(*([tensor] for tensor in tensors), [], steps, amsgrad=False, maximize=False, **options)


def replace_adam_kernel():
    """Use `AdamKernel` in this process, unless RLMECH_TEST_COMPILE is set."""
    if not os.environ.get("RLMECH_TEST_COMPILE"):
        cpu_adam.CPUAdamBuilder = AdamKernel
