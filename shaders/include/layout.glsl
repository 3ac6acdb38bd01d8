// Which entries of a Product a lane holds. The spec leaves that open, so the host derives these
// tables from probe.comp. Each packs 4-bit entries.

layout(constant_id = 43) const uint ROW_SLOTS = 1;        // distinct rows in a lane
layout(constant_id = 44) const uint SLOT_ROWS = 0;        // by slot: its row, from the lane's first
layout(constant_id = 45) const uint ELEMENT_SLOTS = 0;    // by element
layout(constant_id = 46) const uint ELEMENT_COLUMNS = 0;  // by element: from the lane's first
layout(constant_id = 47) const uint LANE_ROWS = 0;        // by bit of the lane: the rows it adds
layout(constant_id = 48) const uint LANE_COLUMNS = 0;     // by bit of the lane: the columns it adds
layout(constant_id = 49) const uint LEFT_SOURCES = 0;     // by element of a Left: which of the
                                                          // Products' elements belongs there
#define ENTRY(table, i) ((table) >> 4 * (i) & 15u)
#define MOVES_ALONG_ROW(bit) (ENTRY(LANE_COLUMNS, bit) != 0)

const uint LANE_BITS = 7;
const uint PRODUCT_ELEMENTS = M * N / SUBGROUP, LEFT_ELEMENTS = M * DEPTH / SUBGROUP;
const uint ROW_LANES = SUBGROUP * ROW_SLOTS / M;  // that share a row

uint lane_offset(uint table) {
  uint offset = 0;
  UNROLL(bit, LANE_BITS) offset += (thread() >> bit & 1u) * ENTRY(table, bit);
  return offset;
}

uint row_of_slot(uint slot) { return lane_offset(LANE_ROWS) + ENTRY(SLOT_ROWS, slot); }
uint column_of_element(uint e) { return lane_offset(LANE_COLUMNS) + ENTRY(ELEMENT_COLUMNS, e); }

// This lane's number among those that share its rows.
uint rank_in_row() {
  uint rank = 0;
  UNROLL(bit, LANE_BITS) if (MOVES_ALONG_ROW(bit)) rank = rank * 2 + (thread() >> bit & 1u);
  return rank;
}

// Which of a row's items this lane takes at `turn`, when the row's lanes share them out.
uint turn_in_row(uint turn) { return turn * ROW_LANES + rank_in_row(); }

float row_reduce(float value, bool by_maximum) {
  UNROLL(bit, LANE_BITS) if (MOVES_ALONG_ROW(bit)) {
    float other = subgroupShuffleXor(value, 1u << bit);
    value = by_maximum ? max(value, other) : value + other;
  }
  return value;
}

float row_max(float value) { return row_reduce(value, true); }
float row_sum(float value) { return row_reduce(value, false); }

// Of a Right, a lane holds some depths of some columns. DEPTH_LANES adjacent lanes share a column,
// and take turns at its depths, one or two at a time. Only decode_matrix.comp depends on this.
layout(constant_id = 52) const uint DEPTH_LANES = 1;
layout(constant_id = 53) const uint RIGHT_SLOTS = 0;  // by element: its column's and depth's slots

const uint RIGHT_ELEMENTS = DEPTH * N / SUBGROUP;
const uint DEPTH_SLOTS = DEPTH / DEPTH_LANES, COLUMN_SLOTS = MAX(RIGHT_ELEMENTS / DEPTH_SLOTS, 1);
#define RIGHT_COLUMN_SLOT(e) (ENTRY(RIGHT_SLOTS, e) / DEPTH_SLOTS)
#define RIGHT_DEPTH_SLOT(e) (ENTRY(RIGHT_SLOTS, e) % DEPTH_SLOTS)

uint right_depth(uint lane, uint slot) {
  const uint ADJACENT = MIN(DEPTH_SLOTS, 2);
  return (slot / ADJACENT * DEPTH_LANES + lane % DEPTH_LANES) * ADJACENT + slot % ADJACENT;
}

uint right_column(uint lane, uint slot) { return (slot * SUBGROUP + lane) / DEPTH_LANES; }
