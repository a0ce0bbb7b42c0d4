#version 450
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
// Lavapipe ends a thread's loops after 65,535 passes, so each pass takes 40 steps. Every thread does
// the same work, which keeps a software device busy for long enough.
layout(local_size_x = 256) in;
layout(binding = 0) readonly buffer In { uint64_t steps; };
layout(binding = 1) writeonly buffer Out { uint64_t y; };

#define STEP state *= 6364136223846793005ul;
#define EIGHT_STEPS STEP STEP STEP STEP STEP STEP STEP STEP

void main() {
  uint64_t state = 1, left = steps;
  for (; left >= 40; left -= 40) { EIGHT_STEPS EIGHT_STEPS EIGHT_STEPS EIGHT_STEPS EIGHT_STEPS }
  for (; left > 0; --left) { STEP }
  if (gl_LocalInvocationIndex == 0) y = state;
}
