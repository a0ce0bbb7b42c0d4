#version 450
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
layout(local_size_x = 256) in;
layout(binding = 0) readonly buffer In { uint8_t x[]; };
layout(binding = 1) writeonly buffer Out { uint8_t y[]; };
layout(push_constant) uniform Numbers { int64_t count; uint width; };

void main() {
  const uint i = gl_GlobalInvocationID.x;
  if (i >= count) return;
  for (uint byte = 0; byte < width; ++byte) {
    y[i * width + byte] = uint8_t(uint(x[(uint(count) - 1 - i) * width + byte]));
  }
}
