#version 460
// Attention for one or a few queries on cooperative matrices, over one slice of the keys.
//
// Work     A workgroup serves up to M rows of a KV head. Each team has keys of its own, and each
//          of its subgroups a share of the channels. So K and V are read once, and go from memory
//          straight into the matrices.
// Order    A lane loads runs of adjacent channels, but holds scattered entries of a matrix. So
//          the channels are shuffled: in K's products, where q is shuffled alike, and in V's,
//          where column n of tile i is channel i of run n. A transposed K comes in runs of
//          keys, so the keys are shuffled too.
// Shared   q in 16 bits, each share's part of the scores, and what join.glsl needs.
// Assumes  Full subgroups of SUBGROUP lanes, with the layout that probe.comp found.
#define SCRATCH_ACCESS coherent
#include "include/fragments.glsl"
#include "include/attention.glsl"
#include "include/work.glsl"
#include "include/layout.glsl"
#include "include/narrow.glsl"
#include "include/bytes.glsl"
#include "include/join.glsl"

const uint SHARES = MAX(TEAM / SUBGROUP, 1), BANDS = 1, KEYS = BLOCK_KV / TEAMS;

// Of one share. A lane loads so many runs of each key.
const uint K_RUN = 8, K_RUNS = MAX(CEIL(HEAD_DIM, SHARES * DEPTH_LANES * K_RUN), 1);
const uint Q_CHUNKS = K_RUNS * DEPTH_LANES, V_TILES = BLOCK_V / SHARES / N;
const uint V_RUN = V_TILES % 8 == 0 ? 8 : 4, V_RUNS = V_TILES / V_RUN;
#include "include/bands.glsl"

const uint Q_PITCH = 8 * (SHARES * Q_CHUNKS | 1);
shared struct {
  uvec4 alignment;  // which coopMatLoad needs, and an array of 16-bit values would lack
  narrow_t values[M * Q_PITCH];
} queries;
shared float score_parts[SHARES > 1 ? KEY_TILES : 1][PRODUCT_ELEMENTS][SHARES > 1 ? WORKGROUP : 1];

// A lane holds LANE_KEYS keys of each of its channels of K. In a transposed K they are one load.
const uint LANE_KEYS = KEY_TILES * COLUMN_SLOTS, KEY_LANES = N / COLUMN_SLOTS;
const bool KEYS_FILL_A_LOAD = LANE_KEYS == 2 || LANE_KEYS == 4 || LANE_KEYS == 8;
const bool K_BY_CHANNELS = K_IN_COLUMNS && KEYS_FILL_A_LOAD;
const uint K_LOADS = K_BY_CHANNELS ? K_RUN : LANE_KEYS;

Packed k[K_LOADS][K_RUNS], v[KEYS / DEPTH][DEPTH_SLOTS][V_RUNS][COLUMN_SLOTS];

uint share() { return lane() / SUBGROUP; }
uint seat() { return thread() % SUBGROUP; }  // in the subgroup
uint band_start(uint band) { return 0; }
uint query_start(uint row) { return row * Q_PITCH + share() * Q_CHUNKS * 8; }
int team_start(int block) { return block + int(team() * KEYS); }
uint key_order(uint i) { return K_BY_CHANNELS ? i % KEY_LANES * LANE_KEYS + i / KEY_LANES : i; }

// In K's tiles a column is a key and a depth is a channel. In V's it is the other way round.
#define K_KEY(i) (team_start(block) + int(key_order(right_column(seat(), i))))
#define V_KEY(j, i) (team_start(block) + int(key_order((j) * DEPTH + right_depth(seat(), i))))
#define K_CHANNEL(run) (((share() * K_RUNS + (run)) * DEPTH_LANES + seat() % DEPTH_LANES) * K_RUN)
#define V_CHANNEL(run, column) (((share() * V_RUNS + (run)) * N + (column)) * V_RUN)

// Bytes are widened two at a time, and those must lie two apart.
uint byte_order(uint i) { return WIDENS_BYTES(K) ? i / 4 * 4 + i % 2 * 2 + i / 2 % 2 : i; }

void open_rows() {
  UNROLL(s, ROW_SLOTS) {
    uvec4 chunks[Q_TURNS];
    open_row(0, s, share() * Q_CHUNKS, chunks);
    UNROLL(turn, Q_TURNS) if (turn % TEAMS == team() && turn_in_row(turn) < Q_CHUNKS) UNROLL(i, 8) {
      uint chunk = turn_in_row(turn), depth = right_depth(chunk, chunk / DEPTH_LANES * 8 + i);
      vec4 values = unpack(NARROW_TYPE, i < 4 ? chunks[turn] : chunks[turn].zwzw);
      queries.values[query_start(row_of_slot(s)) + depth] = narrow_t(values[byte_order(i) % 4]);
    }
  }
  barrier();
}

void request_keys(int block) {
  UNROLL(i, K_LOADS) UNROLL(run, K_RUNS) {
    uint channel = K_CHANNEL(run);
    if (K_BY_CHANNELS) k[i][run].low = fetch_keys(work.lead, K_KEY(0), channel + i, LANE_KEYS);
    else k[i][run] = fetch_kv(K, work.lead, K_KEY(i), channel, K_RUN);
  }
}

void request_values(int block) {
  UNROLL(j, KEYS / DEPTH) UNROLL(i, DEPTH_SLOTS) UNROLL(run, V_RUNS) UNROLL(c, COLUMN_SLOTS) {
    uint channel = V_CHANNEL(run, right_column(seat(), c));
    v[j][i][run][c] = fetch_kv(V, work.lead, V_KEY(j, i), channel, V_RUN);
  }
  request_scales(V, team_start(block));
}

// Element `i` of a run of K or V.
struct Entry {
  Packed run;
  uint i;
  int key;
  uint first_channel;
};

float value_of(uint array, Entry entry) {
  uint channel = entry.first_channel + entry.i / 4 * 4;
  return kv_values(array, entry.run, entry.i / 4, work.lead, entry.key, channel)[entry.i % 4];
}

Right tile_of(uint array, Entry entries[RIGHT_ELEMENTS]) {
  Right tile;
  UNROLL(pair, RIGHT_ELEMENTS / 2) {
    Entry a = entries[2 * pair], b = entries[2 * pair + 1];
    vec2 values = vec2(value_of(array, a), value_of(array, b));
    if (WIDENS_BYTES(array) && a.i % 2 == b.i % 2) {
      uint halves = side_by_side(a.run.low, a.i / 2, b.run.low, b.i / 2);
      values = vec2(widened_bytes(TYPE(array), halves >> a.i % 2 * 8));
    }
    UNROLL(e, 2) tile[2 * pair + e] = narrow_t(values[e]);
  }
  return tile;
}

void multiply_keys(int block) {
  Product products[KEY_TILES];
  UNROLL(n, KEY_TILES) products[n] = Product(0);
  UNROLL(d, Q_CHUNKS * 8 / DEPTH) {
    Left query;
    coopMatLoad(query, queries.values, query_start(0) + d * DEPTH, Q_PITCH, BY_ROWS);
    UNROLL(n, KEY_TILES) {
      Entry keys[RIGHT_ELEMENTS];
      UNROLL(e, RIGHT_ELEMENTS) {
        uint key = n * COLUMN_SLOTS + RIGHT_COLUMN_SLOT(e);
        uint i = d * DEPTH_SLOTS + RIGHT_DEPTH_SLOT(e), run = i / K_RUN;
        uint channel = byte_order(i % K_RUN), load = K_BY_CHANNELS ? channel : key;
        keys[e] = Entry(k[load][run], K_BY_CHANNELS ? key : channel, K_KEY(key), K_CHANNEL(run));
      }
      products[n] = coopMatMulAdd(query, tile_of(K, keys), products[n]);
    }
  }
  EACH_SCORE(n, e) scores[0][n][e] = scaled_product(0, e, products[n][e]);
}

// Every share adds the parts in the same order, so all of them get the same bits.
void add_up_shares() {
  barrier();
  EACH_SCORE(n, e) if (IS_USED(SLOT(e))) score_parts[n][e][thread()] = scores[0][n][e];
  barrier();
  EACH_SCORE(n, e) {
    scores[0][n][e] = 0.0;
    UNROLL(other, SHARES) if (IS_USED(SLOT(e))) {
      scores[0][n][e] += score_parts[n][e][team() * TEAM + other * SUBGROUP + seat()];
    }
  }
}

void multiply_values(int block) {
  decay_outputs();
  UNROLL(j, KEYS / DEPTH) UNROLL(d, V_TILES) {
    Entry values[RIGHT_ELEMENTS];
    UNROLL(e, RIGHT_ELEMENTS) {
      uint c = RIGHT_COLUMN_SLOT(e), i = RIGHT_DEPTH_SLOT(e), run = d / V_RUN;
      uint channel = V_CHANNEL(run, right_column(seat(), c));
      values[e] = Entry(v[j][i][run][c], d % V_RUN, V_KEY(j, i), channel);
    }
    add_values(j, d, tile_of(V, values));
  }
}

void share_rows(uint first_row) {
  UNROLL(s, ROW_SLOTS) if (IS_USED(s)) {
    uint r = row_of_slot(s) - first_row;
    if (r >= ROUND) continue;
    if (rank_in_row() + share() == 0) team_totals[r][team()] = vec2(peaks[0][s], sums[0][s]);
    UNROLL(e, PRODUCT_ELEMENTS) if (SLOT(e) == s) UNROLL(quad, V_TILES / 4) {
      uint d = 4 * quad, channel = V_CHANNEL(d / V_RUN, column_of_element(e)) + d % V_RUN;
      vec4 values;
      UNROLL(i, 4) values[i] = outputs[0][d + i][e] * output_units[0][s];
      if (channel < 4 * QUADS) team_outputs[r][team()][channel / 4] = values;
    }
  }
}

void main() {
  if (!claim_work()) return;
  int block = next_visible(work.begin);
  if (block < work.end) {
    request_keys(block);
    request_scales(K, team_start(block));
    request_values(block);
  }
  open_rows();
  [[dont_unroll]] while (block < work.end) {
    int next = next_visible(block + int(BLOCK_KV));
    multiply_keys(block);
    if (next < work.end) request_keys(next);
    if (SHARES > 1) add_up_shares();
    score_products(block, team_start(block));
    if (next < work.end) request_scales(K, team_start(next));
    raise_peaks();
    weigh_scores();
    multiply_values(block);
    if (next < work.end) request_values(next);
    block = next;
  }
  UNROLL(s, ROW_SLOTS) sums[0][s] = row_sum(sums[0][s]);
  finish_teams(ROUND);
}
