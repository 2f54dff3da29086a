"""fractalmm as one of transformers' quantisers. Importing this registers it."""

import copy
import ctypes
import re
from collections.abc import Iterable
from functools import wraps
from typing import Any

import torch
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming, apply_renamings
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.modeling_utils import PreTrainedModel, load_state_dict
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import checks
from ..checkpoints import saved
from ..checkpoints.experts import STACKS
from ..checkpoints.layers import LayerReport, patterns_of, some_of
from ..checkpoints.tensor_kinds import holds_codes, is_of_a_head
from ..errors import ArgumentError, FormatError
from ..formats.quantize import checked_options, quantize
from ..operators.weight_quant import check_activations
from . import saving
from .activations import module_named, scale_activation
from .experts import experts_forward
from .grouped import GroupedLinear
from .layers import QuantLinear, dense_weight
from .replacing import check_ties, is_conv1d, obstacles, replace_layers, weight_name
from .stored import Marked, StoredExperts, StoredWeight
from .ties import declared_ties, forget_replaced, regrouped

_STORED_NAMES = {"weight": saved.NAMES} | {
    f".{stack}": {part: f".{stack}{name}" for part, name in saved.STACK_NAMES.items()} for stack in STACKS
}
"""By the end of a dense parameter's name, the same for each of the buffers that replace it."""
_PATTERNS = {end: {re.escape(name) + "$": part for part, name in names.items()} for end, names in _STORED_NAMES.items()}
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda padding: 0)
"""glibc keeps the pages of each dense weight that it has freed between two quantised ones, unless it is asked."""

ALL_EXPERTS_FUNCTIONS.register(saved.METHOD, experts_forward)


@register_quantization_config(saved.METHOD)
class FractalConfig(QuantizationConfigMixin):
    """For `from_pretrained`, which then quantises each layer as it reads it. The arguments are `quantize_model`'s."""

    activations: str | None = None
    quantize_tied = False
    layer_activations: dict[str, str] | None = None
    """In a saved folder, in place of `activations`, if only some layers round x."""

    def __init__(
        self,
        dtype: Any = "int4",
        group_size: int | None = None,
        *,
        skip: str | Iterable[str] = (),
        untie: bool = False,
        quantize_tied: bool = False,
        activations: Any = None,
        **options: Any,
    ) -> None:
        self.quant_method, self.version = saved.METHOD, saved.VERSION
        self.skip, self.untie = patterns_of("skip", skip), checks.flag("untie", untie)
        self.options: dict[str, Any] | None = checked_options(dtype, group_size, **options)
        """None for a model whose layers came quantised from elsewhere."""
        if check_ties(untie, quantize_tied):  # otherwise a saved config mentions neither of these
            self.quantize_tied = True
        if activations is not None:
            self.activations = check_activations(activations, self.options["dtype"])

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        saved.check_settings(config_dict)
        config = cls(
            skip=config_dict.get("skip", ()),
            untie=config_dict.get("untie", False),
            quantize_tied=config_dict.get("quantize_tied", False),
            activations=config_dict.get("activations"),
        )
        config.options = config_dict.get("options")
        if by_layer := config_dict.get("layer_activations"):
            config.layer_activations = by_layer
        unused = config.update(**kwargs)
        return (config, unused) if return_unused_kwargs else config

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FractalConfig) and vars(self) == vars(other)


class _Step(ConversionOps):
    """transformers copies a step for each tensor, and all must reach the one quantiser."""

    def __init__(self, quantizer: FractalQuantizer) -> None:
        self.quantizer = quantizer

    def __deepcopy__(self, memo: Any) -> _Step:
        return copy.copy(self)


class _Quantize(_Step):
    def convert(self, input_dict: dict[str, Any], *, model: Any, **kwargs: Any) -> dict[str, Any]:
        tensors = {name: value[0] if isinstance(value, list) else value for name, value in input_dict.items()}
        for name in tensors.keys() & self.quantizer.pending:
            self.quantizer.pending.remove(name)  # transformers checks the shape only of what is not pending
            try:
                tensors[name] = self._quantized(model, name, tensors[name])
            except ArgumentError:
                continue  # transformers would only log it. It is raised when the layer is tried again, after loading.
            _malloc_trim(ctypes.c_size_t(0))
        return tensors

    def _quantized(self, model: Any, name: str, dense: Any) -> Any:
        module, options = model.get_submodule(name.rpartition(".")[0]), self.quantizer.quantization_config.options
        dtype = torch.promote_types(dense.dtype, model.get_parameter(name).dtype)
        if name.endswith(".weight"):
            return StoredWeight(
                quantize(dense_weight(module, dense), **options), is_conv1d(module), dtype, dense.device
            )
        return StoredExperts.quantizing(dense, module.is_transposed, options).to(dtype)


class _Assemble(_Step):
    """It sees every tensor whose name has one `end`, with the parts that are stored beside it."""

    dtype: Any = None

    def __init__(self, quantizer: FractalQuantizer, end: str) -> None:
        super().__init__(quantizer)
        self.end = end

    def convert(self, input_dict: dict[str, Any], *, full_layer_name: str, model: Any, **kwargs: Any) -> dict[str, Any]:
        parts = {_PATTERNS[self.end][pattern]: tensors[0] for pattern, tensors in input_dict.items()}
        if list(parts) == ["packed"]:
            return {full_layer_name: parts["packed"].to(self.dtype)}
        layer = full_layer_name.removesuffix(".weight")
        try:
            if layer == full_layer_name:
                weights, k_first, paired = saved.saved_stack(parts)
                experts = [[weight] for weight in weights]
                return {layer: StoredExperts(experts, k_first, self.dtype, parts["packed"].device, paired)}
            weight = saved.saved_weight(parts)
        except ArgumentError as error:
            self.quantizer.errors.append(f"{layer} cannot be read: {error}")
            return {}
        k_first = is_conv1d(model.get_submodule(layer))
        return {full_layer_name: StoredWeight(weight, k_first, self.dtype, parts["packed"].device)}


def _unread(module: Any) -> dict[str, Any]:
    """Its own matrices that the checkpoint lacked, or had in another shape. transformers has made them random."""
    own = module.named_parameters(recurse=False)
    return {name: each for name, each in own if each.dim() > 1 and not getattr(each, "_is_hf_initialized", False)}


def _keep_unread_dense(model: Any) -> None:
    """Such as a new head, which is yet to be trained."""
    marked: dict[Any, Any] = {}
    for module in model.modules():
        for name, each in _unread(module).items():
            mark = torch.nn.Parameter(Marked(each.detach(), "the checkpoint lacks it"), each.requires_grad)
            module._parameters[name] = marked.setdefault(each, mark)


def _place_of(model: Any, key: str, renamings: list[Any]) -> str | None:
    """The model's name for a stored tensor, if it has that tensor's module."""
    owner, _, name = apply_renamings(key, renamings).rpartition(".")
    found = module_named(model, owner)
    return None if found is None else f"{found}.{name}"


@register_quantizer(saved.METHOD)
class FractalQuantizer(HfQuantizer):
    """While a model loads, its layers keep their classes and hold stand-ins. They are replaced at the end."""

    is_trainable = True
    is_compileable = True

    def __init__(self, quantization_config: FractalConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.pending: set[str] = set()
        self.errors: list[str] = []
        self.quantized: set[str] = set()
        """A saved folder's names for its quantised weights."""
        self.places: dict[str, str | None] = {}
        """The model's name for each of that folder's weights and other tensors."""

    def is_serializable(self, **kwargs: Any) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if len(places) > 1 or places & {"disk", "meta"}:
            raise ArgumentError(
                f"device_map puts the model on {', '.join(sorted(places))}, but it must load on one device. "
                "Spread or offload it afterwards, with accelerate's dispatch_model."
            )

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        stored = {
            k: v for file in checkpoint_files or () for k, v in load_state_dict(file, map_location="meta").items()
        }
        layers = [names for key in stored if self.pre_quantized and (names := saved.names_beside(key))]
        ours = {name for names in layers for name in names.values()}
        for key, tensor in stored.items():
            if key not in ours and holds_codes(key, str(tensor.dtype).removeprefix("torch.")):
                raise FormatError(
                    f"{key} is quantised, but not as save_pretrained stores fractalmm's layers. "
                    "If it is another library's, use fractalmm.convert and load_model."
                )
            scale_activation(model, key, tensor)
        config = self.quantization_config
        if self.pre_quantized:
            self.quantized = {names["packed"] for names in layers}
            self.places = dict.fromkeys(stored.keys() - ours | self.quantized)
        elif config.options is None:
            raise ArgumentError("quantization_config is from a model that came quantised. Make a new FractalConfig.")
        else:
            # Whether a tie holds is known only once both of its ends have been read.
            tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
            free = (name for name, obstacle in obstacles(model, config.skip, config.untie).items() if not obstacle)
            self.pending = {weight_name(model, name) for name in free} - tied

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self.pending

    def get_quantize_ops(self) -> _Quantize:
        return _Quantize(self)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        """A saved folder has the names and shapes of the class that saved it, so only another class may rename."""
        if not self.quantized:
            return weight_conversions
        offered = [each for each in weight_conversions if isinstance(each, WeightRenaming)]
        renamings = min([], offered, key=lambda own: sum(not _place_of(model, key, own) for key in self.places))
        self.places = {key: _place_of(model, key, renamings) for key in self.places}
        self._settle_ties(model)
        steps = (WeightConverter(list(patterns), end, [_Assemble(self, end)]) for end, patterns in _PATTERNS.items())
        return [*renamings, *steps]

    def _settle_ties(self, model: Any) -> None:
        """An embedding that is not stored follows its quantised head, whatever the config says."""
        config, ties = self.quantization_config, model.all_tied_weights_keys
        stored, quantized = set(self.places.values()), {self.places[key] for key in self.quantized}
        if any(head in quantized and source not in stored for head, source in ties.items()):
            config.untie, config.quantize_tied = False, True
        if not config.quantize_tied:
            model.all_tied_weights_keys = regrouped(ties, quantized.__contains__)

    def _check_all_is_read(self, model: Any) -> None:
        """transformers only warns of what it leaves random, which is right only for what is new, such as a head."""
        is_astray = any(place is None and not is_of_a_head(key) for key, place in self.places.items())
        for name, module in model.base_model.named_modules():
            if not (unread := [f"{name}.{own}".lstrip(".") for own in _unread(module)]) or is_of_a_head(unread[0]):
                continue
            if self.quantization_config.quantize_tied and isinstance(module, torch.nn.Embedding):
                cause = "quantize_tied stored it only as the head that it was tied to"
            elif is_astray:
                cause = "it has tensors that this class has no place for"
            else:
                continue
            raise FormatError(
                f"the folder lacks {some_of(unread)}, which a {type(model).__name__} needs: {cause}. Load it with the "
                "class that saved it, and take the part that you need, or quantise the dense checkpoint as this class."
            )

    def get_new_dtype(self, converter: Any, param: Any, dtype: Any) -> Any:
        """Codes and scales are never cast, so the step that can tell them from a dense weight does the casting."""
        if not self.quantized or not isinstance(converter, WeightConverter):
            return dtype
        converter.operations[0].dtype = dtype
        return None

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if self.errors:
            raise FormatError(self.errors[0])
        config = self.quantization_config
        self.pending.clear()
        model._weight_conversions = []  # they hold this quantiser's steps, which have no reverse
        if self.pre_quantized:
            self._check_all_is_read(model)
            replace_in_transformers(model, config, None)
            self._set_activations(model)
        else:
            _keep_unread_dense(model)
            replace_in_transformers(model, config, config.options, config.skip, config.untie)
        return model

    def _set_activations(self, model: Any) -> None:
        by_name = self.quantization_config.layer_activations or {}
        layers = saving.quantized_parts(model)
        for key in self.quantized:
            layer = layers.get((self.places[key] or "").removesuffix(".weight"))
            if layer is not None and (name := key.removesuffix(".weight")) in by_name:
                layer.activations = by_name[name]

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        return saving.state_of(model), {}


_save_pretrained = PreTrainedModel.save_pretrained


@wraps(_save_pretrained)
def _save_quantized(model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers asks only the model's own quantiser, and there is none if just a part of it was quantised."""
    if not saving.quantized_parts(model):
        return _save_pretrained(model, *args, **kwargs)
    own = getattr(model, "hf_quantizer", None) or FractalQuantizer(FractalConfig.from_dict({"version": saved.VERSION}))
    if not isinstance(own, FractalQuantizer):
        raise ArgumentError(f"a folder cannot hold both our layers and a {type(own).__name__}'s. Save a state_dict.")
    with (
        # Codes cannot be brought back to the checkpoint's layout, and a dense model may share the config.
        saving.set_meanwhile(model, hf_quantizer=own, _weight_conversions=[]),
        saving.set_meanwhile(model.config, quantization_config=saving.config_of(model, own.quantization_config)),
    ):
        return _save_pretrained(model, *args, **kwargs)


PreTrainedModel.save_pretrained = _save_quantized


def replace_in_transformers(model: Any, config: FractalConfig, *arguments: Any) -> LayerReport:
    """`replace_layers`, after which each of transformers' models within `model` knows that it is quantised."""
    ties = declared_ties(model)
    report = replace_layers(model, *arguments, activations=config.activations, quantize_tied=config.quantize_tied)
    for part, declared in ties:
        if any(isinstance(module, QuantLinear | GroupedLinear) for module in part.modules()):
            forget_replaced(part, declared)
            part.config._is_quantized = True  # with this, some models call a layer whose weight they would read
            if getattr(part, "hf_quantizer", None) is None:
                part.hf_quantizer = FractalQuantizer(config)
    if ties and ties[0][0] is model:
        model.quantization_report = report
    return report
