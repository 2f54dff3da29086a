"""What `fuse` puts in the place of modules' `forward`. Each checks that its layers are still those that it joined."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .dequantized import weight_of
from .layers import QuantLinear
from .probing import can_be_skipped

_JOINED = "packed", "scale", "offset"


class Joint:
    """Layers side by side, as one. Their own buffers become views of its."""

    def __init__(self, members: Sequence[QuantLinear]) -> None:
        first, self.members, self.widths = members[0], list(members), [each.out_features for each in members]
        packed, scale, offset = (
            None if getattr(first, name) is None else torch.cat([getattr(each, name) for each in members], -1)
            for name in _JOINED
        )
        form = first.weight_dtype, first.in_features, sum(self.widths), False, first.group_size
        self.layer: Any = QuantLinear(weight_of(packed, scale, offset, None, form), activations=first.activations)
        self._views: list[tuple[QuantLinear, str, Tensor, Tensor]] = []
        """Each member's buffer by its name, and the piece of the joint's own that it stands for."""
        for name in (name for name in _JOINED if name in first._buffers):
            with torch.inference_mode(False):
                pieces = getattr(self.layer, name).split([getattr(each, name).shape[-1] for each in members], -1)
            for member, piece in zip(members, pieces, strict=True):
                member._buffers[name] = view = piece.detach()
                self._views.append((member, name, view, piece))
        for member in members:
            member._joint = self
        self.is_open = False
        self.pending: tuple[Tensor, Sequence[Tensor]] | None = None

    def _is_intact(self) -> bool:
        return all(member._buffers[name] is view for member, name, view, _ in self._views) and self._shares_memory()

    @torch.compiler.assume_constant_result
    def _shares_memory(self) -> bool:
        """Setting `.data` gives the same tensor other memory."""
        return all(view.data_ptr() == piece.data_ptr() for _, _, view, piece in self._views)

    def check(self) -> None:
        """A member calls it after it has moved, or been given another weight. That ends the joint."""
        if not self._is_intact():
            self.dissolve()

    def serves(self, x: Tensor) -> bool:
        """While a model is exported its buffers are stand-ins. Any other swap, such as `functional_call`'s, counts."""
        if self.layer is None or not (torch.compiler.is_exporting() or self._is_intact()):
            return False
        if x.is_nested or (x.requires_grad and torch.is_grad_enabled()):
            return False
        # A hook that runs before a layer may give it another bias, as pruning's does.
        return all(each._values[-1] == self.layer._values[-1] and not each._forward_pre_hooks for each in self.members)

    def dissolve(self) -> None:
        if self.layer is None:
            return
        for member, name, view, _ in self._views:
            if member._buffers[name] is view:
                with torch.inference_mode(False):
                    member._buffers[name] = view.clone(memory_format=torch.contiguous_format)
        for member in self.members:
            member._joint = None
        self.layer, self._views = None, []

    def multiply(self, x: Tensor, epilogue: Any = None) -> Tensor:
        biases = [each.bias for each in self.members]
        if all(bias is None for bias in biases):
            return self.layer.multiply(x, None, epilogue)
        pairs = zip(biases, self.widths, strict=True)
        whole = torch.cat([x.new_zeros(width) if bias is None else bias for bias, width in pairs])
        return self.layer.multiply(x, whole, epilogue)


class Fused:
    """Its `forward` becomes a module's own, which stands before that of the module's class."""

    joints: Sequence[Joint] = ()

    def __init__(self, module: Any) -> None:
        self.module = module

    def unfused(self, *arguments: Any, **named: Any) -> Any:
        return type(self.module).forward(self.module, *arguments, **named)


class Member(Fused):
    """The first member to get an x multiplies it for all."""

    def __init__(self, joint: Joint, place: int) -> None:
        super().__init__(joint.members[place])
        self._joint, self._place = joint, place

    def forward(self, x: Tensor, *more: Any, **named: Any) -> Tensor:
        joint, pending = self._joint, self._joint.pending
        if more or named or not joint.is_open:
            return self.unfused(x, *more, **named)
        if pending is None or pending[0] is not x:
            if self._place or not joint.serves(x):
                return self.unfused(x)
            joint.pending = pending = x, joint.multiply(x).split(joint.widths, -1)
        return pending[1][self._place].contiguous()


class Sharing(Fused):
    """The members' parent. Their results are kept only while it runs."""

    def __init__(self, module: Any, joints: Sequence[Joint]) -> None:
        super().__init__(module)
        self.joints = joints

    def forward(self, *arguments: Any, **named: Any) -> Any:
        for joint in self.joints:
            joint.is_open = True
        try:
            return self.unfused(*arguments, **named)
        finally:
            for joint in self.joints:
                joint.is_open, joint.pending = False, None


class Mlp(Fused):
    """The layers named `first`, with the activation as their epilogue, and then `last`."""

    def __init__(self, module: Any, first: Sequence[str], last: str, epilogue: Any) -> None:
        super().__init__(module)
        self._first, self._last, self._epilogue = {name: module._modules[name] for name in first}, last, epilogue
        self._children = {name: each for name, each in module._modules.items() if name != last}
        self._skipped = [each for child in self._children.values() if child is not None for each in child.modules()]
        self.joints = [Joint(list(self._first.values()))] if len(first) > 1 else []

    def forward(self, *arguments: Any, **named: Any) -> Any:
        children, layers = self.module._modules, self._first
        if len(arguments) != 1 or named or self.module.training:
            return self.unfused(*arguments, **named)
        (x,) = arguments
        if not self._is_as_fused():
            return self.unfused(x)
        if torch.is_grad_enabled() and (x.requires_grad or any(map(_trains_bias, layers.values()))):
            return self.unfused(x)  # an epilogue has no gradient
        if not self.joints:
            return children[self._last](next(iter(layers.values()))(x, self._epilogue))
        if not self.joints[0].serves(x):
            return self.unfused(x)
        return children[self._last](self.joints[0].multiply(x, self._epilogue))

    def _is_as_fused(self) -> bool:
        """Whether the modules that it does not call, such as the activation, would still do what they did."""
        is_same = all(self.module._modules.get(name) is child for name, child in self._children.items())
        trains = any(each.training and not isinstance(each, QuantLinear) for each in self._skipped)
        return is_same and not trains and all(map(can_be_skipped, self._skipped))


def _trains_bias(layer: QuantLinear) -> bool:
    return (bias := layer.bias) is not None and bias.requires_grad
