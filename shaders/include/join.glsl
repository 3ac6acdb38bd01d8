// Ends a decode workgroup, whose teams have each taken their own keys for the same rows. The last
// workgroup of a KV head to finish merges the slices, unless they are so many that merge.comp must.
#include "team.glsl"
#include "merge.glsl"

layout(constant_id = 33) const uint MERGE_LANES = 0;  // 0 where workgroups cannot hand on data
layout(constant_id = 34) const uint ROUND = 1;        // rows that are joined at once

const uint QUADS = MAX(CEIL(VALUE_DIM, 4), 1);

layout(binding = 8) buffer Arrivals { uint arrivals[]; };

shared bool is_last;
shared vec4 team_outputs[ROUND][TEAMS][QUADS];
shared vec2 team_totals[ROUND][TEAMS];

// The kernel's: fills this team's part of those two, for a step of rows from `first_row` on.
void share_rows(uint first_row);

void join_teams(uint first_row) {
  for (uint i = thread(); i < min(ROUND, BLOCK_Q - first_row) * QUADS; i += WORKGROUP) {
    uint r = i / QUADS, quad = i % QUADS;
    float peak = NO_PEAK, sum = 0.0;
    vec4 values = vec4(0);
    UNROLL(t, TEAMS) peak = max(peak, team_totals[r][t].x);
    UNROLL(t, TEAMS) {
      float weight = weight_of(team_totals[r][t].x, peak);
      sum += weight * team_totals[r][t].y;
      values += weight * team_outputs[r][t][quad];
    }
    Row row = work_row(first_row + r);
    finish_channels(row, work.slice, 4 * quad,
                    values * finish_row(row, work.slice, peak, sum, quad == 0));
  }
}

// The order of the sums never depends on which workgroup is last, so neither do the bits.
void merge_if_last() {
  uint counter = job.arrivals + work.pair * job.row_blocks.value + work.first_row / BLOCK_Q;
  memoryBarrierBuffer();
  barrier();
  if (thread() == 0) {
    is_last = atomicAdd(arrivals[counter], 1) == job.slices.value - 1;
    if (is_last) arrivals[counter] = 0;
    memoryBarrierBuffer();
  }
  barrier();
  if (!is_last) return;
  const uint LANES = MAX(MERGE_LANES, 1);
  for (uint first = 0; first < BLOCK_Q * QUADS; first += WORKGROUP / LANES) {
    uint item = first + thread() / LANES;
    Row row = work_row(min(item / QUADS, BLOCK_Q - 1));
    row.live = row.live && item < BLOCK_Q * QUADS;
    merge_channels(row, item % QUADS * 4, VALUE_DIM, LANES, MAX_AT_ONCE);
  }
}

// `step` is 1 or ROUND: the rows that share_rows takes at once.
void finish_teams(uint step) {
  UNROLL(i, CEIL(BLOCK_Q, step)) {
    uint r = i * step;
    if (r > 0 && r % ROUND == 0) barrier();
    share_rows(r);
    if ((r + step) % ROUND == 0 || r + step >= BLOCK_Q) {
      barrier();
      join_teams(r - r % ROUND);
    }
  }
  if (MERGE_LANES > 0 && job.merges != 0) merge_if_last();
}
