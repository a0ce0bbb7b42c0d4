// Turns an indirect dispatch's counts into a grid that is safe to run. See clamp_counts.h.
#version 450

layout(local_size_x = 1) in;

layout(binding = 0) readonly buffer Counts { int counts[]; };
layout(binding = 1) writeonly buffer Grid { uint grid[]; };

layout(push_constant) uniform Constants {
  uint skews[2];
  uint axes;
  uint most[3];
};

void main() {
  for (uint axis = 0; axis < 3; ++axis) {
    uint count = most[axis];
    if (axis < axes) count = min(count, uint(max(counts[skews[0] / 4 + axis], 0)));
    grid[skews[1] / 4 + axis] = count;
  }
}
