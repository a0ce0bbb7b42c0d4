// As gemm.comp, in f16 on cooperative matrices. gemm.h says which operands it takes.
//
// A workgroup computes a tile of 128 by 128, of which each of four subgroups has 64 by 64. Memory is
// moved in units of eight elements. A line is a row of a or a column of b. A_BY_TERMS and B_BY_TERMS
// say whether a unit of that operand holds eight terms of one line, or else one term of eight lines.
//
// It reads past the last line and term, which robust buffer access makes harmless: no stored sum
// uses what it finds there.
//
// Debian 12's glslc has only NVIDIA's form of the extension, which the backend turns into Khronos's.
#version 450
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_EXT_spirv_intrinsics : require
#extension GL_GOOGLE_include_directive : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_NV_cooperative_matrix : require
#pragma use_vulkan_memory_model

// RoundingModeRTE and DenormPreserve, for 16 bits. The hardware's conversion is then exact, and
// quicker than element.glsl's.
spirv_execution_mode(capabilities = [4467], 4462, 16);
spirv_execution_mode(capabilities = [4464], 4459, 16);

#include "element.glsl"
#include "activation.glsl"
#include "constants.glsl"

const uint kTile = 128;
const uint kDepth = 32;
const uint kThreads = 128;
// The units of each operand that a thread fetches for one block of terms.
const uint kShare = kTile * kDepth / 8 / kThreads;
// Shared memory holds two blocks. Its rows are an odd number of units apart, which spreads them over
// the banks.
const uint kLinePitch = 2 * kDepth / 8 + 1;
const uint kTermPitch = kTile / 8 + 1;
const uint kOperandUnits = kTile * kLinePitch;
const uint kSumPitch = 64 / 4 + 1;
// Tiles are numbered down each column of a band of this many rows, so that those which run together
// read the same operands.
const uint kBand = 16;

// Khronos's form tells a right operand from a left by its type. This marks it.
layout(constant_id = 0) const uint kRightColumns = 16;
#define Left fcoopmatNV<16, gl_ScopeSubgroup, 16, 16>
#define Right fcoopmatNV<16, gl_ScopeSubgroup, 16, kRightColumns>
#define Sums fcoopmatNV<32, gl_ScopeSubgroup, 16, 16>
#define UNROLLED(i, count) [[unroll]] for (uint i = 0; i < count; ++i)

layout(local_size_x = kThreads) in;

layout(binding = 0) readonly buffer A { uvec4 a[]; };
layout(binding = 1) readonly buffer B { uvec4 b[]; };
layout(binding = 2) writeonly buffer Out { uvec4 result[]; };
layout(binding = 3) readonly buffer Bias { uvec4 bias[]; };
layout(binding = 4) readonly buffer Addend { uvec4 addend[]; };

shared uvec4 staged[2 * kOperandUnits];

uint Start(uint binding) { return skews[binding] / 16; }

// The line and the term at which this thread's unit number `i` of a block starts.
uvec2 PlaceOf(bool by_terms, uint i) {
  const uint thread = gl_LocalInvocationIndex;
  if (!by_terms) return uvec2(thread % 16 * 8, thread / 16 + 8 * i);
  // Eight threads store at once, and lines four apart share no bank.
  return uvec2(thread / 32 * 8 + thread / 4 % 2 * 4 + thread / 8 % 4 + 32 * i, thread % 4 * 8);
}

uint StagedAt(bool by_terms, uint line, uint term) {
  return by_terms ? line * kLinePitch + term / 8 : term * kTermPitch + line / 8;
}

uvec4 a_units[kShare], b_units[kShare];
// Where this thread's units of the next block are, and how far a term moves eight of them.
uint a_at[kShare], b_at[kShare];
uint a_step, b_step;

void Fetch(uint terms) {
  UNROLLED(i, kShare) {
    a_units[i] = a[a_at[i]];
    b_units[i] = b[b_at[i]];
    a_at[i] += A_BY_TERMS ? terms / 8 : terms * a_step;
    b_at[i] += B_BY_TERMS ? terms / 8 : terms * b_step;
  }
}

// As Fetch, with zeros in place of the terms that it leaves for the next.
void FetchFew(uint terms) {
  Fetch(terms);
  UNROLLED(i, kShare) {
    if (PlaceOf(A_BY_TERMS, i).y >= terms) a_units[i] = uvec4(0);
    if (PlaceOf(B_BY_TERMS, i).y >= terms) b_units[i] = uvec4(0);
  }
}

// `slot` is the block's first term in shared memory.
void Stage(uint slot) {
  UNROLLED(i, kShare) {
    const uvec2 a_place = PlaceOf(A_BY_TERMS, i), b_place = PlaceOf(B_BY_TERMS, i);
    staged[StagedAt(A_BY_TERMS, a_place.x, slot + a_place.y)] = a_units[i];
    staged[kOperandUnits + StagedAt(B_BY_TERMS, b_place.x, slot + b_place.y)] = b_units[i];
  }
}

// The subgroup's corner of the tile, its operands for each half of a block, and its sums.
uint own_top, own_left;
Left rows[2][4];
Right columns[2][4];
Sums sums[4][4];

void Load(uint part, uint term) {
  UNROLLED(i, 4) {
    coopMatLoadNV(rows[part][i], staged, StagedAt(A_BY_TERMS, own_top + 16 * i, term),
                  A_BY_TERMS ? kLinePitch : kTermPitch, !A_BY_TERMS);
    coopMatLoadNV(columns[part][i], staged,
                  kOperandUnits + StagedAt(B_BY_TERMS, own_left + 16 * i, term),
                  B_BY_TERMS ? kLinePitch : kTermPitch, B_BY_TERMS);
  }
}

// Back and forth, so that each product shares an operand with the last.
void Multiply(uint part) {
  UNROLLED(i, 4) UNROLLED(turn, 4) {
    const uint j = i % 2 == 1 ? 3 - turn : turn;
    sums[i][j] = coopMatMulAddNV(rows[part][i], columns[part][j], sums[i][j]);
  }
}

vec2 WidenPair(uint pair) { return vec2(Widen(pair & 0xffff), Widen(pair >> 16)); }

// Finishes and stores the eight sums from `at` in shared memory.
void Finish(uint at, uint matrix, uint row, uint column) {
  vec2 pairs[4];
  UNROLLED(i, 2) {
    const vec4 four = alpha * uintBitsToFloat(staged[at + i]);
    pairs[2 * i] = four.xy;
    pairs[2 * i + 1] = four.zw;
  }
  if (has_bias != 0) {
    const uvec4 unit = bias[Start(3) + column / 8];
    UNROLLED(i, 4) pairs[i] += WidenPair(unit[i]);
  }
  if (has_addend != 0) {
    const uvec4 unit =
        addend[Start(4) + (matrix * addend_strides[0] + row * addend_strides[1] + column) / 8];
    UNROLLED(i, 4) pairs[i] += WidenPair(unit[i]);
  }
  if (activation != 0) {
    UNROLLED(i, 4) pairs[i] = vec2(Activate(activation, pairs[i].x), Activate(activation, pairs[i].y));
  }
  uvec4 unit;
  UNROLLED(i, 4) unit[i] = packFloat2x16(f16vec2(pairs[i]));
  result[Start(2) + (matrix * out_strides[0] + row * out_strides[1] + column) / 8] = unit;
}

void main() {
  const uint tile = gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x;
  const uint across = (n + kTile - 1) / kTile, down = (m + kTile - 1) / kTile;
  const uint matrix = tile / (across * down);
  if (matrix >= batch) return;
  const uint place = tile % (across * down), band = place / (kBand * across) * kBand;
  const uint height = min(down - band, kBand), in_band = place - band * across;
  const uint top = (band + in_band % height) * kTile, left = in_band / height * kTile;
  own_top = gl_SubgroupID / 2 * 64;
  own_left = gl_SubgroupID % 2 * 64;

  a_step = a_strides[2] / 8;
  b_step = b_strides[1] / 8;
  UNROLLED(i, kShare) {
    const uvec2 in_a = PlaceOf(A_BY_TERMS, i), in_b = PlaceOf(B_BY_TERMS, i);
    a_at[i] = Start(0) + (matrix * a_strides[0] + (top + in_a.x) * a_strides[1] + in_a.y * a_strides[2]) / 8;
    b_at[i] = Start(1) + (matrix * b_strides[0] + (left + in_b.x) * b_strides[2] + in_b.y * b_strides[1]) / 8;
  }
  // The short blocks come first, which keeps every test out of the loop.
  const uint odd_terms = (k - 1) % (2 * kDepth) + 1, second_terms = min(odd_terms, kDepth);
  FetchFew(odd_terms - second_terms);
  Stage(0);
  FetchFew(second_terms);
  barrier();

  UNROLLED(i, 4) UNROLLED(j, 4) sums[i][j] = Sums(0.0);
  Load(0, 0);
  for (uint done = 0; done < k; done += 2 * kDepth) UNROLLED(block, 2) {
    const uint slot = block * kDepth, other = kDepth - slot;
    Load(1, slot + 16);
    Multiply(0);
    Stage(other);
    Fetch(kDepth);
    barrier();
    Load(0, other);
    Multiply(1);
  }
  barrier();

  // Only memory gives a matrix's elements a known order. Each subgroup takes 16 rows at a time.
  const uint own = gl_SubgroupID * 16 * kSumPitch, lane = gl_SubgroupInvocationID;
  UNROLLED(i, 4) {
    UNROLLED(j, 4) coopMatStoreNV(sums[i][j], staged, own + 4 * j, kSumPitch, false);
    barrier();
    [[dont_unroll]] for (uint pass = 0; pass < 4; ++pass) {
      const uint line = 4 * pass + lane / 8;
      const uint row = top + own_top + 16 * i + line, column = left + own_left + lane % 8 * 8;
      if (row < m && column < n) Finish(own + line * kSumPitch + lane % 8 * 2, matrix, row, column);
    }
    barrier();
  }
}
