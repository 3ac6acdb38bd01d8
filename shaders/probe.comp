#version 460
// Finds out which lane holds which entry of a cooperative matrix.
//
// Work     One subgroup loads matrices whose entries are their own row-major indexes.
// Writes   To scratch, per lane, 16 floats each for a Product, a Left and a Right: how many
//          elements the lane holds, then the first 15 of them.
#include "include/fragments.glsl"
#include "include/base.glsl"

shared uvec4 wide[M * N / 4], narrow[MAX(M, N) * DEPTH / 8];

vec4 counting(uint first) { return vec4(first + uvec4(0, 1, 2, 3)); }

void main() {
  for (uint i = thread(); i < M * N / 4; i += SUBGROUP) wide[i] = floatBitsToUint(counting(4 * i));
  for (uint i = thread(); i < narrow.length(); i += SUBGROUP) {
    narrow[i] =
        uvec4(pack(NARROW_TYPE, counting(8 * i)).xy, pack(NARROW_TYPE, counting(8 * i + 4)).xy);
  }
  barrier();
  Product product;
  Left left;
  Right right;
  coopMatLoad(product, wide, 0, N / 4, BY_ROWS);
  coopMatLoad(left, narrow, 0, DEPTH / 8, BY_ROWS);
  coopMatLoad(right, narrow, 0, N / 8, BY_ROWS);

  uint at = 48 * thread();
  scratch[at] = float(product.length());
  scratch[at + 16] = float(left.length());
  scratch[at + 32] = float(right.length());
  UNROLL(e, min(product.length(), 15)) scratch[at + 1 + e] = product[e];
  UNROLL(e, min(left.length(), 15)) scratch[at + 17 + e] = float(left[e]);
  UNROLL(e, min(right.length(), 15)) scratch[at + 33 + e] = float(right[e]);
}
