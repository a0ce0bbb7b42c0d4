/* Starts each kernel in C and CUDA. */
typedef signed char i8_t;
typedef short i16_t;
typedef int i32_t;
typedef long long i64_t;
typedef unsigned char u8_t;
typedef unsigned short u16_t;
typedef unsigned u32_t;
typedef unsigned long long u64_t;
typedef float f32_t;
typedef double f64_t;

#ifdef __CUDACC__
typedef int index_t;
#else
#include <math.h>
#include <shunter/abi.h>
#include <stdbool.h>
typedef long long index_t;
#endif

#define i8(x) ((i8_t)(x))
#define i16(x) ((i16_t)(x))
#define i32(x) ((i32_t)(x))
#define i64(x) ((i64_t)(x))
#define u8(x) ((u8_t)(x))
#define u16(x) ((u16_t)(x))
#define u32(x) ((u32_t)(x))
#define u64(x) ((u64_t)(x))
#define f32(x) ((f32_t)(x))
#define f64(x) ((f64_t)(x))
#define to_bool(x) ((x) != 0)
#define within(x, last) ((x) < 0 ? 0 : (x) > (last) ? (last) : (x))

/* The compiler's flags keep products and sums apart. */
#define precise
