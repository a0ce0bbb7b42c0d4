#version 450
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
layout(local_size_x = 256) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) readonly buffer Y { float y[]; };
layout(binding = 2) writeonly buffer Out { float result[]; };
layout(push_constant) uniform Numbers { int64_t count; float a; };

void main() {
  const uint i = gl_GlobalInvocationID.x;
  if (i < count) result[i] = a * x[i] + (y.length() > 0 ? y[i] : 1);
}
