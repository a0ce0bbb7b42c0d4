#version 450
// Starts each kernel in GLSL. A kernel needs of its device only the types that it uses.
#extension GL_EXT_shader_explicit_arithmetic_types : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_16bit_storage : require

#define i8_t int8_t
#define i16_t int16_t
#define i32_t int32_t
#define i64_t int64_t
#define u8_t uint8_t
#define u16_t uint16_t
#define u32_t uint32_t
#define u64_t uint64_t
#define f32_t float
#define f64_t double
#define index_t int

#define i8 int8_t
#define i16 int16_t
#define i32 int32_t
#define i64 int64_t
#define u8 uint8_t
#define u16 uint16_t
#define u32 uint32_t
#define u64 uint64_t
#define f32 float
#define f64 double
#define to_bool bool
#define within(x, last) clamp(x, 0, last)
