#version 460
// Attention for many tiny heads, where a tile would be mostly padding.
//
// Work     A team serves one KV head, and each of its lanes BLOCK_Q rows. All BLOCK_KV keys are
//          scored at once, so there are no reductions and nothing is rescaled.
// Shared   Each team's K in f32, and then its V in the same memory, which bounds how many heads
//          a core can hold.
// Assumes  Teams past the last head repeat it, and store nothing.
#include "include/attention.glsl"
#include "include/team.glsl"

const uint K_QUADS = MAX(CEIL(HEAD_DIM, 4), 1), V_QUADS = MAX(CEIL(VALUE_DIM, 4), 1);

#define QUADS(array) ((array) == K ? K_QUADS : V_QUADS)
#define CHUNKS(array) CEIL(QUADS(array), 2)
#define TURNS(array) CEIL(BLOCK_KV * CHUNKS(array), TEAM)
#define EACH_SCORE(r, j) UNROLL(r, BLOCK_Q) UNROLL(j, BLOCK_KV)

// The odd size keeps the teams in different banks.
shared vec4 tile[TEAMS][BLOCK_KV * MAX(K_QUADS, V_QUADS) | 1];

Row rows[BLOCK_Q];
Packed queries[BLOCK_Q][CHUNKS(K)], in_flight[3][MAX(TURNS(K), TURNS(V))];
float scores[BLOCK_Q][BLOCK_KV];

void request(uint array) {
  UNROLL(turn, TURNS(array)) {
    uint i = turn * TEAM + lane();
    in_flight[array][turn] =
        fetch_kv(array, rows[0], int(i / CHUNKS(array)), i % CHUNKS(array) * 8, 8);
  }
}

void receive(uint array) {
  UNROLL(turn, TURNS(array)) UNROLL(h, 2) {
    uint i = turn * TEAM + lane(), key = i / CHUNKS(array), quad = i % CHUNKS(array) * 2 + h;
    if (key >= BLOCK_KV || quad >= QUADS(array)) continue;
    tile[team()][key * QUADS(array) + quad] =
        kv_values(array, in_flight[array][turn], h, rows[0], int(key), 4 * quad);
  }
}

void score_keys() {
  EACH_SCORE(r, j) scores[r][j] = 0.0;
  UNROLL(i, K_QUADS) {
    vec4 query[BLOCK_Q];
    UNROLL(r, BLOCK_Q)
      query[r] = query_values(queries[r][i / 2], i % 2, rows[r], 4 * i) * product_scale();
    UNROLL(j, BLOCK_KV) {
      vec4 key = tile[team()][j * K_QUADS + i];
      UNROLL(r, BLOCK_Q) scores[r][j] = add_dot(scores[r][j], query[r], key);
    }
  }
  EACH_SCORE(r, j) scores[r][j] = dequantized_score(scores[r][j], rows[r], int(j));
  if (HAS_MASK) EACH_SCORE(r, j) scores[r][j] = masked(scores[r][j], rows[r], int(j));
  if (rows[BLOCK_Q - 1].first > 0 || rows[0].end < int(BLOCK_KV))
    EACH_SCORE(r, j) scores[r][j] = bounded(scores[r][j], rows[r], int(j));
}

void finish_rows(bool has_keys) {
  float factors[BLOCK_Q];
  UNROLL(r, BLOCK_Q) {
    float peak = NO_PEAK, sum = 0.0;
    UNROLL(j, BLOCK_KV) peak = max(peak, scores[r][j]);
    UNROLL(j, BLOCK_KV) sum += scores[r][j] = weight_of(scores[r][j], peak);
    factors[r] = finish_row(rows[r], 0, peak, sum, true);
  }
  vec4 outputs[BLOCK_Q][V_QUADS];
  UNROLL(r, BLOCK_Q) UNROLL(i, V_QUADS) outputs[r][i] = vec4(0);
  if (has_keys) UNROLL(j, BLOCK_KV) UNROLL(i, V_QUADS) {
    vec4 value = tile[team()][j * V_QUADS + i];
    UNROLL(r, BLOCK_Q) outputs[r][i] += scores[r][j] * token_scale(V, rows[0], int(j)) * value;
  }
  UNROLL(r, BLOCK_Q)
    UNROLL(i, V_QUADS) finish_channels(rows[r], 0, 4 * i, outputs[r][i] * factors[r]);
}

void main() {
  uint item = workgroup_index() * TEAMS + team(), pair = min(item, job.items - 1);
  uint first_row = (take_digit(pair, job.row_blocks) * TEAM + lane()) * BLOCK_Q;
  UNROLL(r, BLOCK_Q) {
    rows[r] = row_at(pair, first_row + r);
    UNROLL(chunk, CHUNKS(K)) queries[r][chunk] = fetch_query(rows[r], 8 * chunk, 8);
  }
  bool has_keys = rows[0].last_valid >= 0;
  if (has_keys) {
    request(K);
    request(V);
    receive(K);
  }
  barrier();
  if (has_keys) score_keys();
  else EACH_SCORE(r, j) scores[r][j] = MINUS_INFINITY;
  barrier();
  if (has_keys) receive(V);
  barrier();
  if (item < job.items) finish_rows(has_keys);
}
