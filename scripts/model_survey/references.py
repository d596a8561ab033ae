"""Reference values of the signals. They come from the model's own forward pass, and use nothing of rlmech."""

from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


class Reference:
    """The reference signals of `model` on one unpadded sequence. Layer 0 is the first layer's input."""

    def __init__(self, model: PreTrainedModel, prompt_ids: list[int], response_ids: list[int]) -> None:
        self._model = model
        self._input_ids = torch.tensor([prompt_ids + response_ids])
        self._prompt_length = len(prompt_ids)
        self._inputs: dict[nn.Module, Any] = {}
        self._outputs: dict[nn.Module, Any] = {}
        module_lists = [module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module)]
        with ExitStack() as hooks:
            for module in {module for module_list in module_lists for module in module_list}:
                hooks.enter_context(module.register_forward_pre_hook(self._record_input, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._record_output))
            self._log_probs = self._compute_log_probs()
        executed_lists = [modules for modules in module_lists if modules[0] in self._outputs]
        self.layers = max(executed_lists, key=lambda modules: sum(map(Tensor.numel, modules.parameters())), default=[])

    def get_token_log_probs(self) -> Tensor:
        return self._log_probs.gather(1, self._input_ids[0, self._prompt_length :, None])[:, 0]

    def compute_entropy(self) -> Tensor:
        return torch.special.entr(self._log_probs.exp()).sum(-1)

    def get_hidden_states(self, layer: int) -> Tensor:
        output = self._get_layer_output(layer)
        return (output if isinstance(output, Tensor) else output[0])[0, self._prompt_length :]

    def compute_lens_divergence(self, layer: int) -> Tensor:
        """Return the Jensen-Shannon divergence of the output when `layer`'s output replaces the last layer's."""
        with self.layers[-1].register_forward_hook(lambda *_: self._get_layer_output(layer)):
            probs = torch.stack([self._compute_log_probs(), self._log_probs]).exp()
        return torch.special.entr(probs.mean(0)).sum(-1) - torch.special.entr(probs).sum(-1).mean(0)

    def compute_head_entropy(self) -> Tensor:
        maps = torch.stack([self._attention_maps[layer] for layer in range(1, len(self.layers) + 1)])
        return torch.special.entr(maps).sum(-1).permute(2, 0, 1)

    def compute_step_attention(self, layer: int) -> Tensor:
        """Return the mean attention between the two halves of the response, which has an even length."""
        weights = self._attention_maps[layer][..., self._prompt_length :].mean(0)
        return weights.view(2, len(weights) // 2, 2, len(weights) // 2).mean((1, 3))

    @cached_property
    def _attention_maps(self) -> dict[int, Tensor]:
        """The eager attention weights of the response's tokens by layer, (num_heads, num_tokens, length)."""
        model = self._model
        layer_by_module = {module: index for index, layer in enumerate(self.layers, 1) for module in layer.modules()}
        layer_by_tensor: dict[Tensor, int] = {}

        def record_layer(module: nn.Module, _args: Any, output: Any) -> None:
            if isinstance(output, tuple | list):
                layer_by_tensor.update({item: layer_by_module[module] for item in output if isinstance(item, Tensor)})

        with torch.no_grad(), ExitStack() as stack:
            stack.callback(model.set_attn_implementation, model.config._attn_implementation)
            model.set_attn_implementation("eager")
            for module in layer_by_module:
                stack.enter_context(module.register_forward_hook(record_layer))
            maps = model(input_ids=self._input_ids, use_cache=False, output_attentions=True).attentions
        if not all(weights is None or weights in layer_by_tensor for weights in maps):
            raise ValueError("The model has attention layers outside its largest list of layers.")
        return {
            layer_by_tensor[weights]: weights[0, :, self._prompt_length :].double()
            for weights in maps
            if weights is not None
        }

    def _get_layer_output(self, layer: int) -> Any:
        if layer:
            return self._outputs[self.layers[layer - 1]]
        hidden_states, output = self._inputs[self.layers[0]], self._outputs[self.layers[0]]
        return hidden_states if isinstance(output, Tensor) else (hidden_states, *output[1:])

    def _record_input(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        hidden_states = args[0] if args else kwargs.get("hidden_states")
        self._inputs[module] = hidden_states.clone() if isinstance(hidden_states, Tensor) else hidden_states

    def _record_output(self, module: nn.Module, _args: Any, output: Any) -> None:
        self._outputs[module] = output.clone() if isinstance(output, Tensor) else output

    @torch.no_grad()
    def _compute_log_probs(self) -> Tensor:
        logits = self._model(input_ids=self._input_ids, use_cache=False).logits
        return logits[0, self._prompt_length - 1 : -1].double().log_softmax(-1)
