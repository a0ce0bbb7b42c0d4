// One block for each image, and one thread for each pixel.
extern "C" __global__ void standardize(const unsigned char* pixels, const float* mean,
                                       const float* deviation, float* features) {
  const unsigned at = blockIdx.x * 64 + threadIdx.x;
  features[at] = (pixels[at] - mean[threadIdx.x]) / deviation[threadIdx.x];
}

// One thread for each image.
extern "C" __global__ void pick_best(const float* scores, int* digits, int batch) {
  const int image = blockIdx.x * blockDim.x + threadIdx.x;
  if (image >= batch) return;
  scores += image * 10;
  int best = 0;
  for (int digit = 1; digit < 10; ++digit) {
    if (scores[digit] > scores[best]) best = digit;
  }
  digits[image] = best;
}
