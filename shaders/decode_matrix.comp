#version 460
// Attention for one or a few queries on cooperative matrices, over one slice of the keys.
//
// Work     A workgroup serves up to M rows of a KV head. Each subgroup is a team with keys of its
//          own, so K and V are read once, and go from memory straight into the matrices.
// Order    A lane loads runs of adjacent channels, but holds scattered entries of a matrix. So
//          the channels are shuffled: in K's products, where q is shuffled alike, and in V's,
//          where column n of tile i is channel i of run n.
// Shared   q in 16 bits, and what join.glsl needs.
// Assumes  Full subgroups of SUBGROUP lanes, with the layout that probe.comp found.
#define SCRATCH_ACCESS coherent
#include "include/fragments.glsl"
#include "include/attention.glsl"
#include "include/work.glsl"
#include "include/layout.glsl"
#include "include/narrow.glsl"
#include "include/bytes.glsl"
#include "include/join.glsl"

const uint K_RUN = 8, K_RUNS = MAX(CEIL(HEAD_DIM, DEPTH_LANES * K_RUN), 1);  // in a lane, per key
const uint V_RUN = BLOCK_V / N % 8 == 0 ? 8 : 4, V_RUNS = BLOCK_V / N / V_RUN;

const uint BANDS = 1, KEYS = BLOCK_KV / TEAMS;
const uint Q_CHUNKS = K_RUNS * DEPTH_LANES, V_TILES = BLOCK_V / N;
#include "include/bands.glsl"

const uint Q_PITCH = 8 * (Q_CHUNKS | 1);
shared narrow_t queries[M * Q_PITCH];

Packed k[KEY_TILES][COLUMN_SLOTS][K_RUNS], v[KEYS / DEPTH][DEPTH_SLOTS][V_RUNS][COLUMN_SLOTS];

uint band_start(uint band) { return 0; }
int team_start(int block) { return block + int(team() * KEYS); }

// In K's tiles a column is a key and a depth is a channel. In V's it is the other way round.
#define K_KEY(n, c) (team_start(block) + int((n) * N + right_column(lane(), c)))
#define V_KEY(j, i) (team_start(block) + int((j) * DEPTH + right_depth(lane(), i)))
#define K_CHANNEL(run) (((run) * DEPTH_LANES + lane() % DEPTH_LANES) * K_RUN)
#define V_CHANNEL(run, column) (((run) * N + (column)) * V_RUN)

// Bytes are widened two at a time, and those must lie two apart.
uint k_order(uint i) { return WIDENS_BYTES(K) ? i / 4 * 4 + i % 2 * 2 + i / 2 % 2 : i; }

void open_rows() {
  UNROLL(s, ROW_SLOTS) {
    uvec4 chunks[Q_TURNS];
    open_row(0, s, chunks);
    UNROLL(turn, Q_TURNS) if (turn % TEAMS == team() && turn_in_row(turn) < Q_CHUNKS) UNROLL(i, 8) {
      uint chunk = turn_in_row(turn), depth = right_depth(chunk, chunk / DEPTH_LANES * 8 + i);
      vec4 values = unpack(NARROW_TYPE, i < 4 ? chunks[turn] : chunks[turn].zwzw);
      queries[row_of_slot(s) * Q_PITCH + depth] = narrow_t(values[k_order(i) % 4]);
    }
  }
  barrier();
}

void request_keys(int block) {
  UNROLL(n, KEY_TILES) UNROLL(c, COLUMN_SLOTS) UNROLL(run, K_RUNS) {
    k[n][c][run] = fetch_kv(K, work.lead, K_KEY(n, c), K_CHANNEL(run), K_RUN);
  }
  request_scales(K, team_start(block));
}

void request_values(int block) {
  UNROLL(j, KEYS / DEPTH) UNROLL(i, DEPTH_SLOTS) UNROLL(run, V_RUNS) UNROLL(c, COLUMN_SLOTS) {
    uint channel = V_CHANNEL(run, right_column(lane(), c));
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
    coopMatLoad(query, queries, d * DEPTH, Q_PITCH, BY_ROWS);
    UNROLL(n, KEY_TILES) {
      Entry keys[RIGHT_ELEMENTS];
      UNROLL(e, RIGHT_ELEMENTS) {
        uint c = RIGHT_COLUMN_SLOT(e), i = d * DEPTH_SLOTS + RIGHT_DEPTH_SLOT(e), run = i / K_RUN;
        keys[e] = Entry(k[n][c][run], k_order(i % K_RUN), K_KEY(n, c), K_CHANNEL(run));
      }
      products[n] = coopMatMulAdd(query, tile_of(K, keys), products[n]);
    }
  }
  EACH_SCORE(n, e) scores[0][n][e] = products[n][e];
}

void multiply_values(int block) {
  decay_outputs();
  UNROLL(j, KEYS / DEPTH) UNROLL(d, V_TILES) {
    Entry values[RIGHT_ELEMENTS];
    UNROLL(e, RIGHT_ELEMENTS) {
      uint c = RIGHT_COLUMN_SLOT(e), i = RIGHT_DEPTH_SLOT(e), run = d / V_RUN;
      uint channel = V_CHANNEL(run, right_column(lane(), c));
      values[e] = Entry(v[j][i][run][c], d % V_RUN, V_KEY(j, i), channel);
    }
    add_values(j, d, tile_of(V, values));
  }
}

void share_rows(uint first_row) {
  UNROLL(s, ROW_SLOTS) if (IS_USED(s)) {
    uint r = row_of_slot(s) - first_row;
    if (r >= ROUND) continue;
    if (rank_in_row() == 0) team_totals[r][team()] = vec2(peaks[0][s], sums[0][s]);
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
    request_values(block);
  }
  open_rows();
  [[dont_unroll]] while (block < work.end) {
    int next = next_visible(block + int(BLOCK_KV));
    multiply_keys(block);
    score_products(block, team_start(block));
    if (next < work.end) request_keys(next);
    raise_peaks();
    weigh_scores();
    multiply_values(block);
    if (next < work.end) request_values(next);
    block = next;
  }
  UNROLL(s, ROW_SLOTS) sums[0][s] = row_sum(sums[0][s]);
  finish_teams();
}
