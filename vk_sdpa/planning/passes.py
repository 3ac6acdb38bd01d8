"""The schedule of the split route: pack, multiply, weigh, multiply, over bounded chunks."""

from __future__ import annotations

from typing import NamedTuple

from vk_sdpa.planning.job import BINDING_OF, Kernel
from vk_sdpa.planning.numbers import power_of_two, round_up
from vk_sdpa.planning.partials import scratch_view
from vk_sdpa.planning.plan import SCRATCH_BUFFER, Binding
from vk_sdpa.planning.schedule import Job, Schedule
from vk_sdpa.planning.space import BATCH, HEAD, KEY, MEMBER, QUERY, Region, row_count
from vk_sdpa.planning.view import DTYPES, F32, VECTOR_BYTES, DType, Shape

# With the 64 MiB for partial results, scratch stays under 256 MiB.
MAX_PACKED_BYTES, MAX_CHUNK_BYTES = 64 << 20, 120 << 20
WORKGROUP = 128
STATISTICS = 3  # per row, as in split.glsl
MASK_CONSTANTS = "HAS_MASK", "MASK_TYPE", "MASK_ACCESS"
PACKS = {"q": 0, "k": 1, "v": 2}  # numbered as in load.glsl

Bindings = dict[int, Binding]


class Packed(NamedTuple):
    """An array that one pass hands to another: a matrix of whole tiles for each KV head."""

    name: str
    dtype: DType
    pairs: int
    lines: int
    width: int

    @property
    def nbytes(self) -> int:
        return self.pairs * self.lines * self.width * self.dtype.itemsize

    @property
    def view(self) -> tuple[int, ...]:
        """A Job's View of it, which counts vectors."""
        line = self.width * self.dtype.itemsize // VECTOR_BYTES
        return 0, 0, self.lines * line, 0, line, 1


class Passes(Schedule):
    _packed_for: tuple[range, ...] = ()  # the heads and keys whose K and V are packed

    def dispatch_all(self) -> None:
        self._fit(("k", "v"), MAX_PACKED_BYTES, (BATCH, HEAD, KEY))
        chunk = "q", "products", "weights"
        # Rows are padded to a block, so the keys must be few enough for one whole block.
        self._fit(chunk, MAX_CHUNK_BYTES, (KEY,), one_block=True)
        self._fit(chunk, MAX_CHUNK_BYTES, (BATCH, HEAD, QUERY, MEMBER))
        super().dispatch_all()

    def note_floats(self, sizes: Shape) -> int:
        return STATISTICS * row_count(sizes)

    def attend(self, region: Region, bindings: Bindings, job: Job, notes_at: int) -> None:
        sizes, barrier = tuple(map(len, region)), self.builder.barrier
        q, k, v, products, weights = self._arrays(sizes).values()
        job["notes"] = scratch_view(sizes, notes_at, STATISTICS)

        def wired(**roles: Packed) -> tuple[Bindings, Job]:
            """The region's bindings and job, with packed arrays in some of the roles."""
            slots = {BINDING_OF[role]: self._binding(array) for role, array in roles.items()}
            return bindings | slots, job | {role: array.view for role, array in roles.items()}

        # K and V stay packed while the chunks of queries pass.
        heads_and_keys = (*region[:MEMBER], region[KEY])
        to_pack = [q] if heads_and_keys == self._packed_for else [q, k, v]
        self._packed_for = heads_and_keys

        barrier()
        for array in to_pack:
            self._pack(array, *wired(result=array))
        barrier()
        self._multiply_keys(k.lines, *wired(q=q, k=k, result=products))
        barrier()
        self._weigh(sizes[KEY], *wired(q=products, result=weights))
        barrier()
        self._multiply_values(*wired(q=weights, k=v))

    def _pack(self, array: Packed, bindings: Bindings, job: Job) -> None:
        name = array.name.upper()
        kernel = self._kernel(
            "pack",
            (f"{name}_TYPE", f"{name}_ACCESS", "HEAD_DIM", "VALUE_DIM"),
            PACKS=PACKS[array.name],
            RESULT_TYPE=self._packed_type,
        )
        if array.name == "v":  # an invocation transposes eight keys of four channels
            lines, chunks = array.width // 8, array.lines // 4
        else:
            lines, chunks = array.lines, array.width // 8
        self.builder.dispatch_items(kernel, bindings, job, lines, chunks, elements=32)

    def _multiply_keys(self, keys: int, bindings: Bindings, job: Job) -> None:
        """Each slice is one tile of keys."""
        tile = self.tiling.constants | {"BLOCK_KV": self._columns}
        kernel = self._kernel(self.tiling.shader, ("HEAD_DIM", *MASK_CONSTANTS), **tile)
        job |= {"slices": keys // self._columns, "parts": 1}
        self.dispatch_blocks(kernel, bindings, job, section=1, channels=self.problem.head_dim)

    def _weigh(self, keys: int, bindings: Bindings, job: Job) -> None:
        team = min(max(power_of_two(keys // 64), 8), WORKGROUP)
        kernel = self._kernel(
            "weights",
            (*MASK_CONSTANTS, "HAS_SLOPES", "HAS_SOFTCAP", "EXACT_TANH", "NATURAL_UNITS"),
            TEAM=team,
            BLOCK_Q=self.block_q,
            BLOCK_KV=self.block_kv,
            RESULT_TYPE=self._packed_type,
        )
        self.builder.dispatch_items(
            kernel, bindings, job, lines=job["rows"], chunks=1, elements=4 * keys + 1, team=team
        )

    def _multiply_values(self, bindings: Bindings, job: Job) -> None:
        kernel = self._kernel(
            self.tiling.shader,
            (*MASK_CONSTANTS, "VALUE_DIM", "NATURAL_UNITS", "RESULT_TYPE", "RESULT_ACCESS"),
            WEIGHS_VALUES=True,
            **self.tiling.constants,
        )
        self.dispatch_blocks(kernel, bindings, job, section=1, channels=self.problem.value_dim)

    def _kernel(self, shader: str, needs: tuple[str, ...], **own: int) -> Kernel:
        """Takes only those of the call's constants that it `needs`, so calls share pipelines."""
        taken = {name: self.constants.get(name, 0) for name in ("HAS_LENGTHS", *needs)}
        return Kernel.of(shader, {"WORKGROUP": WORKGROUP} | taken | own)

    def _arrays(self, sizes: Shape) -> dict[str, Packed]:
        """Of a region, in the order that the passes write them."""
        dtype, pairs = DTYPES[self._packed_type], sizes[BATCH] * sizes[HEAD]
        rows = round_up(sizes[MEMBER] * sizes[QUERY], self.block_q)
        keys = round_up(max(sizes[KEY], 1), self._columns)
        depth = round_up(max(self.problem.head_dim, 1), self.block_kv)
        arrays = (
            Packed("q", dtype, pairs, rows, depth),
            Packed("k", dtype, pairs, keys, depth),
            Packed("v", dtype, pairs, self.parts * self._columns, keys),
            Packed("products", F32, pairs, rows, keys),
            Packed("weights", dtype, pairs, rows, keys),
        )
        return {array.name: array for array in arrays}

    def _fit(
        self, names: tuple[str, ...], budget: int, axes: tuple[int, ...], one_block: bool = False
    ) -> None:
        def nbytes(sizes: Shape) -> int:
            arrays = self._arrays((1, 1, 1, 1, sizes[KEY]) if one_block else sizes)
            return sum(arrays[name].nbytes for name in names)

        self.space.shrink(axes, nbytes, min(budget, self.builder.device.max_binding_bytes))

    def _binding(self, array: Packed) -> Binding:
        buffer = f"{array.name} packed {SCRATCH_BUFFER}"
        self.builder.grow(buffer, array.nbytes)
        return Binding(buffer, 0)

    @property
    def _columns(self) -> int:
        """Of a tile of either product."""
        return self.tiling.constants["BLOCK_V"]

    @property
    def _packed_type(self) -> int:
        return self.tiling.constants["Q_TYPE"]
