"""The parts that read one token alone: an MLP, or a mixture of experts."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from baton.models.architecture.layers import Linear, Vector
from baton.models.architecture.walking import changed

EXPERT = "{expert}"  # stands for an expert's id in a module's name


@dataclass(frozen=True)
class Activation:
    """gate * sigmoid(linear * gate + cubic * gate ** 3) * (up + up_offset). The defaults make SiLU."""

    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf  # gates are first clamped below it, and ups within it on both sides
    up_offset: float = 0.0


_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(x)) / 2 is sigmoid(2 x)
TANH_GELU = Activation(_GELU_SLOPE, 0.044715 * _GELU_SLOPE)


@dataclass(frozen=True)
class SquaredRelu:
    """max(up, 0) ** 2, which is the activation of an MLP that has no gate."""


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(inputs), up(inputs)))"""

    gate: Linear | None
    up: Linear
    down: Linear
    activation: Activation | SquaredRelu = Activation()

    def __post_init__(self) -> None:
        assert (self.gate is None) == isinstance(self.activation, SquaredRelu), "only squared ReLU takes no gate"

    @property
    def gate_and_up(self) -> tuple[Linear, ...]:
        """The matrices that read its inputs."""
        return (self.gate, self.up) if self.gate else (self.up,)


@dataclass(frozen=True, kw_only=True)
class ExpertTable(Vector):
    """The experts of each token id, as integers [vocabulary, top k]. An expert that is named twice counts twice."""

    num_experts: int


@dataclass(frozen=True)
class Routing:
    """How a token's router logits become its experts and their weights. Of equal ones, the lower id is chosen."""

    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax"
    normalized: bool = True  # the chosen scores are divided by their sum
    scale: float = 1.0
    expert_scales: Vector | None = None  # a last factor of each expert's weight
    # With other scores than a softmax:
    choice_bias: Vector | None = None  # counts for the choice, and not for the weights
    num_groups: int = 1
    top_groups: int = 1  # experts come from the groups whose best two score highest
    table: ExpertTable | None = None  # it makes the choice, and the scores give only the weights


@dataclass(frozen=True)
class Stack:
    """A tensor [experts, rows, depth] that a checkpoint may have in place of each expert's own.

    Their biases and scales are then stacked too, under this name and the end of their own.
    """

    name: str
    modules: tuple[str, ...]  # whose weights lie one after another in its rows
    interleaved: bool = False  # or else they take turns
    transposed: bool = False  # floats are [experts, depth, rows]
    may_be_transposed: bool = False  # they are, if they fit only that way

    def name_of(self, end: str) -> str:
        return self.name + (end.removeprefix("weight") if end.startswith("weight") else f"_{end}")


@dataclass(frozen=True)
class ExpertLatent:
    """A narrower space in which the routed experts work. The router and the shared expert read the whole inputs."""

    narrow: Linear  # from the inputs to what the experts read
    widen: Linear  # from the weighted sum of their outputs to the residual stream


@dataclass(frozen=True)
class Experts:
    """The weighted outputs of a token's experts are added in the order of their ids."""

    router: Linear
    routing: Routing
    template: Mlp  # its modules' names have EXPERT in them
    stacks: tuple[Stack, ...] = ()
    shared: Mlp | None = None  # every token takes it
    shared_gate: Linear | None = None  # the sigmoid of its one feature weighs the shared expert
    latent: ExpertLatent | None = None

    @property
    def count(self) -> int:
        return self.router.features

    def expert(self, index: int) -> Mlp:
        def named(linear: Linear) -> Linear:
            return replace(linear, module=linear.module.replace(EXPERT, str(index)))

        return changed(self.template, Linear, named)
