// From a scaled product q.k to the score that enters the softmax.

layout(constant_id = 24) const bool HAS_MASK = false;
layout(constant_id = 25) const bool HAS_SOFTCAP = false;
layout(constant_id = 26) const bool HAS_SLOPES = false;
layout(constant_id = 27) const bool EXACT_TANH = false;

// Built-in tanh gives NaN or noise on several drivers. The exponential form cancels near zero,
// which f32 results and large caps would show, so they use a Pade approximant there.
float safe_tanh(float x) {
  float far = 1.0 - 2.0 / (exp2((x > 15.0 ? 15.0 : x) * (2.0 * LOG2_E)) + 1.0);
  if (!EXACT_TANH) return far;
  float square = x * x;
  float near = x * (945.0 + square * (105.0 + square)) / (945.0 + square * (420.0 + 15.0 * square));
  return square < 0.75 ? near : far;
}

// What q or its products must be multiplied by before they reach score_of.
float product_scale() { return HAS_SOFTCAP ? job.scale / job.softcap : job.scale * SCORE_UNIT; }

float slope_of(Row row) {
  return HAS_SLOPES ? uintBitsToFloat(extras[row_start(job.slopes, row)]) * SCORE_UNIT : 0.0;
}

float score_of(float score, Row row, int key) {
  if (HAS_SOFTCAP) score = safe_tanh(score) * (job.softcap * SCORE_UNIT);
  if (HAS_SLOPES) score -= slope_of(row) * abs(float(row.position - key));
  return score;
}

bool mask_hides(float entry) {
  return MASK_TYPE == BOOL ? entry == 0.0 : floatBitsToUint(entry) == MINUS_INFINITY_BITS;
}

float dequantized_score(float product, Row row, int key) {
  return score_of(product * token_scale(K, row, key), row, key);
}

// The score, or minus infinity for a key outside the row's range.
float bounded(float score, Row row, int key) {
  return key >= row.first && key < row.end ? score : MINUS_INFINITY;
}

// Anything, for a key past the last. Where rows start on a word, neighbours share one load.
float mask_entry(Row row, uint key) {
  uint start = row_start(job.mask, row), last = uint(max(row.last_valid, 0));
  if (MASK_ACCESS > WORDS) return element(MASK, start + min(key, last) * job.mask.column);
  uint per_word = 32 / bits_of(MASK_TYPE);
  uint word = mask_words[start / per_word + min(key / per_word, last / per_word)];
  return unpack(MASK_TYPE, uvec4(bits_in(MASK, word, key))).x;
}

float masked(float score, Row row, int key) {
  float entry = mask_entry(row, uint(key));
  if (MASK_TYPE != BOOL) score += entry;
  return mask_hides(entry) ? MINUS_INFINITY : score;
}

// What the mask does to some keys of a row. A block's verdict is the OR of its parts'.
const uint SHOWS_SOME = 1, CHANGES_SOME = 2;

uint survey_chunk(Row row, int key) {
  if (key >= job.keys) return 0;
  Packed data = fetch(MASK, row_start(job.mask, row), uint(key), uint(job.keys), 8);
  uint verdict = 0;
  UNROLL(e, 8) {
    float entry = unpack_half(MASK, data, e / 4)[e % 4];
    if (!mask_hides(entry)) verdict |= SHOWS_SOME;
    if (MASK_TYPE == BOOL ? entry == 0.0 : entry != 0.0) verdict |= CHANGES_SOME;
  }
  return verdict;
}
