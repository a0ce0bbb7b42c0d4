#version 450
layout(local_size_x = 64) in;
layout(binding = 1) writeonly buffer To { float to[]; };
layout(push_constant) uniform Numbers { uint count; uint frame; };

void main() {
  const uint i = gl_GlobalInvocationID.x;
  if (i < count) to[i] = float(i + frame);
}
