// One workgroup for each image, and one thread for each pixel.
#version 450
layout(local_size_x = 64) in;
// Four pixels to a word, since not every device reads single bytes.
layout(binding = 0) readonly buffer Pixels { uint pixels[]; };
layout(binding = 1) readonly buffer Mean { float mean[]; };
layout(binding = 2) readonly buffer Deviation { float deviation[]; };
layout(binding = 3) writeonly buffer Features { float features[]; };

void main() {
  const uint at = gl_GlobalInvocationID.x, place = gl_LocalInvocationID.x;
  const float pixel = pixels[at / 4] >> at % 4 * 8 & 255;
  features[at] = (pixel - mean[place]) / deviation[place];
}
