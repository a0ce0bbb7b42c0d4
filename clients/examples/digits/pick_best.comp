// One thread for each image.
#version 450
layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer Scores { float scores[][10]; };
layout(binding = 1) writeonly buffer Digits { int digits[]; };
layout(push_constant) uniform Numbers { int batch; };

void main() {
  const uint image = gl_GlobalInvocationID.x;
  if (image >= batch) return;
  int best = 0;
  for (int digit = 1; digit < 10; ++digit) {
    if (scores[image][digit] > scores[image][best]) best = digit;
  }
  digits[image] = best;
}
