/* The CPU's features. */
#include <string.h>
#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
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
  /* Linux lends the tile registers only to a process that asks, and may refuse: Documentation/arch/x86/xstate.rst. */
  enum { AMX = 1 << 22 | 1 << 24 | 1 << 25, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  int has_amx = __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & AMX) == AMX;
  note("amx-tile amx-bf16 amx-int8", has_amx && syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0);
#elif defined(__aarch64__)
  note("neon", !!(getauxval(AT_HWCAP) & HWCAP_ASIMD));
  note("dotprod", !!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP));
  note("i8mm", !!(getauxval(AT_HWCAP2) & HWCAP2_I8MM));
  note("bf16", !!(getauxval(AT_HWCAP2) & HWCAP2_BF16));
#endif
}

/* LLVM's names for the features that targets ask about, each between spaces. */
const char *fmm_features(void) { return features; }
