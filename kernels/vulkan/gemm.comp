// out = activation(alpha * a @ b + bias + addend). gemm.h describes the constants.
//
// A workgroup computes a tile of 64 by 64, of which each thread has 4 by 4. The operands pass
// through shared memory, 16 terms at a time.
#version 450
#extension GL_EXT_control_flow_attributes : require
#extension GL_GOOGLE_include_directive : require

#include "element.glsl"
#include "activation.glsl"
#include "constants.glsl"

const uint kTile = 64;
const uint kDepth = 16;
const uint kQuads = kTile / 4;

layout(local_size_x = kQuads * kQuads) in;

layout(binding = 0) readonly buffer A { Stored a[]; };
layout(binding = 1) readonly buffer B { Stored b[]; };
layout(binding = 2) writeonly buffer Out { Stored result[]; };
layout(binding = 3) readonly buffer Bias { Stored bias[]; };
layout(binding = 4) readonly buffer Addend { Stored addend[]; };

// Four rows of a, or four columns of b, for each term. The spare place spreads a term's neighbours
// over the banks.
shared Real4 a_quads[kDepth][kQuads + 1];
shared Real4 b_quads[kDepth][kQuads + 1];

uint Start(uint binding) { return skews[binding] / ELEMENT_BYTES; }

// The term and the quad that this thread fetches, so that neighbours read neighbouring elements.
uvec2 ShareOf(uint term_stride) {
  const uvec2 place = uvec2(gl_LocalInvocationIndex % kDepth, gl_LocalInvocationIndex / kDepth);
  return term_stride == 1 ? place : place.yx;
}

void main() {
  // The tiles are numbered through the grid, so that no one axis limits the shape.
  const uint tile = gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x;
  const uint across = (n + kTile - 1) / kTile, down = (m + kTile - 1) / kTile;
  const uint matrix = tile / (across * down);
  if (matrix >= batch) return;
  const uint top = tile / across % down * kTile, left = tile % across * kTile;

  const uvec2 a_share = ShareOf(a_strides[2]), b_share = ShareOf(b_strides[1]);
  // Past the edge a thread reads the last row or column again, for sums that are never stored.
  const uvec4 a_at = Start(0) + matrix * a_strides[0] +
                     min(top + 4 * a_share.y + uvec4(0, 1, 2, 3), m - 1) * a_strides[1];
  const uvec4 b_at = Start(1) + matrix * b_strides[0] +
                     min(left + 4 * b_share.y + uvec4(0, 1, 2, 3), n - 1) * b_strides[2];
  const uint row_quad = gl_LocalInvocationIndex / kQuads;
  const uint column_quad = gl_LocalInvocationIndex % kQuads;

  Real4 sums[4] = Real4[](Real4(0), Real4(0), Real4(0), Real4(0));
  for (uint first = 0; first < k; first += kDepth) {
    Real4 quad = Real4(0);
    if (first + a_share.x < k) {
      const uvec4 at = a_at + (first + a_share.x) * a_strides[2];
      quad = Real4(LOAD(a[at.x]), LOAD(a[at.y]), LOAD(a[at.z]), LOAD(a[at.w]));
    }
    a_quads[a_share.x][a_share.y] = quad;
    quad = Real4(0);
    if (first + b_share.x < k) {
      const uvec4 at = b_at + (first + b_share.x) * b_strides[1];
      quad = Real4(LOAD(b[at.x]), LOAD(b[at.y]), LOAD(b[at.z]), LOAD(b[at.w]));
    }
    b_quads[b_share.x][b_share.y] = quad;
    barrier();
    [[unroll]] for (uint term = 0; term < kDepth; ++term) {
      const Real4 rows = a_quads[term][row_quad], columns = b_quads[term][column_quad];
      [[unroll]] for (uint i = 0; i < 4; ++i) sums[i] += rows[i] * columns;
    }
    barrier();
  }

  // Indexing `sums` itself by a variable would keep it out of registers.
  Real products[16];
  [[unroll]] for (uint i = 0; i < 16; ++i) products[i] = sums[i / 4][i % 4];
  [[dont_unroll]] for (uint i = 0; i < 16; ++i) {
    const uint row = top + 4 * row_quad + i / 4, column = left + 4 * column_quad + i % 4;
    if (row >= m || column >= n) continue;
    Real value = alpha * products[i];
    if (has_bias != 0) value += LOAD(bias[Start(3) + column]);
    if (has_addend != 0) {
      value += LOAD(addend[Start(4) + matrix * addend_strides[0] + row * addend_strides[1] + column]);
    }
    result[Start(2) + matrix * out_strides[0] + row * out_strides[1] + column] =
        TO_STORED(Activate(activation, value));
  }
}
