#version 450
layout(local_size_x = 1) in;
layout(binding = 0) writeonly buffer Out { uint y[]; };

void main() {
  const uvec3 at = gl_WorkGroupID, grid = gl_NumWorkGroups;
  for (uint axis = 0; axis < 3; ++axis) {
    y[3 * ((at.z * grid.y + at.y) * grid.x + at.x) + axis] = at[axis];
  }
}
