// The module format's activations, at the precision of Real. GLSL has no erf, and no exp for double.

#if defined(F64)

// For x from -700 to 700.
double Exp(double x) {
  // ln 2 is in two parts, so that the first product is exact.
  const double twos = roundEven(x * 1.4426950408889634LF);
  precise double rest = x - twos * 0.6931471803691238LF - twos * 1.9082149292705877e-10LF;
  double sum = 1;
  for (int term = 14; term > 0; --term) sum = 1 + sum * rest / term;
  return sum * packDouble2x32(uvec2(0, uint(int(twos) + 1023) << 20));
}

// The normal distribution function, by a series whose terms have one sign.
double Phi(double x) {
  if (abs(x) > 8.5) return x > 0 ? 1 : 0;
  double term = x, sum = x;
  for (int odd = 3; abs(term) > abs(sum) * 1e-17LF; odd += 2) {
    term *= x * x / odd;
    sum += term;
  }
  return clamp(0.5 + sum * Exp(-0.5 * x * x) * 0.3989422804014327LF, 0, 1);
}

const double kTanhScale = 1.5957691216057308LF;
const double kTanhCubic = 0.044715LF;
const double kMostExponent = 700;

#else

float Exp(float x) { return exp(x); }

// The normal distribution function, to 1e-7: Abramowitz and Stegun's formula 7.1.26.
float Phi(float x) {
  const float t = 1 / (1 + 0.3275911 * 0.70710678 * min(abs(x), 16));
  const float series =
      t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  const float tail = abs(x) > 16 ? 0 : 0.5 * series * exp(-0.5 * x * x);
  return x > 0 ? 1 - tail : tail;
}

const float kTanhScale = 1.59576912;
const float kTanhCubic = 0.044715;
const float kMostExponent = 80;

#endif

Real Activate(uint activation, Real x) {
  if (activation == 0) return x;
  if (activation == 1) return x < 0 ? 0 : x;
  if (activation == 2) return x * Phi(x);
  // (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)).
  const Real exponent = -kTanhScale * x * (1 + kTanhCubic * x * x);
  if (exponent > kMostExponent) return x * 0;
  return x / (1 + Exp(max(exponent, -kMostExponent)));
}
