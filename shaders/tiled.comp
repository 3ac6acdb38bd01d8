#version 460
// Flash attention in plain f32 arithmetic, for any device.
//
// Work     A team shares a few rows. Its lanes divide the keys while they compute scores, and the
//          channels while they compute the output. Each vec4 of scores spans four rows.
// Shared   First q and K, BLOCK_D channels at a time; then, in the same memory, the weights and
//          V, V_KEYS keys at a time. So the budget does not depend on the head size.
// Assumes  No particular subgroup size.
#include "include/attention.glsl"
#include "include/work.glsl"
#include "include/team.glsl"

layout(constant_id = 36) const uint V_KEYS = 8;

// What one invocation holds: 4 * BANDS rows, by KEYS keys or by COLUMNS vec4s.
const uint BANDS = BLOCK_Q / TEAMS / 4, KEYS = BLOCK_KV / TEAM, COLUMNS = BLOCK_V / TEAM / 4;

// Unrolling pays on GPUs that are large enough for deep stages. Elsewhere it spills.
const uint QUADS_UNROLLED = BLOCK_D >= 32 ? BLOCK_D / 4 : 1,
           KEYS_UNROLLED = BLOCK_D >= 32 ? V_KEYS : 4;

// Odd pitches keep the lanes of a team in different banks.
const uint QK_PITCH = BLOCK_D / 4 + 1, WEIGHT_PITCH = BLOCK_Q / 4 + 1, V_PITCH = BLOCK_V / 4;
const uint K_AT = BLOCK_Q * QK_PITCH, V_AT = BLOCK_KV * WEIGHT_PITCH;
shared vec4 tile[MAX(K_AT + BLOCK_KV * QK_PITCH, V_AT + V_KEYS * V_PITCH)];

vec4 scores[BANDS][KEYS], outputs[BANDS * 4][COLUMNS];
vec4 peaks[BANDS], sums[BANDS], decays[BANDS];

uint band_index(uint band) { return band * TEAMS + team(); }
uint row_index(uint r) { return band_index(r / 4) * 4 + r % 4; }

// Each tile is requested while the one before it is multiplied. q's lines are rows, not keys.
#define LINES(array) ((array) == Q ? BLOCK_Q : (array) == K ? BLOCK_KV : V_KEYS)
#define CHUNKS(array) ((array) == V ? BLOCK_V / 8 : BLOCK_D / 8)
#define TURNS(array) TILE_TURNS(IS_TRANSPOSED(array), LINES(array), CHUNKS(array))
Packed in_flight[3][MAX(MAX(TURNS(Q), TURNS(K)), TURNS(V))];

void request(uint array, int first_key, uint first_channel) {
  UNROLL(turn, TURNS(array)) {
    uint line, chunk;
    if (!tile_item(IS_TRANSPOSED(array), LINES(array), CHUNKS(array), turn, line, chunk)) continue;
    uint channel = first_channel + 8 * chunk;
    if (array == Q) in_flight[Q][turn] = fetch_query(work_row(line), channel, 8);
    else in_flight[array][turn] = fetch_kv(array, work.lead, first_key + int(line), channel, 8);
  }
}

void receive(uint array, int first_key, uint first_channel) {
  UNROLL(turn, TURNS(array)) {
    uint line, chunk;
    if (!tile_item(IS_TRANSPOSED(array), LINES(array), CHUNKS(array), turn, line, chunk)) continue;
    uint at = (array == V ? V_AT + line * V_PITCH : (array == K ? K_AT : 0) + line * QK_PITCH) +
              2 * chunk;
    UNROLL(h, 2) {
      uint channel = first_channel + 8 * chunk + 4 * h;
      if (array == Q)
        tile[at + h] = query_values(in_flight[Q][turn], h, work.lead, channel) * product_scale();
      else
        tile[at + h] =
            kv_values(array, in_flight[array][turn], h, work.lead, first_key + int(line), channel);
    }
  }
}

void request_products(int block, uint channel) {
  request(Q, block, channel);
  request(K, block, channel);
}

void multiply_keys(int block) {
  UNROLL(band, BANDS) UNROLL(j, KEYS) scores[band][j] = vec4(0);
  [[dont_unroll]] for (uint channel = 0; channel < HEAD_DIM; channel += BLOCK_D) {
    barrier();
    receive(Q, block, channel);
    receive(K, block, channel);
    if (channel + BLOCK_D < HEAD_DIM) request_products(block, channel + BLOCK_D);
    barrier();
    [[dont_unroll]] for (uint from = 0; from < BLOCK_D / 4; from += QUADS_UNROLLED)
      UNROLL(i, QUADS_UNROLLED) {
        uint quad = from + i;
        vec4 keys[KEYS];
        UNROLL(j, KEYS) keys[j] = tile[K_AT + (j * TEAM + lane()) * QK_PITCH + quad];
        UNROLL(r, BANDS * 4) {
          vec4 query = tile[row_index(r) * QK_PITCH + quad];
          UNROLL(j, KEYS)
            scores[r / 4][j][r % 4] = add_dot(scores[r / 4][j][r % 4], query, keys[j]);
        }
      }
  }
}

void weigh_scores(int block) {
#define KEY(j) (block + int((j) * TEAM + lane()))
#define APPLY(rule) UNROLL(r, BANDS * 4) {                                              \
    Row row = work_row(row_index(r));                                                   \
    UNROLL(j, KEYS) scores[r / 4][j][r % 4] = rule(scores[r / 4][j][r % 4], row, KEY(j)); \
  }
  APPLY(dequantized_score)
  if (needs_mask(block)) APPLY(masked)
  if (needs_bounds(block)) APPLY(bounded)

  barrier();
  UNROLL(band, BANDS) {
    vec4 top = scores[band][0];
    UNROLL(j, KEYS) top = max(top, scores[band][j]);
    top = team_max(top);
    UNROLL(r, 4) decays[band][r] = raise_peak(peaks[band][r], top[r]);
    vec4 block_sum = vec4(0);
    UNROLL(j, KEYS) {
      vec4 weights;
      UNROLL(r, 4) weights[r] = weight_of(scores[band][j][r], peaks[band][r]);
      block_sum += weights;
      tile[(j * TEAM + lane()) * WEIGHT_PITCH + band_index(band)] =
          weights * token_scale(V, work.lead, KEY(j));
    }
    sums[band] = sums[band] * decays[band] + block_sum;
  }
}

// A block is summed on its own first, which keeps rounding from growing with the context.
void multiply_values(int block, int next) {
  vec4 block_outputs[BANDS * 4][COLUMNS];
  UNROLL(r, BANDS * 4) UNROLL(c, COLUMNS) block_outputs[r][c] = vec4(0);
  [[dont_unroll]] for (uint first = 0; first < BLOCK_KV; first += V_KEYS) {
    if (first > 0) barrier();
    receive(V, block + int(first), work.first_channel);
    if (first + V_KEYS < BLOCK_KV) request(V, block + int(first + V_KEYS), work.first_channel);
    else request_products(next, 0);
    barrier();
    [[dont_unroll]] for (uint from = 0; from < V_KEYS; from += KEYS_UNROLLED)
      UNROLL(j, KEYS_UNROLLED) {
        vec4 weights[BANDS];
        UNROLL(band, BANDS)
          weights[band] = tile[(first + from + j) * WEIGHT_PITCH + band_index(band)];
        UNROLL(c, COLUMNS) {
          vec4 value = tile[V_AT + (from + j) * V_PITCH + c * TEAM + lane()];
          UNROLL(r, BANDS * 4) block_outputs[r][c] += weights[r / 4][r % 4] * value;
        }
      }
  }
  UNROLL(r, BANDS * 4) UNROLL(c, COLUMNS) {
    outputs[r][c] = outputs[r][c] * decays[r / 4][r % 4] + block_outputs[r][c];
  }
}

void main() {
  if (!claim_work()) return;
  UNROLL(band, BANDS) {
    peaks[band] = vec4(NO_PEAK);
    sums[band] = vec4(0);
  }
  UNROLL(r, BANDS * 4) UNROLL(c, COLUMNS) outputs[r][c] = vec4(0);

  int block = next_visible(work.begin);
  if (block < work.end) request_products(block, 0);
  while (block < work.end) {
    int next = next_visible(block + int(BLOCK_KV));
    multiply_keys(block);
    request(V, block, work.first_channel);
    weigh_scores(block);
    multiply_values(block, next < work.end ? next : block);
    block = next;
  }

  UNROLL(band, BANDS) sums[band] = team_sum(sums[band]);
  UNROLL(r, BANDS * 4) {
    Row row = work_row(row_index(r));
    bool leads = lane() == 0 && work.first_channel == 0;
    float factor = finish_row(row, work.slice, peaks[r / 4][r % 4], sums[r / 4][r % 4], leads);
    UNROLL(c, COLUMNS) {
      finish_channels(row, work.slice, work.first_channel + 4 * (c * TEAM + lane()),
                      outputs[r][c] * factor);
    }
  }
}
