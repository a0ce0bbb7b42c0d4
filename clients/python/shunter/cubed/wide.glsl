// exp and log in 64 bits, which GLSL lacks, to within a few units in the last place.

// The first has so few bits that its product with any exponent is exact.
const double kLn2High = 6.93147180369123816490e-01LF;
const double kLn2Low = 1.90821492927058770002e-10LF;

double power_of_two(int exponent) { return packDouble2x32(uvec2(0, uint(exponent + 1023) << 20)); }

double wide_exp(double x) {
  if (isnan(x)) return x;
  x = clamp(x, -750.0LF, 750.0LF);
  const double whole = floor(x * 1.4426950408889634LF + 0.5LF);
  precise double rest = (x - whole * kLn2High) - whole * kLn2Low;
  precise double sum = 1;
  for (int n = 14; n > 0; --n) sum = 1 + sum * rest * (1.0LF / n);
  // In two steps, since the whole power may be out of range.
  const int first = int(whole) / 2;
  precise double result = (sum * power_of_two(first)) * power_of_two(int(whole) - first);
  return result;
}

double wide_log(double x) {
  if (isnan(x) || x < 0) return packDouble2x32(uvec2(0, 0x7ff80000u));
  if (x == 0) return packDouble2x32(uvec2(0, 0xfff00000u));
  if (isinf(x)) return x;
  const int lift = x < 1e-300LF ? 100 : 0;
  const uvec2 bits = unpackDouble2x32(x * power_of_two(lift));
  int exponent = int(bits.y >> 20) - 1023 - lift;
  double m = packDouble2x32(uvec2(bits.x, (bits.y & 0xfffffu) | 0x3ff00000u));
  if (m > 1.4142135623730951LF) {
    m *= 0.5LF;
    ++exponent;
  }
  // log(m) = 2 atanh(s)
  precise double s = (m - 1) / (m + 1);
  precise double sum = 0;
  for (int n = 23; n > 0; n -= 2) sum = 1.0LF / n + sum * s * s;
  precise double result = exponent * kLn2High + (2 * s * sum + exponent * kLn2Low);
  return result;
}
