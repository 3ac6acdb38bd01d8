#version 460
// Attention for one or a few queries, over one slice of the keys.
//
// Work     A workgroup serves up to 8 query heads of a KV head, so it reads K and V only once.
//          Each team takes its own keys, and its lanes divide the channels into slots of TILE
//          vec4s. `base` is TILE = 1, `tile2` is TILE = 2, and `non_gqa` is BLOCK_Q = 1.
// Shared   Each team's output for ROUND rows at a time, and its peaks and sums.
// Assumes  No particular subgroup size. Teams past the last key stay alive for the barriers.
#define SCRATCH_ACCESS coherent
#include "include/attention.glsl"
#include "include/work.glsl"
#include "include/join.glsl"

layout(constant_id = 32) const uint TILE = 1;

const uint KEYS = BLOCK_KV / TEAMS, SLOT = 4 * TILE;
const uint K_SLOTS = MAX(CEIL(HEAD_DIM, TEAM * SLOT), 1);
const uint V_SLOTS = MAX(CEIL(VALUE_DIM, TEAM * SLOT), 1);

Row rows[BLOCK_Q];
vec4 queries[BLOCK_Q][K_SLOTS * TILE], outputs[BLOCK_Q][V_SLOTS * TILE];
float peaks[BLOCK_Q], sums[BLOCK_Q];
Packed k[KEYS][K_SLOTS], v[KEYS][V_SLOTS];
float k_scales[KEYS], v_scales[KEYS];

// The first channel of this lane's vec4 number `i`.
uint channel_of(uint i) { return (i / TILE * TEAM + lane()) * SLOT + i % TILE * 4; }

void open_rows() {
  UNROLL(r, BLOCK_Q) {
    rows[r] = work_row(r);
    peaks[r] = NO_PEAK;
    sums[r] = 0.0;
    UNROLL(i, V_SLOTS * TILE) outputs[r][i] = vec4(0);
    UNROLL(slot, K_SLOTS) {
      Packed data = fetch_query(rows[r], channel_of(slot * TILE), SLOT);
      UNROLL(t, TILE) {
        uint i = slot * TILE + t;
        queries[r][i] = query_values(data, t, rows[r], channel_of(i)) * product_scale();
      }
    }
  }
}

#define KEY(u) (block + int((u) * TEAMS + team()))
#define SCORE(r, u) scores[r][(u) / 4][(u) % 4]

void request_keys(int block) {
  UNROLL(u, KEYS) k_scales[u] = token_scale(K, work.lead, KEY(u));
  UNROLL(u, KEYS)
    UNROLL(s, K_SLOTS) k[u][s] = fetch_kv(K, work.lead, KEY(u), channel_of(s * TILE), SLOT);
}

void request_values(int block) {
  UNROLL(u, KEYS) v_scales[u] = token_scale(V, work.lead, KEY(u));
  UNROLL(u, KEYS)
    UNROLL(s, V_SLOTS) v[u][s] = fetch_kv(V, work.lead, KEY(u), channel_of(s * TILE), SLOT);
}

// Takes in the block that was requested, and requests the next as soon as its registers are free.
void attend(int block, int next) {
  vec4 scores[BLOCK_Q][KEYS / 4];
  UNROLL(r, BLOCK_Q) UNROLL(quad, KEYS / 4) scores[r][quad] = vec4(0);
  UNROLL(u, KEYS) UNROLL(i, K_SLOTS * TILE) {
    vec4 key = kv_values(K, k[u][i / TILE], i % TILE, work.lead, KEY(u), channel_of(i));
    UNROLL(r, BLOCK_Q) SCORE(r, u) = add_dot(SCORE(r, u), queries[r][i], key);
  }
  UNROLL(r, BLOCK_Q) UNROLL(u, KEYS) SCORE(r, u) *= k_scales[u];
  if (next < work.end) request_keys(next);
  UNROLL(r, BLOCK_Q) UNROLL(quad, KEYS / 4) scores[r][quad] = team_sum(scores[r][quad]);
  UNROLL(r, BLOCK_Q) UNROLL(u, KEYS) SCORE(r, u) = score_of(SCORE(r, u), rows[r], KEY(u));
  if (needs_mask(block))
    UNROLL(r, BLOCK_Q)
      UNROLL(u, KEYS) SCORE(r, u) = masked(SCORE(r, u), rows[r], KEY(u));
  if (needs_bounds(block))
    UNROLL(r, BLOCK_Q)
      UNROLL(u, KEYS) SCORE(r, u) = bounded(SCORE(r, u), rows[r], KEY(u));

  UNROLL(r, BLOCK_Q) {
    float top = NO_PEAK;
    UNROLL(quad, KEYS / 4) top = max(top, largest_of(scores[r][quad]));
    float decay = raise_peak(peaks[r], top);
    UNROLL(u, KEYS) SCORE(r, u) = weight_of(SCORE(r, u), peaks[r]);
    sums[r] *= decay;
    UNROLL(quad, KEYS / 4) sums[r] += sum_of(scores[r][quad]);
    UNROLL(u, KEYS) SCORE(r, u) *= v_scales[u];
    UNROLL(i, V_SLOTS * TILE) outputs[r][i] *= decay;
  }
  UNROLL(u, KEYS) UNROLL(i, V_SLOTS * TILE) {
    vec4 value = kv_values(V, v[u][i / TILE], i % TILE, work.lead, KEY(u), channel_of(i));
    UNROLL(r, BLOCK_Q) outputs[r][i] += SCORE(r, u) * value;
  }
  if (next < work.end) request_values(next);
}

// One row at a time, since a loop over a round's rows makes NVIDIA's compiler spill.
void share_rows(uint r) {
  if (lane() == 0) team_totals[r % ROUND][team()] = vec2(peaks[r], sums[r]);
  UNROLL(i, V_SLOTS * TILE) if (channel_of(i) < 4 * QUADS) {
    team_outputs[r % ROUND][team()][channel_of(i) / 4] = outputs[r][i];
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
  while (block < work.end) {
    int next = next_visible(block + int(BLOCK_KV));
    attend(block, next);
    block = next;
  }
  finish_teams(1);
}
