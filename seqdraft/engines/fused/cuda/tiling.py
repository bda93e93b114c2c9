"""Which kernel and tile a linear layer runs on. No choice made here changes any bit of the result."""

from typing import NamedTuple

from seqdraft.engines.fused.cuda.layout import TILE_INPUTS, ceil_div

SLICES = 8  # the split-K factor, which must match linear.cuh
MOST_SHARED = 99 << 10  # bytes. Every card from Ampere on lets a thread block opt in to this much shared memory
# Up to this many tokens and thread blocks, fusing the norm into the GEMM is faster than a separate norm kernel.
FUSED_NORM_TOKENS, FUSED_NORM_BLOCKS = 16, 512
TILED_TOKENS = 64  # from this many tokens, a decoder's GEMMs run on `tiled_linear`


class GemmShape(NamedTuple):
    tokens: int  # M
    columns: int  # N
    inputs: int  # K


class Tile(NamedTuple):
    """An instance of the kernel `linear`, or with `stages`, of `tiled_linear`."""

    columns: int
    tokens: int
    warps: int = SLICES
    stages: int = 0  # of the pipeline in shared memory
    sliced: bool = True  # the sums follow the split-K order of `linear`
    normed: bool = False  # the preceding norm is fused into the GEMM

    @property
    def kernel(self) -> str:
        if self.stages:
            return f"tiled_linear<{self.columns},{self.tokens},{self.warps},{self.stages},{str(self.sliced).lower()}>"
        return f"linear<{self.columns},{self.tokens},{str(self.normed).lower()}>"

    def blocks(self, gemm: GemmShape) -> int:
        return ceil_div(gemm.tokens, self.tokens) * ceil_div(gemm.columns, self.columns)

    def tokens_first(self, gemm: GemmShape) -> bool:
        """Blocks that run together should share the larger operand, so that only the smaller must stay in L2."""
        return not self.stages or gemm.tokens <= gemm.columns

    def grid(self, gemm: GemmShape) -> tuple[int, int]:
        tokens, columns = ceil_div(gemm.tokens, self.tokens), ceil_div(gemm.columns, self.columns)
        return (tokens, columns) if self.tokens_first(gemm) else (columns, tokens)

    def shared_bytes(self, inputs: int) -> int:
        sums = 4 * self.tokens * (self.columns + 4)
        if self.stages:
            return 4 * self.tokens + max(sums, 2 * self.stages * (self.columns + self.tokens) * TILE_INPUTS)
        if not self.normed:
            return SLICES * sums
        return 2 * self.tokens * (ceil_div(inputs, TILE_INPUTS) * TILE_INPUTS + 32) + max(SLICES * sums, 8 * inputs)


# Each list has the largest tile first.
ENCODER_TILES = Tile(128, 128, 4, 3, False), Tile(64, 64, 4, 4, False), Tile(32, 32, 4, 8, False)
MANY_TOKEN_TILES = Tile(128, 128, 8, 3), Tile(64, 64, 4, 4)
FEW_TOKEN_TILES = Tile(32, 32), Tile(32, 16), Tile(16, 16), Tile(32, 8), Tile(16, 8)
NORMED_TILES = Tile(32, 8, normed=True), Tile(16, 8, normed=True)
DECODER_TILES = MANY_TOKEN_TILES + FEW_TOKEN_TILES + NORMED_TILES


class Tiling(NamedTuple):
    """The choice of tiles for one card."""

    multiprocessors: int
    forced: Tile | None = None  # set by the probe, and then used for every GEMM that the tile supports

    def fills_card(self, blocks: int) -> bool:
        return blocks >= 0.9 * self.multiprocessors

    def normed(self, gemm: GemmShape) -> Tile | None:
        """A decoder's tile that fuses the preceding norm into the GEMM, or None if fusing is slower or impossible."""
        tile = self.forced or self._largest_that_fills(NORMED_TILES, gemm)
        pays = gemm.tokens <= FUSED_NORM_TOKENS and tile.blocks(gemm) <= FUSED_NORM_BLOCKS
        return tile if tile.normed and (pays or self.forced) and tile.shared_bytes(gemm.inputs) <= MOST_SHARED else None

    def plain(self, gemm: GemmShape, *, encoder: bool) -> Tile:
        if self.forced and not self.forced.normed:
            return self.forced
        if gemm.tokens < TILED_TOKENS:
            return ENCODER_TILES[-1] if encoder else self._largest_that_fills(FEW_TOKEN_TILES, gemm)
        return self._largest_that_fills(ENCODER_TILES[:-1] if encoder else MANY_TOKEN_TILES, gemm)

    def _largest_that_fills(self, tiles: tuple[Tile, ...], gemm: GemmShape) -> Tile:
        """The first tile that is over half full, and that gives nearly every multiprocessor a block."""
        for tile in tiles:
            if (tile.tokens == 8 or 2 * gemm.tokens > tile.tokens) and self.fills_card(tile.blocks(gemm)):
                return tile
        return tiles[-1]
