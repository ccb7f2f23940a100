"""Lay matrices out for the CPU's matmul."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise

import numpy as np

from baton.config import EngineConfig
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.base.vector import seen_by_kernels
from baton.engine.cpu.kernels.linear import formats, quantized
from baton.engine.cpu.kernels.linear.formats import GROUP
from baton.engine.cpu.kernels.linear.inputs import HALF
from baton.engine.cpu.kernels.linear.matmul import Packed, Scales, StripScales
from baton.engine.cpu.kernels.linear.squeeze import squeeze
from baton.engine.cpu.kernels.linear.transpose import can_transpose, transposed
from baton.engine.cpu.memory import Arena, padded, round_up
from baton.engine.cpu.weight_cache import Record, Writer
from baton.errors import StartupError
from baton.models.adapters import Site
from baton.models.architecture import Architecture
from baton.models.formats.dtypes import numpy_dtype
from baton.models.formats.matrix import MIDDLE_CODE, Matrix, MixedMatrix, parts_of_each, take

_PACK_ROWS = 4 * GROUP  # packed at a time, to keep the temporary copies small
_BY_DTYPE = {
    "bfloat16": formats.BFloat16,
    "float16": formats.Float16,
    "float32": formats.Format,
    "float8_e4m3fn": quantized.Float8,
    "float4_e2m1fn": quantized.Float4,
    "uint8": quantized.FourBits,
    "int8": quantized.StoredInt8,
}
_WITH_INT8_INPUTS = _BY_DTYPE | {
    "float4_e2m1fn": quantized.Float4Dot,
    "uint8": quantized.FourBitsDot,
    "int8": quantized.StoredInt8Dot,
}


@dataclass(frozen=True)
class PackedMatrix:
    """One matrix, or one for each expert."""

    packed: Packed
    scales: Scales | StripScales | None
    bias: np.ndarray  # [experts * padded features], or empty
    site: Site | None  # if an adapter can change it
    orders: np.ndarray | None = None  # [experts, columns]: the input of each column, if those were sorted by group

    @property
    def num_features(self) -> int:
        """Count the features with their padding."""
        return self.packed.num_groups * GROUP


@dataclass(frozen=True)
class PackedParts:
    """A `MixedMatrix`, or one for each expert."""

    parts: list[PackedMatrix]
    places: np.ndarray  # of its padded features, among those of all parts. The place after the last stands for zeros

    @property
    def num_features(self) -> int:
        return len(self.places)


def rounding_format(config: EngineConfig, model: Architecture) -> formats.Format | None:
    """Return the one format of all matrices, if the options have them rounded. A quantized model keeps its own."""
    if config.quantization == "int8":
        return formats.Int8Dot() if config.compute_dtype == "int8" else formats.Int8()
    if config.compute_dtype == "bfloat16" and not model.is_quantized:
        return formats.BFloat16Dot()
    return None


class Packer:
    """Given the `records` of an earlier one that packed the same model, it hands those out in order."""

    def __init__(self, config: EngineConfig, model: Architecture, records: list[Record] | None = None) -> None:
        assert config.compute_dtype != "auto", "`size_pool` settles it"
        self._config = config
        self._rounding = rounding_format(config, model)
        self.inputs = self._rounding or formats.Format()  # the format whose inputs all matrices take
        self._arena = Arena()
        self._earlier = iter(records or ())
        self._records: list[Record] = []
        self._writer: Writer | None = None

    def write_to(self, writer: Writer) -> None:
        """Send all that is packed to a file, and not to memory. The matrices that `pack` returns then hold zeros."""
        self._writer = writer

    def pack_into(self, arena: Arena) -> None:
        """Take over an arena whose matrices nothing reads any more. New memory is slower."""
        arena.rewind()
        self._arena = arena

    def take_records(self) -> list[Record]:
        """Parts that outlive an update keep their packer, which must not keep the other parts' weights."""
        records, self._records = self._records, []
        self._earlier = iter(())
        self._writer = None
        return records

    def keep(self, array: np.ndarray) -> np.ndarray:
        """A copy as it is."""
        return self._recorded(lambda: self._keep(array, {})).arrays[0]

    def pack_joined(
        self, matrices: Iterable[Matrix], features: np.ndarray, columns: np.ndarray, count: int = 1
    ) -> PackedMatrix | PackedParts:
        """Pack what `Matrix.join` has returned. As in `pack`, no matrix is read if the records are there already."""
        unread = iter(matrices)
        read: list[Matrix] = []

        def layout() -> Record:
            read.append(next(unread))
            sizes = [len(part.values) for part in read[0].parts] if isinstance(read[0], MixedMatrix) else []
            return self._keep(_places_among_parts(read[0], features), {"sizes": sizes})

        def parts_at(index: int) -> Iterator[Matrix]:
            read.extend(unread)
            yield from parts_of_each(read, index)

        (places,), notes = self._recorded(layout)
        if not notes["sizes"]:
            return self.pack(chain(read, unread), features, columns, count)
        sizes = enumerate(notes["sizes"])
        return PackedParts([self.pack(parts_at(at), np.arange(size), columns, count) for at, size in sizes], places)

    def pack(
        self,
        matrices: Iterable[Matrix],
        features: np.ndarray,
        columns: np.ndarray,
        count: int = 1,
        edges: list[int] | None = None,
    ) -> PackedMatrix:
        """`features` and `columns` say which of a matrix's goes to each place. -1 is a place for zeros.

        With `edges`, only the slices between those strips of `columns` are packed.
        """
        record = self._recorded(lambda: self._pack(matrices, features, columns, count, edges))
        edges = edges or [0, len(columns) // STRIP]
        (memory, patches, bias, origins, orders, group_ids), notes = record
        num_groups, group_bytes = notes["sizes"]
        packed = Packed(memory.view(notes["format"]), patches, num_groups, group_bytes, np.array(edges) - edges[0])
        return PackedMatrix(
            packed,
            notes["scales"] and _scales(memory, packed, group_ids, **notes["scales"]),
            bias,
            Site(origins, columns[edges[0] * STRIP : edges[-1] * STRIP]) if len(origins) else None,
            orders.reshape(count, -1) if len(orders) else None,
        )

    def _recorded(self, make: Callable[[], Record]) -> Record:
        self._records.append(next(self._earlier, None) or make())
        return self._records[-1]

    def _keep(self, array: np.ndarray, notes: dict[str, object]) -> Record:
        if self._writer is None:
            return Record([array.copy()], notes)
        self._writer.append(array)
        return self._ended(Record([array], notes))

    def _ended(self, record: Record) -> Record:
        if self._writer:
            self._writer.end_record(record)
        return record

    def _pack(
        self, matrices: Iterable[Matrix], features: np.ndarray, columns: np.ndarray, count: int, edges: list[int] | None
    ) -> Record:
        is_sliced = edges is not None
        edges = edges or [0, len(columns) // STRIP]
        features = np.concatenate([features, np.full(-len(features) % GROUP, -1)])
        patches = [np.zeros(0, np.int64)]
        num_patches = 0
        biases = [np.zeros(0, np.float32)]
        origins = [np.zeros(0, np.int64)]
        orders = [np.zeros(0, np.int32)]
        forms: set[object] = set()
        num_filled = 0
        for whole in matrices:
            if isinstance(whole, MixedMatrix):  # an earlier expert's was not
                raise StartupError("the experts of one layer are stored in different types")
            if whole.group_ids is not None and not is_sliced:
                whole, order = _sorted_by_group(whole, columns)
                orders.append(order)
            for matrix, form, groups in self._pieces(whole, features, columns, edges):
                if self._config.squeeze_weights and form.squeezable:
                    groups, more = squeeze(groups, num_patches)
                    patches.append(more)
                    num_patches += len(more)
                if not forms:
                    memory = self._arena.take(count * len(features) // GROUP * groups.shape[1])
                forms.add(matrix.form)
                if len(forms) > 1:
                    raise StartupError("the experts of one layer are stored in different types")
                if self._writer:
                    self._writer.append(groups)
                else:
                    memory[num_filled : num_filled + groups.size] = groups.ravel()
                num_filled += groups.size
            if whole.bias is not None and not edges[0]:  # it belongs to the first slice
                biases.append(take(whole.bias, features))
            if whole.origins is not None:
                origins.append(take(whole.origins, features))
        sizes = len(features) // GROUP, groups.shape[1]
        scales = None
        if matrix.scales is not None and not form.scale_bytes:
            scales = {
                "num_scales": len(_groups_of_runs(matrix, edges)),
                "dtype": matrix.scales.dtype.name,
                "has_zeros": matrix.zeros is not None,
                "zero": float(MIDDLE_CODE * matrix.has_codes),
                "runs": (_run_edges(matrix, edges) - edges[0]).tolist(),
            }
        notes = {"format": form.marker, "sizes": sizes, "scales": scales}
        lists = [np.concatenate(each) for each in (patches, biases, origins, orders)]
        group_ids = np.zeros(0) if matrix.group_ids is None else matrix.group_ids[edges[0] * STRIP : edges[-1] * STRIP]
        return self._ended(Record([memory, *lists, group_ids.astype(np.int64)], notes))

    def _pieces(
        self, whole: Matrix, features: np.ndarray, columns: np.ndarray, edges: list[int]
    ) -> Iterator[tuple[Matrix, formats.Format, np.ndarray]]:
        """Pack a few groups at a time. Yield the matrix that they were taken from, their format and their bytes."""
        pieces = (features[start : start + _PACK_ROWS] for start in range(0, len(features), _PACK_ROWS))
        own = columns[edges[0] * STRIP : edges[-1] * STRIP]
        if whole.scales is None and _is_run(own) and can_transpose(form := self._format_of(whole), whole.values):
            values = whole.values[:, own[0] : own[-1] + 1]
            yield from ((whole, form, transposed(form, values, piece)) for piece in pieces)
            return
        for piece in pieces:
            matrix = _with_columns(whole.rows(piece), columns)
            form = self._format_of(matrix)
            yield matrix, form, _groups(form, matrix, edges)

    def _format_of(self, matrix: Matrix) -> formats.Format:
        takes_int8 = self._config.compute_dtype == "int8"
        if matrix.feature_scales is not None:
            return quantized.Nvfp4Dot() if takes_int8 else quantized.Nvfp4()
        if matrix.group_ids is not None:
            return quantized.ShuffledFourBits()
        by_dtype = _WITH_INT8_INPUTS if takes_int8 else _BY_DTYPE
        return self._rounding or by_dtype[matrix.values.dtype.name]()


def _places_among_parts(matrix: Matrix, features: np.ndarray) -> np.ndarray:
    """Return `PackedParts.places`. Parts of 3 and 2 features lie at 0, 1, 2, 64 and 65, and zeros at 128."""
    if not isinstance(matrix, MixedMatrix):
        return np.zeros(0, np.int64)
    sizes = [len(part.values) for part in matrix.parts]
    firsts = np.cumsum([0, *(round_up(size, GROUP) for size in sizes)])
    places = np.concatenate([first + np.arange(size) for first, size in zip(firsts, [*sizes, 1], strict=True)])
    own: np.ndarray = places[matrix.rows(np.pad(features, (0, -len(features) % GROUP), constant_values=-1)).places]
    return own


def _is_run(columns: np.ndarray) -> bool:
    """Tell whether the columns follow one another, with no padding."""
    return len(columns) > 0 and columns[0] >= 0 and bool((np.diff(columns) == 1).all())


def _sorted_by_group(matrix: Matrix, columns: np.ndarray) -> tuple[Matrix, np.ndarray]:
    """Bring each group's columns together. Return that matrix, and the place among `columns` of each place's input.

    A sliced matrix cannot have this, since a rank has only its own slices of the inputs.
    """
    assert matrix.group_ids is not None
    by_group = np.argsort(matrix.group_ids, kind="stable")
    is_real = columns >= 0
    places = np.zeros(len(by_group), np.int32)
    places[columns[is_real]] = np.flatnonzero(is_real)
    order = np.arange(len(columns), dtype=np.int32)
    order[is_real] = places[by_group[columns[is_real]]]
    return replace(matrix, values=np.take(matrix.values, by_group, axis=1), group_ids=None), order


def _with_columns(matrix: Matrix, columns: np.ndarray) -> Matrix:
    """Most kernels take one scale for a whole strip. A matrix whose groups do not suit its kernel is widened."""
    depth = matrix.values.shape[1]
    in_order = (columns[:depth] == np.arange(depth)).all()
    if matrix.group_ids is not None:
        matrix = replace(matrix, group_ids=take(matrix.group_ids, columns))
    elif matrix.feature_scales is not None:
        matrix = _with_scales_of_halves(matrix, columns)
    elif matrix.scales is not None and matrix.scales.shape[1] == 1:
        matrix = replace(matrix, group_size=len(columns))
    elif matrix.scales is not None and (matrix.group_size % STRIP or not in_order):
        matrix = matrix.widened()
    if in_order:
        return replace(matrix, values=padded(matrix.values, len(matrix.values), len(columns)))
    return replace(matrix, values=np.ascontiguousarray(take(matrix.values.T, columns).T))


def _with_scales_of_halves(matrix: Matrix, columns: np.ndarray) -> Matrix:
    """Give NVFP4 a scale for each half of a strip, or widen it if such a half has columns of two groups."""
    assert matrix.scales is not None
    groups = columns.reshape(-1, HALF) // matrix.group_size  # padding stays -1
    of_halves = groups.max(axis=1)
    if ((groups != of_halves[:, None]) & (groups >= 0)).any():
        return matrix.widened()
    return replace(matrix, scales=np.take(matrix.scales, of_halves, axis=1), group_size=HALF)


def _groups_of_runs(matrix: Matrix, edges: list[int]) -> np.ndarray:
    """Return the group of each run. If the columns are shuffled, any strip may need any group."""
    assert matrix.scales is not None
    if matrix.group_ids is not None:
        return np.arange(matrix.scales.shape[1])
    groups: np.ndarray = _run_edges(matrix, edges)[:-1] * STRIP // matrix.group_size
    return groups


def _run_edges(matrix: Matrix, edges: list[int]) -> np.ndarray:
    """Return the edges of the runs of strips that share a scale and a slice.

    With groups of 4 strips, the slices between 6, 9 and 12 have the runs between 6, 8, 9 and 12.
    """
    if matrix.group_ids is not None:
        return np.array(edges)
    per_group = matrix.group_size // STRIP
    return np.union1d(edges, np.arange(round_up(edges[0], per_group), edges[-1], per_group))


def _groups(form: formats.Format, matrix: Matrix, edges: list[int]) -> np.ndarray:
    """Return bytes [groups, size]. A group has its slices' weights, then its scales and zeros as [runs, features]."""
    parts = [form.pack_slice(matrix, slice(first * STRIP, stop * STRIP)) for first, stop in pairwise(edges)]
    for array in (matrix.scales, matrix.zeros):
        if array is not None and not form.scale_bytes:  # else the format has packed them
            by_run = array[:, _groups_of_runs(matrix, edges)]
            tail = np.ascontiguousarray(by_run.reshape(-1, GROUP, by_run.shape[1]).swapaxes(1, 2))
            parts.append(tail.reshape(len(tail), -1).view(np.uint8))
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


def _scales(
    memory: np.ndarray,
    packed: Packed,
    group_ids: np.ndarray,
    *,
    dtype: str,
    num_scales: int,
    has_zeros: bool,
    zero: float,
    runs: list[int],
) -> Scales | StripScales:
    form = quantized.FORMATS[packed.data.dtype.name]
    weight_bytes = runs[-1] * form.strip_bytes
    scales = memory[weight_bytes:]
    if dtype != "uint8":
        scales = seen_by_kernels(scales.view(numpy_dtype(dtype)))
    zeros = memory[weight_bytes + GROUP * scales.itemsize * num_scales :]
    if not form.factors:
        of_strips = group_ids.reshape(-1, STRIP) if len(group_ids) else np.repeat(np.arange(num_scales), np.diff(runs))
        return StripScales(scales, zeros if has_zeros else None, of_strips)
    return Scales(
        scales=scales,
        zeros=zeros if has_zeros else memory[:0],
        zero=zero,
        edges=np.array(runs),
        first_runs=np.searchsorted(runs, packed.edges),
        factors=np.array(form.factors, np.float32),
    )
