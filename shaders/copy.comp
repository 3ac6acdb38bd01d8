#version 460
// Copies between any two layouts and types. It also appends to a cache.
//
// Work     An invocation moves four elements of one row, from the q binding to the result.
// Appends  A row lands at its position among the keys. An int8 cache gets a scale per row.
// Reports  In scratch[0], a value that the result's type cannot hold. In scratch[1], that it ran.
#include "include/base.glsl"

layout(constant_id = 37) const bool APPENDS = false;

layout(binding = 6) buffer Scales { float scales[]; };

uvec4 read(Row row, uint column) {
  return fetch(Q, row_start(job.q, row), column, job.width, 4).low;
}

// As bits, magnitudes order like numbers, and NaN sorts above infinity on every driver.
uvec4 magnitudes(vec4 values) { return floatBitsToUint(values) & 0x7fffffffu; }
const uint INFINITY_BITS = 0x7f800000u;

bool overflows(vec4 values) {
  uint limit = RESULT_TYPE == F16    ? floatBitsToUint(65520.0)
               : RESULT_TYPE == BF16 ? 0x7f7f8000u
                                     : INFINITY_BITS;
  return any(lessThan(magnitudes(values) - limit, uvec4(INFINITY_BITS - limit)));
}

// False if the row has a NaN or an infinity.
bool quantize(inout vec4 values, Row row, uint column) {
  uvec4 largest = uvec4(0);
  for (uint other = 0; other < job.width; other += 4)
    largest = max(largest, magnitudes(unpack(Q_TYPE, read(row, other))));
  uint top = max(max(largest.x, largest.y), max(largest.z, largest.w));
  if (top >= INFINITY_BITS) return false;
  float scale = max(uintBitsToFloat(top) / 127.0, 1e-37);
  if (column == 0) scales[key_start(job.k_scale, row, row.position)] = scale;
  values = clamp(values / scale, -127.0, 127.0);
  return true;
}

void main() {
  uint pair = workgroup_index() * WORKGROUP + thread();
  if (APPENDS && gl_GlobalInvocationID.x == 0) scratch[1] = 1.0;
  if (pair >= job.items) return;
  uint column = 4 * take_digit(pair, job.chunks), index = take_digit(pair, job.row_blocks);
  Row row = row_at(pair, index);
  uvec4 words = read(row, column);
  vec4 values = unpack(Q_TYPE, words);

  if (APPENDS) {
    if (row.position < 0 || row.position > row.last_valid) return;  // another job's keys
    if (RESULT_TYPE == I8 ? !quantize(values, row, column) : overflows(values)) {
      scratch[0] = 1.0;
      return;
    }
  }
  uint start = APPENDS ? key_start(job.result, row, row.position) : row_start(job.result, row);
  store_words(start, column, job.width, Q_TYPE == RESULT_TYPE ? words : pack(RESULT_TYPE, values));
}
