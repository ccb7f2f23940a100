"""What a model computes, and from which tensors. A family writes this, and every runner reads nothing else.

A model is an embedding, a list of branches that each add to the residual stream, a norm and a head.
"""

from baton.models.architecture.attention import Attention
from baton.models.architecture.compressed import CompressedAttention, Compressor, EntryIndexer, Unpooled
from baton.models.architecture.latent import Indexer, LatentAttention
from baton.models.architecture.layers import NO_WINDOW, Keeper, Kept, KvScale, Linear, Norm, Vector
from baton.models.architecture.mlps import (
    EXPERT,
    TANH_GELU,
    Activation,
    ExpertLatent,
    Experts,
    ExpertTable,
    Mlp,
    Routing,
    SquaredRelu,
    Stack,
)
from baton.models.architecture.model import Architecture, Beside, Branch, Fusion, Mixer, Tap
from baton.models.architecture.recurrent import DeltaNet, Mamba2, Recurrent, StateLayout
from baton.models.architecture.streams import HyperConnection
from baton.models.architecture.vision import (
    AxisPositions,
    BareNorm,
    DeepFeature,
    Gelu,
    GridPositions,
    GridRope,
    LayerNorm,
    PatchEmbedding,
    PixelScale,
    PlainMatrix,
    Projector,
    Standardizing,
    Tower,
    TowerAttention,
    TowerBranch,
    TowerMlp,
    TowerNorm,
)
from baton.models.architecture.walking import changed, keepers_of, parts_of

__all__ = [
    "EXPERT",
    "NO_WINDOW",
    "TANH_GELU",
    "Activation",
    "Architecture",
    "Attention",
    "AxisPositions",
    "BareNorm",
    "Beside",
    "Branch",
    "CompressedAttention",
    "Compressor",
    "DeepFeature",
    "DeltaNet",
    "EntryIndexer",
    "ExpertLatent",
    "ExpertTable",
    "Experts",
    "Fusion",
    "Gelu",
    "GridPositions",
    "GridRope",
    "HyperConnection",
    "Indexer",
    "Keeper",
    "Kept",
    "KvScale",
    "LatentAttention",
    "LayerNorm",
    "Linear",
    "Mamba2",
    "Mixer",
    "Mlp",
    "Norm",
    "PatchEmbedding",
    "PixelScale",
    "PlainMatrix",
    "Projector",
    "Recurrent",
    "Routing",
    "SquaredRelu",
    "Stack",
    "Standardizing",
    "StateLayout",
    "Tap",
    "Tower",
    "TowerAttention",
    "TowerBranch",
    "TowerMlp",
    "TowerNorm",
    "Unpooled",
    "Vector",
    "changed",
    "keepers_of",
    "parts_of",
]
