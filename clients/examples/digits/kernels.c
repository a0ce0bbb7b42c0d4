#include <shunter/abi.h>

/* One workgroup for each image. */
SHUNTER_KERNEL(standardize) {
  const uint8_t* pixels = call->arguments[0].buffer.data;
  const float* mean = call->arguments[1].buffer.data;
  const float* deviation = call->arguments[2].buffer.data;
  float* features = call->arguments[3].buffer.data;
  const uint32_t start = call->workgroup[0] * 64;
  for (uint32_t i = 0; i < 64; ++i) {
    features[start + i] = (pixels[start + i] - mean[i]) / deviation[i];
  }
  return 0;
}

/* One workgroup for each 64 images. */
SHUNTER_KERNEL(pick_best) {
  const float(*scores)[10] = call->arguments[0].buffer.data;
  int32_t* digits = call->arguments[1].buffer.data;
  const int32_t batch = call->arguments[2].i32;
  const int32_t first = call->workgroup[0] * 64;
  for (int32_t image = first; image < first + 64 && image < batch; ++image) {
    digits[image] = 0;
    for (int32_t digit = 1; digit < 10; ++digit) {
      if (scores[image][digit] > scores[image][digits[image]]) digits[image] = digit;
    }
  }
  return 0;
}
