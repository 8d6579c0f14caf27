"""The CUDA C that kernels call. It includes no header, and a kernel gets only the parts it needs.

Narrow floats are held as their bits. Each conversion is an instruction on the chips that have one.
"""

import re

from firesteel.ir.dtypes import DType
from firesteel.targets.torch_casts import e4m3_saturates

_BASICS = """\
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32;
typedef signed char i8; typedef short i16; typedef int i32;
typedef unsigned long long u64; typedef long long i64;
#define INLINE static __device__ __forceinline__
// In a recording, a kernel starts once the one ahead admits it, and then waits for that one's end.
#if __CUDA_ARCH__ >= 900
INLINE void admit_next() { asm volatile("griddepcontrol.launch_dependents;"); }
INLINE void await_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
INLINE void admit_next() {}
INLINE void await_inputs() {}
#endif
"""

PTX_TYPES = {DType.bfloat16: "bf16", DType.float16: "f16"}

# By the name that calls for it. A part uses only those above it.
_PARTS = {
    "Pack": """
template <int BYTES> struct Bits;
template <> struct Bits<2> { typedef u16 Type; };
template <> struct Bits<4> { typedef u32 Type; };
template <> struct Bits<8> { typedef uint2 Type; };
template <> struct Bits<16> { typedef uint4 Type; };
template <class T, int N> union Pack {  // neighbours that move in one access
  typedef typename Bits<sizeof(T) * N>::Type Whole;
  T at[N];
  Whole whole;
  u32 words[(sizeof(T) * N + 3) / 4];
};
template <int N, class T> INLINE Pack<T, N> load(const T* from, bool is_wanted = true) {
  Pack<T, N> pack;
  pack.whole = {};
  if (is_wanted) pack.whole = *(const typename Pack<T, N>::Whole*)from;
  return pack;
}
template <class T, class... Values> INLINE void store(T* to, Values... values) {
  typedef Pack<T, sizeof...(Values)> Packed;
  Packed pack = {{(T)values...}};
  __stwb((typename Packed::Whole*)to, pack.whole);
}""",
    "load_once": """
// Not `.nc`, or the assembler would put it off until its use, to save registers.
template <class T> INLINE Pack<T, 16 / sizeof(T)> load_once(const T* from) {
  Pack<T, 16 / sizeof(T)> pack;
  uint4& to = pack.whole;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w) : "l"(from));
  return pack;
}""",
    "store_shared": """
template <class T, class... Values> INLINE void store_shared(T* to, Values... values) {
  typedef Pack<T, sizeof...(Values)> Packed;
  Packed pack = {{(T)values...}};
  *(typename Packed::Whole*)to = pack.whole;
}""",
    "floor_divide": """
template <class T> INLINE T floor_divide(T a, T b) { return a < 0 ? ~(~a / b) : a / b; }""",
    "fail": """
extern "C" __device__ void __assertfail(const char*, const char*, u32, const char*, size_t);
INLINE void fail(const char* message) { __assertfail(message, "firesteel", 0, "kernel", 1); }""",
    **{
        f"{op}imum": f"""
template <class T> INLINE T {op}imum(T a, T b) {{ return b {sign} a || b != b ? b : a; }}
#if __CUDA_ARCH__ >= 800
INLINE float {op}imum(float a, float b) {{
  asm("{op}.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}}
#endif"""
        for op, sign in (("min", "<"), ("max", ">"))
    },
    "to_odd_float32": """
// The last bit tells that something was cut off, so that the next rounding sees no false tie.
INLINE float to_odd_float32(double x) {
  float kept = __double2float_rz(x);
  return kept == x ? kept : __uint_as_float(__float_as_uint(kept) | 1);
}""",
    "from_bfloat16": """
INLINE float from_bfloat16(u16 bits) { return __uint_as_float((u32)bits << 16); }""",
    "to_bfloat16": """
INLINE u16 to_bfloat16(float x) {
  u32 bits = __float_as_uint(x);
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(0.0f), "f"(x));
  return bits;
#else
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
}""",
    "from_float16": """
INLINE float from_float16(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}""",
    "to_float16": """
INLINE u16 to_float16(float x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}""",
    "round_to_float8": """
// Rounds to nearest even, and stops at the largest finite number.
template <int MANTISSA, int BIAS, u32 LARGEST> INLINE u8 round_to_float8(float x) {
#if __CUDA_ARCH__ >= 890
  u16 bits;
  if (MANTISSA == 3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(bits) : "f"(x));
  else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  const int dropped = 23 - MANTISSA;
  u32 size = __float_as_uint(x) & 0x7FFFFFFF, sign = __float_as_uint(x) >> 31 << 7;
  u32 rebiased = size - ((127 - BIAS) << 23);
  u32 normal = (rebiased + (1 << (dropped - 1)) - 1 + (rebiased >> dropped & 1)) >> dropped;
  // Adding a number whose last place is the smallest subnormal makes the hardware round.
  const u32 anchor = (128 - BIAS + dropped) << 23;
  u32 subnormal = __float_as_uint(__uint_as_float(size) + __uint_as_float(anchor)) - anchor;
  u32 finite = size < (128 - BIAS) << 23 ? subnormal : normal < LARGEST ? normal : LARGEST;
  return x != x ? 0x7F : finite | sign;
#endif
}""",
    "from_float8_e5m2": """
INLINE float from_float8_e5m2(u8 bits) { return from_float16(bits << 8); }""",
    "to_float8_e5m2": """
INLINE u8 to_float8_e5m2(float x) {
  return round_to_float8<2, 15, 0x7B>(x) + (fabsf(x) >= 61440.0f);
}""",
    "from_float8_e4m3fn": """
INLINE float from_float8_e4m3fn(u8 bits) {
#if __CUDA_ARCH__ >= 890
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((u16)bits));
  return from_float16(halves);
#else
  // Moved into float32's fields, the number is 2^120 times too small, subnormal or not.
  float x = __uint_as_float((u32)(i32)(i8)bits << 20 & 0x87F00000) * 0x1p120f;
  return fabsf(x) == 480.0f ? __uint_as_float(0x7FC00000) : x;
#endif
}""",
    "to_float8_e4m3fn": """
INLINE u8 to_float8_e4m3fn(float x) {
  return round_to_float8<3, 7, 0x7E>(x) + (OVERFLOWS_TO_NAN && fabsf(x) > 464.0f);
}""",
    **{
        f"pair_of_{dtype}": f"""
INLINE u32 pair_of_{dtype}(float low, float high) {{
  u32 bits;
  asm("cvt.rn.{kind}x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}}"""
        for dtype, kind in PTX_TYPES.items()
    },
    **{
        f"mma_{dtype}": f"""
INLINE void mma_{dtype}(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {{
  asm("mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
      "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}}"""
        for dtype, kind in PTX_TYPES.items()
    },
    "sum_of": """
template <int LANES> INLINE float sum_of(float x) {
  #pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) x += __shfl_xor_sync(~0u, x, distance);
  return x;
}""",
    "prefetch": """
INLINE void prefetch(const void* line) { asm volatile("prefetch.L2 [%0];" :: "l"(line)); }""",
    "share_of": """
// 2^x for a softmax, to which a subnormal share is nothing.
INLINE float share_of(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}""",
    "shared_address": """
INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }""",
    "load_matrices": """
template <bool IS_TRANSPOSED> INLINE uint4 load_matrices(const u8* row) {
  uint4 m;
  if (IS_TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(shared_address(row)));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(shared_address(row)));
  return m;
}""",
    "commit_copies": """
// 16 bytes to shared memory, or zeros. They have arrived after `await_copies` and a barrier.
INLINE void copy_unit(u8* to, const void* from, bool exists) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(to)), "l"(from), "r"(exists ? 16 : 0));
#else
  *(uint4*)to = exists ? *(const uint4*)from : uint4{};
#endif
}
#if __CUDA_ARCH__ >= 800
INLINE void commit_copies() { asm volatile("cp.async.commit_group;"); }
INLINE void await_copies() { asm volatile("cp.async.wait_group 0;" ::: "memory"); }
#else
INLINE void commit_copies() {}
INLINE void await_copies() {}
#endif""",
    "begin_products": """
// `wgmma` runs beside its threads, and reads shared memory by a way of its own.
INLINE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;"); }
INLINE void await_products() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
}
// No use of these registers moves past this point.
template <int N> INLINE void settle(float (&sums)[N][4]) {
  #pragma unroll
  for (int n = 0; n < 4 * N; ++n) asm volatile("" : "+f"(sums[n / 4][n % 4]));
}""",
}


def with_prelude(source: str) -> str:
    names = set(re.findall(r"[A-Za-z]\w{3,}", source))
    if "store" in names:
        names.add("Pack")
    parts: list[str] = []
    for name, part in reversed(_PARTS.items()):
        if name in names:
            parts.insert(0, part)
            names.update(re.findall(r"\w+", part))
    if "OVERFLOWS_TO_NAN" in names:
        parts.insert(0, f"#define OVERFLOWS_TO_NAN {int(not e4m3_saturates())}")
    return f"{_BASICS}{''.join(parts)}\n\n{source}"
