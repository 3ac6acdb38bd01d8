// Attention on cooperative matrices, with the softmax and the output in registers. A subgroup holds
// BANDS bands of M rows, and takes KEYS keys a step. The kernel defines those, Q_CHUNKS and
// V_TILES, and brings K and V to the products in its own way.

const uint KEY_TILES = KEYS / N, Q_TURNS = CEIL(Q_CHUNKS, ROW_LANES);
const bool Q_IS_NARROW = Q_TYPE == NARROW_TYPE && K_SCALE != PER_CHANNEL;
const bool K_IN_COLUMNS = K_ACCESS == TRANSPOSED_VECTORS && K_TYPE == NARROW_TYPE;

#define EACH_SCORE(n, e) UNROLL(n, KEY_TILES) UNROLL(e, PRODUCT_ELEMENTS)
#define SLOT(e) ENTRY(ELEMENT_SLOTS, e)
#define IS_USED(slot) (ENTRY(SLOT_ROWS, slot) < BLOCK_Q)  // in decode, most rows may be padding
#define KEY(n, e) (first_key + int(key_order((n) * N + column_of_element(e))))

Left weights[BANDS][KEYS / DEPTH];
// Kept as plain floats between products: compilers copy whole matrices wherever branches join.
float scores[BANDS][KEY_TILES][PRODUCT_ELEMENTS], outputs[BANDS][V_TILES][PRODUCT_ELEMENTS];
float token_scales[2][KEY_TILES][PRODUCT_ELEMENTS];  // of K and V
Row rows[BANDS][ROW_SLOTS];
float row_scales[BANDS][ROW_SLOTS], peaks[BANDS][ROW_SLOTS], sums[BANDS][ROW_SLOTS];
float tops[BANDS][ROW_SLOTS], decays[BANDS][ROW_SLOTS];
float output_units[BANDS][ROW_SLOTS];  // keeps weights times V's token scales within 16 bits

// The kernel's: a band's first row, and which of a step's keys each column of the scores is.
uint band_start(uint band);
uint key_order(uint column);

Row slot_row(uint band, uint slot) { return work_row(band_start(band) + row_of_slot(slot)); }

// Starts one of this lane's rows, and gives the lane's chunks of its q in 16 bits.
void open_row(uint b, uint s, uint first_chunk, out uvec4 chunks[Q_TURNS]) {
  Row row = rows[b][s] = slot_row(b, s);
  peaks[b][s] = NO_PEAK;
  sums[b][s] = 0.0;
  output_units[b][s] = V_SCALE == PER_TOKEN ? 0.0 : 1.0;
  UNROLL(d, V_TILES) UNROLL(e, PRODUCT_ELEMENTS) if (SLOT(e) == s) outputs[b][d][e] = 0.0;

#define CHANNEL(turn) (8 * (first_chunk + turn_in_row(turn)))
  Packed data[Q_TURNS];
  float largest = 0.0;
  UNROLL(turn, Q_TURNS) {
    data[turn] = fetch_query(row, CHANNEL(turn), 8);
    largest = max(largest, largest_query(data[turn], row, CHANNEL(turn)));
  }
  float unit = Q_IS_NARROW ? 1.0 : query_unit(row_max(largest));
  row_scales[b][s] = unit * product_scale();
  UNROLL(turn, Q_TURNS) {
    chunks[turn] = Q_IS_NARROW ? data[turn].low
                               : narrowed_query(NARROW_TYPE, data[turn], row, CHANNEL(turn), unit);
  }
}

void request_scales(uint array, int first_key) {
  EACH_SCORE(n, e) token_scales[array - K][n][e] = token_scale(array, work.lead, KEY(n, e));
}

void hide_keys(bool by_mask, int first_key) {
  UNROLL(b, BANDS) {
    Row band[ROW_SLOTS];  // made anew, since keeping them would take registers from every block
    UNROLL(s, ROW_SLOTS) band[s] = slot_row(b, s);
    EACH_SCORE(n, e) {
      scores[b][n][e] = by_mask ? masked(scores[b][n][e], band[SLOT(e)], KEY(n, e))
                                : bounded(scores[b][n][e], band[SLOT(e)], KEY(n, e));
    }
  }
}

void find_tops() {
  UNROLL(b, BANDS) {
    UNROLL(s, ROW_SLOTS) tops[b][s] = MINUS_INFINITY;
    EACH_SCORE(n, e) tops[b][SLOT(e)] = max(tops[b][SLOT(e)], scores[b][n][e]);
  }
}

// Fused into the subtraction of the peak, this would leave a huge score far above its own peak.
float scaled_product(uint b, uint e, float product) {
  precise float scaled = product * row_scales[b][SLOT(e)];
  return scaled;
}

// The subgroup's keys start at `first_key`, within `block`.
void score_products(int block, int first_key) {
  UNROLL(b, BANDS) EACH_SCORE(n, e) {
    float scaled = scores[b][n][e] * token_scales[0][n][e];
    scores[b][n][e] = score_of(scaled, rows[b][SLOT(e)], KEY(n, e));
  }
  find_tops();  // before the branch, where it overlaps with the products
  if (needs_mask(block) || needs_bounds(block)) {
    if (needs_mask(block)) hide_keys(true, first_key);
    if (needs_bounds(block)) hide_keys(false, first_key);
    find_tops();
  }
}

// Folds V's token scales into the weights, in units that keep the largest so far at 2^15.
void scale_weights(uint b) {
  float largest[ROW_SLOTS];
  UNROLL(s, ROW_SLOTS) largest[s] = 1e-30;
  EACH_SCORE(n, e) {
    scores[b][n][e] *= token_scales[1][n][e];
    largest[SLOT(e)] = max(largest[SLOT(e)], abs(scores[b][n][e]));
  }
  UNROLL(s, ROW_SLOTS) {
    float previous = output_units[b][s] * decays[b][s];
    output_units[b][s] = max(previous, row_max(largest[s]) / 32768.0);
    decays[b][s] = previous / output_units[b][s];
  }
  EACH_SCORE(n, e) scores[b][n][e] *= 1.0 / output_units[b][SLOT(e)];
}

void raise_peaks() {
  UNROLL(b, BANDS) UNROLL(s, ROW_SLOTS) {
    decays[b][s] = raise_peak(peaks[b][s], row_max(tops[b][s]) - headroom(NARROW_TYPE));
    sums[b][s] *= decays[b][s];
  }
}

void weigh_scores() {
  UNROLL(b, BANDS) {
    EACH_SCORE(n, e) {
      scores[b][n][e] = weight_of(scores[b][n][e], peaks[b][SLOT(e)]);
      sums[b][SLOT(e)] += scores[b][n][e];
    }
    if (V_SCALE == PER_TOKEN) scale_weights(b);
    UNROLL(j, KEYS / DEPTH) UNROLL(e, LEFT_ELEMENTS) {
      uint source = ENTRY(LEFT_SOURCES, e);
      uint n = j * DEPTH / N + source / PRODUCT_ELEMENTS, score = source % PRODUCT_ELEMENTS;
      weights[b][j][e] = narrow_t(IS_USED(SLOT(score)) ? scores[b][n][score] : 0.0);
    }
  }
}

void decay_outputs() {
  UNROLL(b, BANDS) UNROLL(d, V_TILES) UNROLL(e, PRODUCT_ELEMENTS) {
    if (IS_USED(SLOT(e))) outputs[b][d][e] *= decays[b][SLOT(e)];
  }
}

Product output_tile(uint b, uint d) {
  Product product;
  UNROLL(e, PRODUCT_ELEMENTS) product[e] = outputs[b][d][e];
  return product;
}

// Adds step `j` of the keys to tile `d` of every band's output.
void add_values(uint j, uint d, Right values) {
  UNROLL(b, BANDS) {
    Product product = coopMatMulAdd(weights[b][j], values, output_tile(b, d));
    UNROLL(e, PRODUCT_ELEMENTS) outputs[b][d][e] = product[e];
  }
}
