// For device_test.cc. Each workgroup adds 1 to the first word.
#version 450

layout(local_size_x = 1) in;
layout(binding = 0) buffer Total { uint total; };

void main() { atomicAdd(total, 1); }
