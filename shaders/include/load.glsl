// Reads q, k, v and the mask where they lie. `array` is always a constant, so every choice that
// depends on it is made when the pipeline is compiled.

const uint Q = 0, K = 1, V = 2, MASK = 3;

layout(constant_id = 10) const uint Q_TYPE = F32;
layout(constant_id = 11) const uint K_TYPE = F32;
layout(constant_id = 12) const uint V_TYPE = F32;
layout(constant_id = 13) const uint MASK_TYPE = F32;
layout(constant_id = 14) const uint Q_ACCESS = VECTORS;
layout(constant_id = 15) const uint K_ACCESS = VECTORS;
layout(constant_id = 16) const uint V_ACCESS = VECTORS;
layout(constant_id = 17) const uint MASK_ACCESS = VECTORS;

#define INPUT(slot, name)                                                          \
  layout(binding = slot) restrict readonly buffer name##1 { uint name##_words[]; };  \
  layout(binding = slot) restrict readonly buffer name##2 { uvec2 name##_pairs[]; }; \
  layout(binding = slot) restrict readonly buffer name##4 { uvec4 name##_quads[]; };
INPUT(1, q)
INPUT(2, k)
INPUT(3, v)
INPUT(5, mask)

#define PICK(array, q, k, v, mask) ((array) == Q ? q : (array) == K ? k : (array) == V ? v : mask)
#define READ(array, unit, i) PICK(array, q_##unit[i], k_##unit[i], v_##unit[i], mask_##unit[i])
#define TYPE(array) PICK(array, Q_TYPE, K_TYPE, V_TYPE, MASK_TYPE)
#define ACCESS(array) PICK(array, Q_ACCESS, K_ACCESS, V_ACCESS, MASK_ACCESS)

// Up to eight consecutive elements of a row, as stored. Kernels fetch early and unpack late.
struct Packed {
  uvec4 low, high;
};

// Element `at`, from the word that holds it.
uint bits_in(uint array, uint word, uint at) {
  uint bits = bits_of(TYPE(array));
  return word >> at % (32 / bits) * bits & ~0u >> 32 - bits;
}

uint element_bits(uint array, uint at) {
  return bits_in(array, READ(array, words, at / (32 / bits_of(TYPE(array)))), at);
}

float element(uint array, uint at) { return unpack(TYPE(array), uvec4(element_bits(array, at))).x; }

// Keeps the first `bits` bits of four words.
uvec4 keep_bits(uvec4 words, int bits) {
  uvec4 kept = uvec4(clamp(bits - ivec4(0, 32, 64, 96), 0, 32));
  return words & mix((uvec4(1) << (kept & 31u)) - 1u, uvec4(~0u), equal(kept, uvec4(32)));
}

// `count` (4 or 8) elements from `column` on, of the row at `start`. Zeros past `width`.
Packed fetch(uint array, uint start, uint column, uint width, uint count) {
  Packed data = Packed(uvec4(0), uvec4(0));
  if (column >= width) return data;
  uint bits = bits_of(TYPE(array)), per_word = 32 / bits, words = count / per_word;
  uint at = start + column;

  if (ACCESS(array) == VECTORS) {
    if (words == 1) data.low.x = READ(array, words, at / per_word);
    if (words == 2) data.low.xy = READ(array, pairs, at / (2 * per_word));
    if (words >= 4) data.low = READ(array, quads, at / (4 * per_word));
    if (words == 8 && column + 4 < width) data.high = READ(array, quads, at / 4 + 1);
  } else {
    uint step = PICK(array, job.q.column, job.k.column, job.v.column, job.mask.column);
    uint stride = ACCESS(array) == WORDS ? per_word : 1;
    UNROLL(i, count / stride) {
      uint e = i * stride, word = 0;
      if (column + e < width) {
        word = ACCESS(array) == WORDS ? READ(array, words, at / per_word + i)
                                      : element_bits(array, start + (column + e) * step);
      }
      if (e / per_word < 4) data.low[e / per_word % 4] |= word << e % per_word * bits;
      else data.high[e % 4] = word;
    }
  }
  if (width % count != 0) {  // whatever follows the row could be a NaN
    int valid = int(min(width - column, count) * bits);
    data = Packed(keep_bits(data.low, valid), keep_bits(data.high, valid - 128));
  }
  return data;
}

// Half 0 or 1 of what fetch returned.
vec4 unpack_half(uint array, Packed data, uint which) {
  uint bits = bits_of(TYPE(array));
  uvec4 second = bits == 32 ? data.high : bits == 16 ? data.low.zwzw : data.low.yyyy;
  return unpack(TYPE(array), which == 0 ? data.low : second);
}
