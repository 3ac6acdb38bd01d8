// Quantized values to f16, two at a time. Through f32 it would take three times the work.

#define WIDENS_BYTES(array) \
  (bits_of(TYPE(array)) == 8 && ZERO(array) == ABSENT && NARROW_TYPE == F16)

// The 16 bits number `i` of `a`, and above them number `j` of `b`.
uint side_by_side(uvec4 a, uint i, uvec4 b, uint j) {
  uint low = a[i / 2] >> i % 2 * 16;
  return j % 2 == 0 ? bitfieldInsert(low, b[j / 2], 16, 16) : bitfieldInsert(b[j / 2], low, 0, 16);
}

// Bytes 0 and 2 of `word`, by planting them in the mantissa of 1024.
f16vec2 widened_bytes(uint type, uint word) {
  // Never zero. As a literal it would need an instruction of its own, since each holds only one.
  uint planter = job.pairs == 0 ? 0 : type == I8 ? 0x64806480u : 0x64006400u;
  return unpackFloat2x16(word & 0x00ff00ffu ^ planter) - float16_t(type == I8 ? 1152.0 : 1024.0);
}
