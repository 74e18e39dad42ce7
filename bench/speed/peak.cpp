// Int8 multiply-adds on registers alone, with the best instructions that this x86 CPU has.
#include <immintrin.h>

#include <thread>
#include <vector>

#if defined(__AVX512VNNI__)
using Vector = __m512i;
#else
using Vector = __m256i;
#endif

constexpr int sums = 12;  // Enough to hide each instruction's latency.

static void loop(long steps) {
    Vector x{}, weights{}, ones{}, sum[sums] = {};
    asm volatile("" : "+v"(weights), "+v"(ones));
    for (long step = 0; step < steps; ++step) {
#pragma GCC unroll 12
        for (int i = 0; i < sums; ++i) {
            asm volatile("" : "+v"(x), "+v"(sum[i]));  // Keeps each product from being reused.
#if defined(__AVX512VNNI__)
            sum[i] = _mm512_dpbusd_epi32(sum[i], x, weights);
#elif defined(__AVXVNNI__)
            sum[i] = _mm256_dpbusd_avx_epi32(sum[i], x, weights);
#else
            sum[i] = _mm256_add_epi32(
                sum[i], _mm256_madd_epi16(_mm256_maddubs_epi16(x, weights), ones));
#endif
        }
    }
}

extern "C" void multiply_add(long count, int threads) {
    std::vector<std::jthread> running;
    for (int i = 0; i < threads; ++i)
        running.emplace_back(loop, count / threads / sums / sizeof(Vector));
}
