// Element types and how they sit in 32-bit words. No kernel needs 16- or 8-bit storage.

const uint F32 = 0, F16 = 1, BF16 = 2, I8 = 3, U8 = 4, BOOL = 5;

// The widest access that an array's alignment and strides allow.
const uint VECTORS = 0, WORDS = 1, ELEMENTS = 2, TRANSPOSED = 3, TRANSPOSED_VECTORS = 4;

const float LARGEST = 3.402823466e38;
const uint MINUS_INFINITY_BITS = 0xff800000u;
#define MINUS_INFINITY uintBitsToFloat(MINUS_INFINITY_BITS)

uint bits_of(uint type) { return type == F32 ? 32 : type <= BF16 ? 16 : 8; }

// Four elements from the first words of `words`.
vec4 unpack(uint type, uvec4 words) {
  if (type == F32) return uintBitsToFloat(words);
  if (type == F16) return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y));
  if (type == BF16) return uintBitsToFloat(words.xxyy << uvec4(16, 0, 16, 0) & 0xffff0000u);
  // Planting a byte in the mantissa of 2^23 is several times faster than converting it.
  uint bytes = type == I8 ? words.x ^ 0x80808080u : words.x;
  uvec4 planted = uvec4(bytes) >> uvec4(0, 8, 16, 24) & 0xffu | 0x4b000000u;
  precise vec4 values = uintBitsToFloat(planted) - (type == I8 ? 8388736.0 : 8388608.0);
  return values;
}

// The inverse of unpack, for values within the type's range.
uvec4 pack(uint type, vec4 values) {
  uvec4 bits = floatBitsToUint(values);
  if (type == F32) return bits;
  if (type == F16) return uvec4(packHalf2x16(values.xy), packHalf2x16(values.zw), 0, 0);
  if (type == BF16) {
    uvec4 nearest_even = bits + 0x7fffu + (bits >> 16 & 1u) >> 16;
    uvec4 halves = mix(nearest_even, uvec4(0x7fc0), greaterThan(bits << 1, uvec4(0xff000000u)));
    return uvec4(halves.xz | halves.yw << 16, 0, 0);
  }
  uvec4 bytes = (uvec4(ivec4(roundEven(values))) & 0xffu) << uvec4(0, 8, 16, 24);
  return uvec4(bytes.x | bytes.y | bytes.z | bytes.w, 0, 0, 0);
}

float largest_of(vec4 values) { return max(max(values.x, values.y), max(values.z, values.w)); }
float sum_of(vec4 values) { return values.x + values.y + (values.z + values.w); }

// dot() would spend a fifth operation on the addition.
float add_dot(float total, vec4 a, vec4 b) {
  return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, total))));
}
