// q, k and v as numbers. A quantized array's scale is applied where it costs least: per token to
// scores and weights, per channel to q and the result, and to each element only if it must.

const uint ABSENT = 0, PER_TOKEN = 1, PER_CHANNEL = 2, PER_ELEMENT = 3;

layout(constant_id = 20) const uint K_SCALE = ABSENT;
layout(constant_id = 21) const uint V_SCALE = ABSENT;
layout(constant_id = 22) const uint K_ZERO = ABSENT;
layout(constant_id = 23) const uint V_ZERO = ABSENT;

layout(binding = 6) restrict readonly buffer Scales { float scales[]; };

#define SCALE(array) ((array) == K ? K_SCALE : V_SCALE)
#define ZERO(array) ((array) == K ? K_ZERO : V_ZERO)
#define WIDTH(array) ((array) == K ? HEAD_DIM : VALUE_DIM)

View scale_view(uint array) { return array == K ? job.k_scale : job.v_scale; }

vec4 four_scales(uint array, View view, uint start, uint channel) {
  uvec4 at = start + min(channel + uvec4(0, 1, 2, 3), WIDTH(array) - 1) * view.column;
  return vec4(scales[at.x], scales[at.y], scales[at.z], scales[at.w]);
}

float token_scale(uint array, Row row, int key) {
  return SCALE(array) == PER_TOKEN ? scales[key_start(scale_view(array), row, key)] : 1.0;
}

vec4 channel_scale(uint array, Row row, uint channel) {
  if (SCALE(array) != PER_CHANNEL) return vec4(1);
  return four_scales(array, scale_view(array), head_start(scale_view(array), row), channel);
}

Packed fetch_query(Row row, uint channel, uint count) {
  return fetch(Q, row_start(job.q, row), channel, HEAD_DIM, count);
}

// `channel` is that of the half that is asked for.
vec4 query_values(Packed data, uint which, Row row, uint channel) {
  return unpack_half(Q, data, which) * channel_scale(K, row, channel);
}

Packed fetch_kv(uint array, Row row, int key, uint channel, uint count) {
  return fetch(array, key_start(array == K ? job.k : job.v, row, key), channel, WIDTH(array),
               count);
}

// One channel of 2, 4 or 8 keys of a 16-bit K with TRANSPOSED_VECTORS. Garbage past the last key.
uvec4 fetch_keys(Row row, int first_key, uint channel, uint count) {
  uint start = head_start(job.k, row) + channel * job.k.column;
  uint at = (start + uint(min(first_key, row.last_valid))) / count;
  if (channel >= HEAD_DIM) return uvec4(0);
  return count == 2 ? uvec4(k_words[at]) : count == 4 ? k_pairs[at].xyxy : k_quads[at];
}

vec4 kv_values(uint array, Packed data, uint which, Row row, int key, uint channel) {
  vec4 values = unpack_half(array, data, which);
  View zero = array == K ? job.k_zero : job.v_zero, scale = scale_view(array);
  if (ZERO(array) == PER_TOKEN) values -= scales[key_start(zero, row, key)];
  if (ZERO(array) > PER_TOKEN)
    values -= four_scales(array, zero, key_start(zero, row, key), channel);
  if (SCALE(array) == PER_ELEMENT)
    values *= four_scales(array, scale, key_start(scale, row, key), channel);
  return values;
}

// Deals a tile of `lines` by `chunks` of 8 elements to the workgroup. Neighbours in memory go to
// neighbouring invocations, and each moves on by constant steps, so addresses cost little.
// `down` is whether memory runs from line to line, as in a transposed array.
#define CHUNK_STEP(down, lines, chunks) \
  ((down) ? MIN(MAX(WORKGROUP / (lines), 1), chunks) : MIN(WORKGROUP, chunks))
#define LINE_STEP(down, lines, chunks) (WORKGROUP / CHUNK_STEP(down, lines, chunks))
#define TILE_TURNS(down, lines, chunks) \
  (CEIL(lines, LINE_STEP(down, lines, chunks)) * CEIL(chunks, CHUNK_STEP(down, lines, chunks)))
#define IS_TRANSPOSED(array) (ACCESS(array) >= TRANSPOSED)

// This invocation's line and chunk at `turn`. False if it has none.
bool tile_item(bool down, uint lines, uint chunks, uint turn, out uint line, out uint chunk) {
  uint chunk_step = CHUNK_STEP(down, lines, chunks), line_step = WORKGROUP / chunk_step;
  uint line_turns = CEIL(lines, line_step);
  line = (down ? thread() % line_step : thread() / chunk_step) + turn % line_turns * line_step;
  chunk = (down ? thread() / line_step : thread() % chunk_step) + turn / line_turns * chunk_step;
  return (WORKGROUP % chunk_step == 0 || thread() < line_step * chunk_step) &&
         (lines % line_step == 0 || line < lines) && (chunks % chunk_step == 0 || chunk < chunks);
}
