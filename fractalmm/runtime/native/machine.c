/* The CPU's features. */
#include <string.h>
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

static char features[512];
static void note(const char *name, int present) { if (present) strcat(strcat(features, name), " "); }

__attribute__((constructor)) static void detect(void) {
  strcpy(features, " ");
#if defined(__x86_64__)
  /* The builtin also asks whether the operating system saves the wider registers. */
#define NOTE(name) note(name, __builtin_cpu_supports(name))
  __builtin_cpu_init();
  NOTE("avx2"), NOTE("fma"), NOTE("bmi"), NOTE("bmi2");
  NOTE("avx512f"), NOTE("avx512bw"), NOTE("avx512cd"), NOTE("avx512dq"), NOTE("avx512vl");
  NOTE("avx512vbmi"), NOTE("avx512vnni"), NOTE("avx512bf16");
  unsigned a, b, c, d;
  note("f16c", __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C);
  note("movbe", __get_cpuid(1, &a, &b, &c, &d) && c & bit_MOVBE);
  note("lzcnt", __get_cpuid(0x80000001, &a, &b, &c, &d) && c & bit_LZCNT);
  note("avxvnni", __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4);
#elif defined(__aarch64__)
  note("neon", !!(getauxval(AT_HWCAP) & HWCAP_ASIMD));
  note("dotprod", !!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP));
#endif
}

/* LLVM's names for the features that targets ask about, each between spaces. */
const char *fmm_features(void) { return features; }
