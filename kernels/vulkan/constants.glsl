// GemmConstants of gemm.h.
layout(push_constant) uniform Constants {
  uint skews[5];
  uint batch, m, n, k;
  uint a_strides[3], b_strides[3], out_strides[2], addend_strides[2];
  uint has_bias, has_addend, activation;
  Real alpha;
};
