#version 460
// Flash attention on cooperative matrices, with K and V staged in shared memory.
//
// Work     A subgroup owns BANDS bands of M rows. While it multiplies by one of K and V, the
//          other is on its way from memory.
// Shared   A block of K and a block of V, in 16 bits. q and the output pass through the same
//          memory before and after the loop.
// Assumes  Full subgroups of SUBGROUP lanes, with the layout that probe.comp found.
#include "include/fragments.glsl"
#include "include/attention.glsl"
#include "include/work.glsl"
#include "include/layout.glsl"
#include "include/narrow.glsl"

// Tiles of q that stay in shared memory, to spare registers.
layout(constant_id = 39) const uint PARKED_TILES = 0;

const uint SUBGROUPS = WORKGROUP / SUBGROUP, BANDS = BLOCK_Q / SUBGROUPS / M;
const uint Q_TILES = MAX(CEIL(HEAD_DIM, DEPTH), 1), HELD_TILES = Q_TILES - PARKED_TILES;
const uint KEYS = BLOCK_KV, Q_CHUNKS = Q_TILES * DEPTH / 8, V_TILES = BLOCK_V / N;
#include "include/bands.glsl"

// A line of K's tile is a key, or a channel if that is how K lies in memory.
const bool K_RUNS_DOWN = IS_TRANSPOSED(K) != K_IN_COLUMNS, V_RUNS_DOWN = IS_TRANSPOSED(V);
const uint K_LINES = K_IN_COLUMNS ? 8 * Q_CHUNKS : KEYS;

// Shared memory is counted in chunks of 8 elements. Odd pitches avoid bank conflicts.
const uint K_CHUNKS = K_IN_COLUMNS ? KEYS / 8 : Q_CHUNKS, V_CHUNKS = BLOCK_V / 8;
const uint HELD_CHUNKS = HELD_TILES * DEPTH / 8;
const uint K_PITCH = K_CHUNKS | 1, V_PITCH = V_CHUNKS | 1;
const uint OUT_TILES = 2, OUT_PITCH = OUT_TILES * N / 4 + 1;
const uint DESK_CHUNKS = 16, HELD_PITCH = MIN(HELD_CHUNKS, DESK_CHUNKS) | 1;
const uint PARKED_PITCH = PARKED_TILES == 0 ? 0 : Q_CHUNKS - HELD_CHUNKS | 1;
const uint K_AT = BLOCK_Q * PARKED_PITCH, V_AT = K_AT + K_LINES * K_PITCH;
const uint DESK = M * MAX(HELD_PITCH, OUT_PITCH);  // a subgroup's own space, outside the loop
shared uvec4 tile[MAX(V_AT + BLOCK_KV * V_PITCH, K_AT + SUBGROUPS * DESK)];

#define CHUNKS(array) ((array) == K ? K_CHUNKS : V_CHUNKS)
#define LINES(array) ((array) == K ? K_LINES : KEYS)
#define RUNS_DOWN(array) ((array) == K ? K_RUNS_DOWN : V_RUNS_DOWN)
#define TURNS(array) TILE_TURNS(RUNS_DOWN(array), LINES(array), CHUNKS(array))

Left queries[BANDS][MAX(HELD_TILES, 1)];
uvec4 in_flight[MAX(TURNS(K), TURNS(V))];

uint band_start(uint band) { return (gl_SubgroupID * BANDS + band) * M; }
uint key_order(uint column) { return column; }
uint parked(uint band) { return band_start(band) * PARKED_PITCH; }
uint desk() { return K_AT + gl_SubgroupID * DESK; }

// Puts one round's chunks of a row of q on the desk, or where they stay parked.
void stage_row(uint b, uint s, uint round) {
  uvec4 chunks[Q_TURNS];
  open_row(b, s, 0, chunks);
  UNROLL(turn, Q_TURNS) if (turn * ROW_LANES / DESK_CHUNKS == round) {
    uint chunk = turn_in_row(turn), line = row_of_slot(s);
    uint at = chunk < HELD_CHUNKS ? desk() + line * HELD_PITCH + chunk - round * DESK_CHUNKS
                                  : parked(b) + line * PARKED_PITCH + chunk - HELD_CHUNKS;
    if (chunk < Q_CHUNKS) tile[at] = chunks[turn];
  }
}

void open_rows() {
  UNROLL(b, BANDS) UNROLL(round, CEIL(Q_CHUNKS, DESK_CHUNKS)) {
    UNROLL(s, ROW_SLOTS) stage_row(b, s, round);
    subgroupBarrier();
    UNROLL(d, HELD_TILES) if (d * DEPTH / 8 / DESK_CHUNKS == round) {
      coopMatLoad(queries[b][d], tile, desk() + d * DEPTH / 8 % DESK_CHUNKS, HELD_PITCH, BY_ROWS);
    }
    subgroupBarrier();
  }
}

uint first_channel(uint array) {
  return array == V && BLOCK_V < VALUE_DIM ? work.first_channel : 0;
}

void request(uint array, int block) {
  UNROLL(turn, TURNS(array)) {
    uint line, chunk;
    if (!tile_item(RUNS_DOWN(array), LINES(array), CHUNKS(array), turn, line, chunk)) continue;
    uint channel = first_channel(array) + 8 * chunk;
    in_flight[turn] = array == K && K_IN_COLUMNS
                          ? fetch_keys(work.lead, block + int(8 * chunk), line, 8)
                          : fetch_kv(array, work.lead, block + int(line), channel, 8).low;
  }
}

void receive(uint array, int block) {
  UNROLL(turn, TURNS(array)) {
    uint line, chunk;
    if (!tile_item(RUNS_DOWN(array), LINES(array), CHUNKS(array), turn, line, chunk)) continue;
    uvec4 words = in_flight[turn];
    if (TYPE(array) != NARROW_TYPE) {
      Packed data = Packed(words, uvec4(0));
      int key = block + int(line);
      uint channel = first_channel(array) + 8 * chunk;
      words = narrowed(NARROW_TYPE, kv_values(array, data, 0, work.lead, key, channel),
                       kv_values(array, data, 1, work.lead, key, channel + 4));
    }
    tile[(array == K ? K_AT + line * K_PITCH : V_AT + line * V_PITCH) + chunk] = words;
  }
}

Left query_tile(uint b, uint d) {
  if (d < HELD_TILES) return queries[b][d];
  Left query;
  coopMatLoad(query, tile, parked(b) + (d - HELD_TILES) * DEPTH / 8, PARKED_PITCH, BY_ROWS);
  return query;
}

Right key_tile(uint n, uint d) {
  Right keys;
  if (K_IN_COLUMNS)
    coopMatLoad(keys, tile, K_AT + d * DEPTH * K_PITCH + n * N / 8, K_PITCH, BY_ROWS);
  else
    coopMatLoad(keys, tile, K_AT + n * N * K_PITCH + d * DEPTH / 8, K_PITCH, BY_COLUMNS);
  return keys;
}

void multiply_keys() {
  UNROLL(n, KEY_TILES) {
    Product products[BANDS];
    UNROLL(b, BANDS) products[b] = Product(0);
    UNROLL(d, Q_TILES) {
      Right keys = key_tile(n, d);
      UNROLL(b, BANDS) products[b] = coopMatMulAdd(query_tile(b, d), keys, products[b]);
    }
    UNROLL(b, BANDS)
      UNROLL(e, PRODUCT_ELEMENTS) scores[b][n][e] = scaled_product(b, e, products[b][e]);
  }
}

void multiply_values() {
  decay_outputs();
  UNROLL(j, KEYS / DEPTH) UNROLL(d, V_TILES) {
    Right values;
    coopMatLoad(values, tile, V_AT + j * DEPTH * V_PITCH + d * N / 8, V_PITCH, BY_ROWS);
    add_values(j, d, values);
  }
}

// Passes up to OUT_TILES tiles of the output over the desk, so that each lane gets whole quads.
void finish_tiles(uint b, uint first_tile, float factors[ROW_SLOTS]) {
  const uint TURNS = CEIL(OUT_TILES * N / 4, ROW_LANES);
  uint tiles = min(OUT_TILES, V_TILES - first_tile);
  subgroupBarrier();
  UNROLL(d, OUT_TILES) if (d < tiles) {
    coopMatStore(output_tile(b, first_tile + d), tile, desk() + d * N / 4, OUT_PITCH, BY_ROWS);
  }
  subgroupBarrier();
  UNROLL(s, ROW_SLOTS) {
    vec4 quads[TURNS];
    UNROLL(turn, TURNS) {
      uint quad = min(turn_in_row(turn), OUT_TILES * N / 4);
      quads[turn] = uintBitsToFloat(tile[desk() + row_of_slot(s) * OUT_PITCH + quad]) * factors[s];
    }
    UNROLL(turn, TURNS) if (turn_in_row(turn) < tiles * N / 4) {
      uint channel = first_channel(V) + first_tile * N + 4 * turn_in_row(turn);
      finish_channels(rows[b][s], work.slice, channel, quads[turn]);
    }
  }
}

void finish_rows() {
  UNROLL(b, BANDS) {
    float factors[ROW_SLOTS];
    UNROLL(s, ROW_SLOTS) {
      rows[b][s] = slot_row(b, s);
      bool leads = rank_in_row() == 0 && work.first_channel == 0;
      factors[s] = finish_row(rows[b][s], work.slice, peaks[b][s], row_sum(sums[b][s]), leads) *
                   output_units[b][s];
    }
    UNROLL(round, CEIL(V_TILES, OUT_TILES)) finish_tiles(b, round * OUT_TILES, factors);
  }
}

void main() {
  if (!claim_work()) return;
  int block = next_visible(work.begin);
  if (block < work.end) request(K, block);
  open_rows();
  barrier();

  [[dont_unroll]] while (block < work.end) {
    int next = next_visible(block + int(BLOCK_KV));
    receive(K, block);
    request(V, block);
    barrier();
    multiply_keys();
    receive(V, block);
    request(K, next < work.end ? next : block);
    request_scales(K, block);
    score_products(block, block);
    request_scales(V, block);
    raise_peaks();
    barrier();  // here and no later, so that the exponentials overlap with the products
    weigh_scores();
    multiply_values();
    block = next;
  }

  barrier();
  finish_rows();
}
