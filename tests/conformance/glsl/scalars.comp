#version 450
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
layout(local_size_x = 1) in;
layout(binding = 0) writeonly buffer Out { double y[5]; };
layout(binding = 1) readonly buffer Null { uint e[]; };
layout(push_constant) uniform Numbers { int a; int64_t b; float c; double d; };

void main() {
  y[0] = a;
  y[1] = double(b);
  y[2] = c;
  y[3] = d;
  y[4] = e.length() == 0 ? 1 : 0;
}
