#version 450
layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer From { float from[]; };
layout(binding = 1) buffer To { float to[]; };
layout(push_constant) uniform Numbers { uint count; uint frame; };

void main() {
  const uint i = gl_GlobalInvocationID.x;
  if (i < count) to[i] += from[i];
}
